// What the host gives the kernel. layout.py has the same structures, and a test compares the two.
#pragma once
#include "ptx.cuh"

// A tile of queries against a range of keys. Keys are numbered by their place in the item's list of pages.
struct alignas(16) Item {
  int first_query;      // a token of the call, or a place in the work list's queries if num_parts is LISTED
  int num_queries;      // 0 tells the warps that no work is left
  int key_begin;
  int key_end;
  int lowest_visible;   // Query i of the tile sees the keys from lowest_visible + i to highest_visible + i.
  int highest_visible;
  int first_page;       // where the item's list of pages begins, in the work list's pages
  int first_new_key;    // The keys from this one on are also among the call's inputs,
  int input_shift;      // where key k is token k + input_shift.
  int mask_start;       // Query i sees key k if entry mask_start + i * mask_width + k of the custom mask is set.
  int mask_width;
  int uses_sink_queries;
  int readers;          // the tiles that read these keys; the L2 cache may drop those with one reader first
  int head_slice;       // the first slice of query heads that the item stands for; in shared memory, the one to run
  int next;             // the item that the same processor runs next, or -1 to take one from the queue
  int num_parts;        // Each query has so many parts,
  int first_part;       // which are numbered from here, query after query,
  int part;             // and the item computes this one of each.
  int row;              // the row of the step, which only the host needs
  int unused;
};

constexpr int LISTED = 0;

// A query of an item. Where several items have the same token, each computes one part of its result.
struct alignas(16) Query {
  int token;
  int part;
  int first_part;
  int num_parts;
};

// A step's work. Only this header keeps its address, so a CUDA graph can replay steps of any size.
// At least the first item of each processor follows it directly, which saves a load before the work can begin.
struct WorkList {
  const Item *items;  // Those that begin a chain come first.
  const Query *queries;
  const int *pages;
  char *parts;          // [parts, heads, VALUE_SIZE], in the queries' type
  float *part_lse;      // [parts, heads], in base 2
  u32 *parts_done;      // [parts, heads], at a token's first part; zeros between launches
  u32 *queue_position;  // zero between launches
  u32 *store_counters;  // two, which are zero between launches
  int queue_length;
  int slices_per_item;
  int stores_first;  // whether the new keys must be in the pool before any are read
  int unused;
};

// Keys or values: a pool of pages, or the call's inputs as a single page. Strides are in bytes.
struct Source {
  TensorMap map;
  char *base;
  i64 page_stride;
  i64 token_stride;
  i64 head_stride;
  u32 unit_bytes;  // A pool without a map also has its first two strides in units of their greatest common divisor.
  u32 page_units;
  u32 token_units;
  u32 unused[5];
};

// The strides are in chunks of 16 bytes.
struct QuerySource {
  const char *base;
  u32 token_chunks;
  u32 head_chunks;
};

enum SinkType { SINKS_FLOAT32, SINKS_BFLOAT16, SINKS_FLOAT16 };

struct Arguments {
  Source pool[2];  // by Operand
  Source inputs[2];
  QuerySource queries[2];  // the ordinary ones, and those rotated for StreamingLLM's sink tokens
  const WorkList *work;
  char *out;
  float *lse;                     // or null
  const u8 *mask;
  const void *sink_logits;        // or null
  const float *out_scale_tensor;  // or null, for out_scale
  char *borrowed_parts;           // or null, for the work list's own
  const i64 *slots;
  int num_keys_to_store;
  int reads_inputs;  // whether new keys come from the inputs, since the pool does not have them yet
  int pool_has_map;
  int page_size;
  u32 page_multiplier;  // These two divide by the page size.
  int page_shift;
  int num_heads;
  int num_kv_heads;
  int slice_heads;        // the query heads in a tile, which all have the same KV head
  int slice_reciprocal;   // 65536 / slice_heads, rounded up
  int slices_per_kv_head;
  int likely_slices_per_item;  // With this the first item's load need not wait for the header's.
  int sink_type;
  int fp8_output;
  float scale;
  float value_scale;
  float soft_cap;
  float out_scale;
  int unused[6];
};

struct Place {
  int page;
  int token;
};

DEVICE Place divide_into_pages(const Arguments &args, int index) {
  const int page = __umulhi(2 * u32(index), args.page_multiplier) >> args.page_shift;
  return {page, index - page * args.page_size};
}

DEVICE char *address_of(const Source &source, Place place, int head) {
  return source.base + place.page * source.page_stride + place.token * source.token_stride + head * source.head_stride;
}

// An item's keys before this one come from the pool, and the others from the inputs.
DEVICE int end_of_pool_keys(const Arguments &args, const Item &item) {
  return args.reads_inputs ? min(item.first_new_key, item.key_end) : item.key_end;
}

// Whether TMA brings all of an item's blocks but the first and the last. The host gives the inputs a map whenever a
// row has enough new keys to fill a box.
DEVICE bool has_regular_blocks(const Arguments &args, const Item &item) {
  const int pool_end = end_of_pool_keys(args, item);
  if (pool_end <= item.key_begin) return true;
  return args.pool_has_map && (pool_end % BOX_KEYS == 0 || pool_end == item.key_end);
}

// Blocks begin at a multiple of BOX_KEYS, so that a box never spans two pages.
DEVICE int first_block_start(const Item &item) { return item.key_begin & -BOX_KEYS; }

// An item without keys still has one block, in which nothing is visible.
DEVICE int num_blocks(const Item &item) {
  return max((item.key_end - first_block_start(item) + BLOCK_KEYS - 1) / BLOCK_KEYS, 1);
}

DEVICE Query query_of_item(const WorkList &work, const Item &item, int index) {
  if (item.num_parts == LISTED) {
    const int4 fields = __ldg(reinterpret_cast<const int4 *>(work.queries) + item.first_query + index);
    return {fields.x, fields.y, fields.z, fields.w};
  }
  const int first_part = item.first_part + index * item.num_parts;
  return {item.first_query + index, first_part + item.part, first_part, item.num_parts};
}

// A tile's pairs are ordered by query, then by head.
DEVICE int query_of_pair(const Arguments &args, int pair) { return pair * args.slice_reciprocal >> 16; }

DEVICE int head_of_pair(const Arguments &args, const Item &item, int pair) {
  return (item.head_slice - query_of_pair(args, pair)) * args.slice_heads + pair;
}
