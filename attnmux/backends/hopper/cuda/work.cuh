// The work list, which schedule.cu writes once in a step and attend.cu reads in every layer.
// layout.py has the same structures, and a test compares the two.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 WHOLE_WARP = 0xffffffff;

// A tile has up to 128 (query, head) pairs. Each of two warpgroups multiplies 64 of them.
constexpr int TILE_PAIRS = 128;
constexpr int WARPGROUP_PAIRS = 64;

// Keys arrive in blocks, and a block in boxes. One TMA copy moves a box.
constexpr int BOX_KEYS = 16;

constexpr int NONE = -1;
constexpr int LISTED = 0;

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
  int mask_width;       // With a page mask, the kernel keeps the tile's row of it in mask_start instead.
  int uses_sink_queries;
  int readers;          // the tiles that read these keys; the L2 cache may drop those with one reader first
  int head_slice;       // the first slice of query heads that the item stands for; in shared memory, the one to run
  int next;             // the item that the same processor runs next, or NONE to take one from the queue
  int num_parts;        // Each query has so many parts,
  int first_part;       // which are numbered from here, query after query,
  int part;             // and the item computes this one of each.
  int segment;          // Only the scheduler needs these two.
  int tile;             // the item that has the first keys of the same tile
};

// A query of an item. Where several items have the same token, each computes one part of its result.
struct alignas(16) Query {
  int token;
  int part;
  int first_part;
  int num_parts;
};

// A step's work. Only this header keeps its address, so a CUDA graph can replay steps of any size.
// The queue's first items follow it directly, which saves a load before the work can begin.
struct alignas(16) WorkList {
  Item *items;
  Item *queue;  // a copy of the first item of each chain
  Query *queries;
  const int *pages;
  // These three have a row for each part and head, at part * part_heads + head.
  char *parts;          // VALUE_SIZE numbers of the queries' type
  float *part_lse;      // in base 2
  u32 *parts_done;      // at a token's first part; zeros between launches
  u32 *queue_position;  // zero between launches
  u32 *store_counters;  // two, which are zero between launches
  int num_chains;
  int slices_per_item;
  int part_heads;    // the heads that an item stands for
  int stores_first;  // whether the new keys must be in the pool before any are read
  int unused[2];
};

// Blocks begin at a multiple of BOX_KEYS, so that a box never spans two pages.
DEVICE int first_block_start(const Item &item) { return item.key_begin & -BOX_KEYS; }

// An item without keys still has one block, in which nothing is visible.
DEVICE int count_blocks(const Item &item, int block_keys) {
  return max((item.key_end - first_block_start(item) + block_keys - 1) / block_keys, 1);
}
