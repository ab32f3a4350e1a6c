// What the host gives each layer's launch. layout.py has the same structures, and a test compares the two.
#pragma once
#include "ptx.cuh"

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
  const u32 *page_mask;           // [tiles, KV heads, page_mask_words]
  const int *token_tiles;
  int page_mask_words;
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
  int unused;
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

DEVICE int num_blocks(const Item &item) { return count_blocks(item, BLOCK_KEYS); }

DEVICE Query query_of_item(const WorkList &work, const Item &item, int index) {
  if (item.num_parts == LISTED) {
    const int4 fields = __ldg(reinterpret_cast<const int4 *>(work.queries) + item.first_query + index);
    return {fields.x, fields.y, fields.z, fields.w};
  }
  const int first_part = item.first_part + index * item.num_parts;
  return {item.first_query + index, first_part + item.part, first_part, item.num_parts};
}

// A head's learned sink, in base 2. Minus infinity is the same as none.
DEVICE float sink_of_head(const Arguments &args, int head) {
  if (args.sink_logits == nullptr) return MINUS_INFINITY;
  if (args.sink_type == SINKS_FLOAT32) return static_cast<const float *>(args.sink_logits)[head] * LOG2_E;
  const u32 bits = static_cast<const u16 *>(args.sink_logits)[head];
  return (args.sink_type == SINKS_BFLOAT16 ? unpack<true>(bits).x : unpack<false>(bits).x) * LOG2_E;
}

// A tile's pairs are ordered by query, then by head.
DEVICE int query_of_pair(const Arguments &args, int pair) { return pair * args.slice_reciprocal >> 16; }

DEVICE int head_of_pair(const Arguments &args, const Item &item, int pair) {
  return (item.head_slice - query_of_pair(args, pair)) * args.slice_heads + pair;
}
