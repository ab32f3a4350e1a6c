// Dividing the tiles that stream. Those are the tiles whose keys no other reads, so that memory sets their pace.
//
// A *team* is the few processors that run the same item, each for another slice of heads. A *chain* is the items that
// one team runs in a row. Costs are counted in the time that a wide tile takes for one block.
#pragma once
#include "tiles.cuh"

// These were measured on an H100. They decide only the speed: any values give a correct schedule.
constexpr int ITEM_COST = 1;  // Loading an item's queries and writing its results.
constexpr int WIDE_TICKS = 5;  // Sums of costs are kept exact, in fifths.
constexpr int NARROW_TICKS = 4;  // One warpgroup multiplies half as much, but nothing hides its softmax.
constexpr double MERGE_COST = 1.0 / 48;  // Merging one part of one pair.
// A cut moves to the end of a tile if that is within this part of a chain, or within this cost.
constexpr double SNAP_SHARE = 1.0 / 16;
constexpr double SNAP_COST = 1.2;

constexpr int MOST_CUTS = (1 + LATE_ROUNDS) * MOST_TEAMS;

DEVICE bool streams(const Item &item) { return item.readers == 1; }

DEVICE i64 ticks_of(const Items &items, int index) {
  return i64(items.blocks(index) + ITEM_COST) * (items.pairs(index) > WARPGROUP_PAIRS ? WIDE_TICKS : NARROW_TICKS);
}

// Places on the line, as the cost that lies before each.
struct Marks {
  double first;
  double step;
  int count;

  DEVICE double operator[](int i) const { return first + i * step; }
};

// The streams laid end to end, to be cut into chains at any block. It occupies the job's `sums` and `blocks_before`.
struct Line {
  Items &items;
  const i64 *ticks_before;
  const i64 *blocks_before;
  double cost;
  i64 blocks;
  double shortest_chain;    // One warp merges all the parts of up to 16 pairs, so shorter chains would cost time.
  double worthwhile_chain;  // A shorter one is not worth the merge that it adds.

  DEVICE explicit Line(Items &items)
      : items(items), ticks_before(items.job.sums), blocks_before(items.job.blocks_before) {
    auto stream_ticks = [&](int tile) { return streams(items[tile]) ? ticks_of(items, tile) : 0; };
    auto stream_blocks = [&](int tile) { return streams(items[tile]) ? items.blocks(tile) : 0; };
    cost = double(prefix_sums(items.num_tiles, stream_ticks, items.job.sums)) / WIDE_TICKS;
    blocks = prefix_sums(items.num_tiles, stream_blocks, items.job.blocks_before);
    const i64 longest = greatest(items.num_tiles, [&](int tile) { return i64(stream_blocks(tile)) << 32 | tile; });
    worthwhile_chain = min(max(items.pairs(int(longest)), 4), 16);
    shortest_chain = max(sqrt(double(longest >> 32) * worthwhile_chain * MERGE_COST), 1.0);
  }

  // Divides a stretch among so many chains, or among fewer if it is short.
  DEVICE Marks even_marks(double begin, double end, int chains) const {
    if (end <= begin) return {begin, 0, 0};
    const int count = min(double(chains), ceil((end - begin) / shortest_chain));
    return {begin, (end - begin) / count, count};
  }

  // Makes a chain of what lies from each mark to the next, and notes its first item. An empty chain gets NONE.
  DEVICE void cut(const Marks &early, const Marks &late, int *leaders) {
    __shared__ i64 cuts[MOST_CUTS];  // as the blocks before each
    const int num_cuts = early.count + late.count;
    for_each(num_cuts, [&](int cut) {
      cuts[cut] = block_at(cut < early.count ? early[cut] : late[cut - early.count], cost / num_cuts);
      leaders[cut] = NONE;
      items[items.count + cut] = {};  // A cut that splits nothing leaves its item without queries.
    });
    for_each(items.num_tiles, [&](int tile) {
      if (streams(items[tile])) cut_tile(tile, cuts, num_cuts, leaders);
    });
    items.count += num_cuts;
  }

  // A cut near the end of a tile moves there. That saves a merge, and costs little while the memory is kept busy.
  DEVICE i64 block_at(double mark, double chain_cost) const {
    const i64 last_tick = ticks_before[items.num_tiles] - 1;
    const int tile = run_at(ticks_before, items.num_tiles, min(i64(mark * WIDE_TICKS), last_tick));
    const double ticks = ticks_before[tile + 1] - ticks_before[tile];
    double fraction = (mark * WIDE_TICKS - ticks_before[tile]) / ticks;
    const double reach = max(chain_cost * SNAP_SHARE, min(SNAP_COST, chain_cost / 3));
    if (min(fraction, 1 - fraction) * ticks < reach * WIDE_TICKS) fraction = rint(fraction);
    return blocks_before[tile] + i64(rint(fraction * (blocks_before[tile + 1] - blocks_before[tile])));
  }

  DEVICE void cut_tile(int tile, const i64 *cuts, int num_cuts, int *leaders) const {
    i64 begin = blocks_before[tile];
    const i64 end = blocks_before[tile + 1];
    Splitter splitter(items, tile);
    int cut = count_up_to(cuts, num_cuts, begin - 1);
    for (; cut < num_cuts && cuts[cut] < end; cut++) {
      if (cut + 1 < num_cuts && cuts[cut + 1] == cuts[cut]) continue;
      if (cuts[cut] > begin) splitter.split_after(cuts[cut] - begin, items.count + cut);
      begin = cuts[cut];
      leaders[cut] = splitter.index;
    }
    const bool ends_a_chain = end == blocks || (cut < num_cuts && cuts[cut] == end);
    if (!ends_a_chain) splitter.rest.next = run_at(blocks_before, items.num_tiles, end);
    splitter.finish();
  }
};
