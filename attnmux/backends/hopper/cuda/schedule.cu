// One thread block turns a step's segments into its work list, so that all processors finish together.
// It is one pass, with no search. docs/hopper.md explains the design.
#include "packing.cuh"
#include "parts.cuh"

constexpr double MEMORY_MARGIN = 1.1;       // A resource counts as full a little before it is.
constexpr int READER_SCALE = 1024;          // A block that several tiles read is shared out in so many parts.

// The chains, in the order in which the teams take them.
struct Chains {
  int stream_leaders[MOST_CUTS];  // The early streams come first of all, and the late ones last.
  Teams teams;
};

struct Counts {
  int early_streams;
  Packed packed;
  int late_streams;
};

// How much of the line's cost should run beside the arithmetic: as much as the bandwidth that it spares feeds.
DEVICE double streams_that_fit(const Line &line, double spare_bandwidth, int teams) {
  // This is what streams take beyond their processors' share.
  const double excess_bandwidth = line.items.job.memory_cost * line.blocks - line.cost * MEMORY_MARGIN;
  if (excess_bandwidth <= spare_bandwidth) return line.cost;
  const double fitting = line.cost * spare_bandwidth / excess_bandwidth;
  const bool rest_is_too_little = line.cost - fitting < teams * line.worthwhile_chain;
  return rest_is_too_little ? line.cost : fitting;
}

// Just enough streams to keep the memory busy run beside the other tiles. The rest come last and on all teams, where
// they even out what went before.
DEVICE Counts balance(Items &items, Chains &chains) {
  const Job &job = items.job;
  const int teams = job.processors / job.work.slices_per_item;
  Line line(items);
  auto compute_ticks = [&](int tile) { return streams(items[tile]) ? 0 : ticks_of(items, tile); };
  const double compute_cost = double(sum(items.num_tiles, compute_ticks)) / WIDE_TICKS;

  Packed packed = {0, 0};
  int stream_teams = teams;
  double early_cost = line.cost;
  if (compute_cost > 0) {
    const i64 reads = sum(items.num_tiles, [&](int tile) {
      return streams(items[tile]) ? 0 : i64(items.blocks(tile)) * READER_SCALE / items[tile].readers;
    });
    const double spare_bandwidth = compute_cost * MEMORY_MARGIN - double(reads) / READER_SCALE * job.memory_cost;
    early_cost = streams_that_fit(line, max(spare_bandwidth, 0.0), teams);
    const double share = (compute_cost + early_cost) / teams;
    stream_teams = min(int(rint(early_cost / share)), teams - 1);
    packed = pack(items, chains.teams, teams - stream_teams, share);
    stream_teams = max(stream_teams, teams - packed.num_teams - packed.num_small);  // Streams fill any that are left.
    if (early_cost < line.cost || stream_teams == 0) early_cost = min(share * stream_teams, line.cost);
  }

  // The teams come free at different times, which shorter chains even out better.
  const double late_rounds = min((line.cost - early_cost) / teams / line.worthwhile_chain, double(LATE_ROUNDS));
  const Marks early = line.even_marks(0, early_cost, stream_teams);
  const Marks late = line.even_marks(early_cost, line.cost, teams * max(int(late_rounds), 1));
  line.cut(early, late, chains.stream_leaders);
  return {early.count, packed, late.count};
}

// Cuts each segment as if it had the card to itself, so that its arithmetic doesn't depend on the batch.
DEVICE Counts split_by_own_length(Items &items) {
  const Job &job = items.job;
  const int teams = max(job.processors / (job.sections * job.work.slices_per_item), 1);
  prefix_sums(items.num_tiles, [&](int tile) { return items.blocks(tile); }, job.blocks_before);
  split_equally(items, [&](int tile) {
    const i64 *first_tile = job.sums + items[tile].segment;
    const i64 segment_blocks = job.blocks_before[first_tile[1]] - job.blocks_before[first_tile[0]];
    return max((segment_blocks + teams - 1) / teams, i64(FEWEST_INVARIANT_BLOCKS));
  });
  return {0, {0, queue_singly(items, teams, UNBOUNDED, [](int) { return true; })}, 0};
}

// Copies the first item of each chain that has one into the queue, and returns their number.
DEVICE int write_queue(const Items &items, const Chains &chains, const Counts &counts) {
  const Job &job = items.job;
  const int first_team = counts.early_streams;
  const int first_small = first_team + counts.packed.num_teams;
  const int first_late = first_small + counts.packed.num_small;
  auto leader = [&](int chain) {
    if (chain < first_team) return chains.stream_leaders[chain];
    if (chain < first_small) return chains.teams.leaders[chain - first_team];
    if (chain < first_late) return index_in(job.sort_keys[chain - first_small]);
    return chains.stream_leaders[counts.early_streams + chain - first_late];
  };
  Item *first_items = reinterpret_cast<Item *>(job.home + 1);
  auto write = [&](int chain, i64 has_items, i64 place) {
    if (!has_items) return;
    const Item item = items[leader(chain)];
    job.work.queue[place] = item;
    if (place < job.processors) first_items[place] = item;
  };
  return scan(first_late + counts.late_streams, [&](int chain) { return leader(chain) != NONE; }, write);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) schedule(const __grid_constant__ Job job) {
  __shared__ Chains chains;
  Items items = cut_into_tiles(job);
  const Counts counts = job.batch_invariant ? split_by_own_length(items) : balance(items, chains);
  if (job.tokens == nullptr) {
    number_parts(items);
  } else {
    list_queries(items);
  }
  const int num_chains = write_queue(items, chains, counts);
  if (threadIdx.x == 0) {
    *job.home = job.work;
    job.home->num_chains = num_chains;
  }
}
