// What the host gives the scheduler, and its first move: cutting segments into tiles.
#pragma once
#include "together.cuh"

constexpr int UNBOUNDED = 1 << 30;  // No position lies further from zero.

// Queries against a range of one row's keys. Item explains the fields that they have in common.
struct Segment {
  int first_query;  // a token of the call, or a place in the job's tokens if it has those
  int num_queries;
  int key_begin;
  int num_keys;
  int offset;  // the position of the first query, less that of the first key
  int causal;
  int window;  // or 0
  int first_page;
  int first_new_key;
  int input_shift;
  int mask_start;
  int mask_width;
  int uses_sink_queries;
};

// planner.py bounds the numbers of items and queries, and the arrays are at least that long.
struct Job {
  WorkList work;   // complete but for num_chains
  WorkList *home;  // where attend.cu finds it
  const Segment *segments;
  const int *tokens;  // null if each token of the call is in just one segment
  // Scratch memory, with an entry for each item and one more.
  i64 *sums;
  i64 *blocks_before;
  i64 *sort_keys;
  // Scratch memory, with an entry for each query.
  int *earlier_query;
  int *latest_query;
  int *first_parts;
  int num_segments;
  int num_tokens;
  int processors;
  int slice_heads;
  int sections;  // Each has slices_per_item slices of heads, and its own copy of every tile.
  int block_keys;
  int batch_invariant;
  float memory_cost;  // The time to read a block while all processors do so, over the time to multiply it.
  int unused[2];
};

// The items so far. The tiles come first, section after section, and then the pieces that are split off them.
struct Items {
  const Job &job;
  int num_tiles;
  int count;

  DEVICE Item &operator[](int index) const { return job.work.items[index]; }
  DEVICE int blocks(int index) const { return count_blocks(job.work.items[index], job.block_keys); }
  DEVICE int pairs(int index) const { return job.work.items[index].num_queries * job.slice_heads; }
  DEVICE int section(int index) const { return job.work.items[index].head_slice / job.work.slices_per_item; }
};

// The queries of a segment from `skipped` on, as many as fit a tile, with all the keys that they see.
DEVICE Item tile_of(const Segment &segment, int skipped, int tile_queries) {
  Item tile = {};
  tile.first_query = segment.first_query + skipped;
  tile.num_queries = min(segment.num_queries - skipped, tile_queries);

  const i64 position = i64(segment.key_begin) + segment.offset + skipped;
  i64 lowest = -UNBOUNDED;
  i64 highest = segment.causal ? position : UNBOUNDED;
  if (segment.window) {
    lowest = max(lowest, position - (segment.window - 1));
    highest = min(highest, position + (segment.window - 1));
  }
  const i64 key_end = segment.key_begin + segment.num_keys;
  tile.lowest_visible = lowest;
  tile.highest_visible = highest;
  tile.key_begin = min(max(i64(segment.key_begin), lowest), key_end);
  tile.key_end = max(min(key_end, highest + tile.num_queries), i64(tile.key_begin));

  tile.first_page = segment.first_page;
  tile.first_new_key = segment.first_new_key;
  tile.input_shift = segment.input_shift;
  tile.mask_start = segment.mask_start + skipped * segment.mask_width;
  tile.mask_width = segment.mask_width;
  tile.uses_sink_queries = segment.uses_sink_queries;
  tile.next = NONE;
  tile.num_parts = 1;
  return tile;
}

// Leaves each segment's first tile within a section in `job.sums`.
DEVICE Items cut_into_tiles(const Job &job) {
  const int tile_queries = TILE_PAIRS / job.slice_heads;
  auto count_tiles = [&](int segment) { return (job.segments[segment].num_queries + tile_queries - 1) / tile_queries; };
  const int in_section = prefix_sums(job.num_segments, count_tiles, job.sums);
  const int num_tiles = in_section * job.sections;
  for_each(num_tiles, [&](int index) {
    const int place = index % in_section;
    const int segment = run_at(job.sums, job.num_segments, place);
    Item tile = tile_of(job.segments[segment], (place - job.sums[segment]) * tile_queries, tile_queries);
    tile.readers = job.segments[segment].num_keys == 0 ? 1 : count_tiles(segment);
    tile.head_slice = index / in_section * job.work.slices_per_item;
    tile.segment = segment;
    tile.tile = index;
    job.work.items[index] = tile;
  });
  return {job, num_tiles, num_tiles};
}

// Splits one item along its keys, from the front. The item that has a tile's first keys counts the tile's parts.
struct Splitter {
  const Items &items;
  int index;  // where the rest will go
  Item rest;
  int num_parts;

  DEVICE Splitter(const Items &items, int index)
      : items(items), index(index), rest(items[index]), num_parts(items[rest.tile].num_parts) {}

  DEVICE void split_after(int blocks, int index_of_rest) {
    Item front = rest;
    front.key_end = first_block_start(rest) + blocks * items.job.block_keys;
    items[index] = front;
    index = index_of_rest;
    rest.key_begin = front.key_end;
    rest.part = num_parts++;
  }

  DEVICE void finish() {
    items[index] = rest;
    items[rest.tile].num_parts = num_parts;
  }
};

// Splits each tile into as few equal pieces as have at most `most_blocks(tile)` blocks.
template <typename Limit>
DEVICE void split_equally(Items &items, Limit most_blocks) {
  auto count_splits = [&](int tile) { return (items.blocks(tile) - 1) / most_blocks(tile); };
  items.count += scan(items.num_tiles, count_splits, [&](int tile, i64 splits, i64 earlier_splits) {
    if (splits == 0) return;
    const i64 blocks = items.blocks(tile);
    Splitter splitter(items, tile);
#pragma unroll 1
    for (int i = 0; i < splits; i++) {
      const int length = (i + 1) * blocks / (splits + 1) - i * blocks / (splits + 1);
      splitter.split_after(length, items.count + earlier_splits + i);
    }
    splitter.finish();
  });
}
