// Merging the parts of a token whose keys were split among several items.
#pragma once
#include "epilogue.cuh"

// Eight lanes merge the parts of one token and head.
constexpr int MERGED_CHUNKS = OUTPUT_CHUNKS / 8;  // by each lane
constexpr int PARTS_AT_ONCE = VALUE_SIZE == 256 ? 4 : 8;

// A lane's share of the weighted sum of some parts.
struct MergedParts {
  float peak = MINUS_INFINITY;
  float total = 0;
  float sums[MERGED_CHUNKS][8] = {};

  // Adds up to PARTS_AT_ONCE of `count` parts, whose loads are in flight together. `row` is that of the first.
  DEVICE void add(const WorkList &work, i64 row, int count) {
    const float *lse_source = work.part_lse + row;
    const uint4 *source = reinterpret_cast<const uint4 *>(work.parts) + row * OUTPUT_CHUNKS + lane_index() % 8;
    float lse[PARTS_AT_ONCE];
    uint4 chunks[PARTS_AT_ONCE][MERGED_CHUNKS] = {};
#pragma unroll
    for (int part = 0; part < PARTS_AT_ONCE; part++) {
      const u32 rows_on = part * work.part_heads;
      lse[part] = MINUS_INFINITY;
      if (part >= count) continue;
      lse[part] = __ldcg(lse_source + rows_on);
#pragma unroll
      for (int j = 0; j < MERGED_CHUNKS; j++) chunks[part][j] = __ldcg(source + rows_on * OUTPUT_CHUNKS + 8 * j);
    }

    const float earlier_peak = peak;
#pragma unroll
    for (float each : lse) peak = fmaxf(peak, each);
    const float base = peak == MINUS_INFINITY ? 0 : peak;
    const float fade = exp2_fast(earlier_peak - base);
    total *= fade;
#pragma unroll
    for (int i = 0; i < MERGED_CHUNKS * 8; i++) sums[i / 8][i % 8] *= fade;

#pragma unroll
    for (int part = 0; part < PARTS_AT_ONCE; part++) {
      if (part >= count) break;
      const float weight = exp2_fast(lse[part] - base);
      total += weight;
#pragma unroll
      for (int j = 0; j < MERGED_CHUNKS; j++) {
        const u32 words[4] = {chunks[part][j].x, chunks[part][j].y, chunks[part][j].z, chunks[part][j].w};
#pragma unroll
        for (int k = 0; k < 4; k++) {
          const float2 both = unpack<BFLOAT16>(words[k]);
          sums[j][2 * k] = fmaf(both.x, weight, sums[j][2 * k]);
          sums[j][2 * k + 1] = fmaf(both.y, weight, sums[j][2 * k + 1]);
        }
      }
    }
  }

  DEVICE void write(const Arguments &args, int token, int head, float sink) const {
    const i64 out_row = i64(token) * args.num_heads + head;
    const float factor = normaliser(peak, total, sink);
    Chunk chunks[MERGED_CHUNKS];
#pragma unroll
    for (int i = 0; i < MERGED_CHUNKS * 8; i += 2) {
      chunks[i / 8].words[i % 8 / 2] = pack<BFLOAT16>(sums[i / 8][i % 8] * factor, sums[i / 8][i % 8 + 1] * factor);
    }
    store_output<8>(args, out_row, lane_index() % 8, chunks);
    if (lane_index() % 8 == 0) write_lse(args, out_row, peak, total, sink);
  }
};

// The order is always that of the parts, whichever warp merges.
DEVICE void merge_parts(const Arguments &args, const WorkList &work, const Query &query, int head) {
  const float sink = sink_of_head(args, head);
  MergedParts merged;
#pragma unroll 1
  for (int done = 0; done < query.num_parts; done += PARTS_AT_ONCE) {
    merged.add(work, i64(query.first_part + done) * work.part_heads + head, query.num_parts - done);
  }
  merged.write(args, query.token, head, sink);
}

// Counts this warp's parts as done. Whichever warp brings the last part of a token and head merges them all.
DEVICE void merge_completed_rows(const Arguments &args, const WorkList &work, const MyRows &rows) {
  // The first two lanes of a quad speak for its two rows.
  const bool second = lane_index() % 4 == 1;
  const Query mine = second ? rows.query[1] : rows.query[0];
  const int my_head = second ? rows.head[1] : rows.head[0];
  const bool has_part = lane_index() % 4 < 2 && mine.num_parts > 1;
  if (!__any_sync(WHOLE_WARP, has_part)) return;

  __syncwarp();  // The ticket must cover the stores of the whole quad.
  u32 *counter = work.parts_done + i64(mine.first_part) * work.part_heads + my_head;
  const bool is_last = has_part && draw_ticket(counter, mine.num_parts - 1) == mine.num_parts - 1;
  __syncwarp();
#pragma unroll 1
  for (u32 completed = __ballot_sync(WHOLE_WARP, is_last); completed != 0;) {
    int speaker = -1;
#pragma unroll
    for (int eighth = 0; eighth < 4; eighth++) {
      if (eighth == lane_index() / 8) speaker = __ffs(completed) - 1;
      completed &= completed - 1;
    }
    Query query;
    query.token = __shfl_sync(WHOLE_WARP, mine.token, speaker);
    query.first_part = __shfl_sync(WHOLE_WARP, mine.first_part, speaker);
    query.num_parts = __shfl_sync(WHOLE_WARP, mine.num_parts, speaker);
    const int head = __shfl_sync(WHOLE_WARP, my_head, speaker);
    if (speaker >= 0) merge_parts(args, work, query, head);
    __syncwarp();
  }
}
