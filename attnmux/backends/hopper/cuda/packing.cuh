// Dividing the tiles that are bound by arithmetic, because other tiles read the same keys.
#pragma once
#include "streams.cuh"

constexpr int SPLIT_COST = 7;     // Splitting a wide tile adds an item, two partial results and their merge.
constexpr int FEWEST_BLOCKS = 3;  // No piece of a wide tile is shorter.
constexpr double SMALL_SHARE = 1.0 / 8;  // The queue evens out tiles that are below this part of a team's work.
constexpr int SORTED_ROUNDS = 4;         // So many of each team's last items come strictly longest first.

// A key orders items by a length, and then by their place.
DEVICE i64 sort_key(int length, int index) { return i64(length) << 32 | index; }
DEVICE int length_in(i64 key) { return key >> 32; }
DEVICE int index_in(i64 key) { return int(key); }

// Sorts the items for which `length(index)` is not 0 into the job's `sort_keys`, the longest first, and counts them.
template <typename Length>
DEVICE int sort_items(const Items &items, Length length) {
  i64 *keys = items.job.sort_keys;
  auto keep = [&](int index, i64 is_kept, i64 place) {
    if (is_kept) keys[place] = sort_key(length(index), index);
  };
  const int count = scan(items.count, [&](int index) { return length(index) > 0; }, keep);
  sort_descending(keys, count);
  return count;
}

// The same for items that are each a chain. Those of one segment stand together, to share its keys in the L2 cache.
template <typename Predicate>
DEVICE int queue_singly(const Items &items, int teams, int most_blocks, Predicate is_queued) {
  const Job &job = items.job;
  const int count = sort_items(items, [&](int index) {
    if (!is_queued(index)) return 0;
    return min(job.segments[items[index].segment].num_keys / job.block_keys + 1, most_blocks);
  });
  const int num_last = min(count, SORTED_ROUNDS * teams);
  i64 *last = job.sort_keys + count - num_last;
  for_each(num_last, [&](int i) { last[i] = sort_key(items.blocks(index_in(last[i])), index_in(last[i])); });
  sort_descending(last, num_last);
  return count;
}

// Chains for a number of teams, which one warp fills. Its lanes search together, and the first does the rest.
struct Teams {
  u32 loads[MOST_TEAMS];
  int leaders[MOST_TEAMS];
  int last_items[MOST_TEAMS];
  int num_splits;

  DEVICE int least_loaded(int count) const {
    u32 my_load = ~0u;
    u32 my_team = 0;
#pragma unroll 1
    for (int team = threadIdx.x; team < count; team += WARP_THREADS) {
      if (loads[team] >= my_load) continue;
      my_load = loads[team];
      my_team = team;
    }
    const u32 least_load = __reduce_min_sync(WHOLE_WARP, my_load);
    return __reduce_min_sync(WHOLE_WARP, my_load == least_load ? my_team : ~0u);
  }

  DEVICE void append(const Items &items, int team, int index, int blocks) {
    if (leaders[team] == NONE) {
      leaders[team] = index;
    } else {
      items[last_items[team]].next = index;
    }
    last_items[team] = index;
    loads[team] += blocks + ITEM_COST;
  }

  // Gives each of the sorted items to the team with the least work. What passes `limit` goes on to the next team.
  DEVICE void fill(const Items &items, int num_sorted, int count, int limit) {
    int splits = 0;
    for (int i = 0; i < num_sorted; i++) {
      int index = index_in(items.job.sort_keys[i]);
      for (int blocks = length_in(items.job.sort_keys[i]); blocks > 0;) {
        const int team = least_loaded(count);
        int taken = max(limit - int(loads[team]) - ITEM_COST, FEWEST_BLOCKS);
        if (blocks - taken < FEWEST_BLOCKS || splits == count) taken = blocks;
        __syncwarp();
        if (threadIdx.x == 0 && taken < blocks) {
          Splitter splitter(items, index);
          splitter.split_after(taken, items.count + splits);
          splitter.finish();
        }
        if (threadIdx.x == 0) append(items, team, index, taken);
        __syncwarp();
        blocks -= taken;
        if (blocks > 0) index = items.count + splits++;
      }
    }
    if (threadIdx.x == 0) num_splits = splits;
  }
};

// The large tiles stand in `teams`, and the small ones, which follow to fill the gaps, in the job's `sort_keys`.
struct Packed {
  int num_teams;  // that have a chain
  int num_small;
};

// `share` is the work that each of `count` teams should have in all. This adds at most 2 * count items.
DEVICE Packed pack(Items &items, Teams &teams, int count, double share) {
  const int most_small_blocks = max(int(share * SMALL_SHARE), FEWEST_BLOCKS);
  // A large tile stays large when it is split, however short its pieces are.
  auto is_large = [&](int index) {
    const Item &item = items[index];
    return !streams(item) && (items[item.tile].num_parts > 1 || items.blocks(index) > most_small_blocks);
  };
  // A team may go over its share by as much as a split would cost.
  auto find_limit = [&] {
    const i64 cost = sum(items.count, [&](int index) { return is_large(index) ? items.blocks(index) + ITEM_COST : 0; });
    return max(share, double(cost) / count) + SPLIT_COST;
  };
  const int most_blocks = rint(find_limit() - ITEM_COST);
  split_equally(items, [&](int tile) { return streams(items[tile]) ? UNBOUNDED : most_blocks; });
  const int limit = find_limit();

  // Each of these is at least an eighth of a share, so the warp's loop is short whatever the batch.
  const int num_large = sort_items(items, [&](int index) { return is_large(index) ? items.blocks(index) : 0; });
  for_each(count, [&](int team) {
    teams.loads[team] = 0;
    teams.leaders[team] = NONE;
  });
  if (threadIdx.x < WARP_THREADS) teams.fill(items, num_large, count, limit);
  __syncthreads();
  items.count += teams.num_splits;

  auto is_small = [&](int index) { return !streams(items[index]) && !is_large(index); };
  return {min(num_large + teams.num_splits, count), queue_singly(items, count, most_small_blocks, is_small)};
}
