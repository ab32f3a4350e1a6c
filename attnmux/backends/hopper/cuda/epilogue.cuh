// From a tile's sums to the result: normalising, sinks, the LSE and the output's type.
#pragma once
#include "softmax.cuh"

constexpr int OUTPUT_CHUNKS = VALUE_SIZE / 8;

// What normalises a row whose weights, relative to `base`, add up to `total`. A row without keys gets zeros.
DEVICE float normaliser(float base, float total, float sink) {
  return total == 0 ? 0 : __fdividef(1, total + exp2_fast(sink - base));
}

// Writes the LSE of such a row, if the caller has asked for it.
DEVICE void write_lse(const Arguments &args, i64 out_row, float base, float total, float sink) {
  if (args.lse == nullptr) return;
  float lse = base + __log2f(total);
  if (sink != MINUS_INFINITY) {
    const float larger = fmaxf(lse, sink);
    lse = larger + __log2f(exp2_fast(lse - larger) + exp2_fast(sink - larger));
  }
  args.lse[out_row] = lse * LN_2;
}

// Stores every `STEP`th chunk of a row, from `first_chunk` on.
template <int STEP, int COUNT>
DEVICE void store_chunks(char *row, int first_chunk, const Chunk (&chunks)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const u32 *words = chunks[i].words;
    __stwb(reinterpret_cast<uint4 *>(row) + first_chunk + i * STEP, {words[0], words[1], words[2], words[3]});
  }
}

// The same for a row of the output, which may be FP8.
template <int STEP, int COUNT>
DEVICE void store_output(const Arguments &args, i64 out_row, int first_chunk, const Chunk (&chunks)[COUNT]) {
  if (__builtin_expect(!args.fp8_output, true)) {
    store_chunks<STEP>(args.out + out_row * (VALUE_SIZE * 2), first_chunk, chunks);
    return;
  }
  const float scale = args.out_scale_tensor ? *args.out_scale_tensor : args.out_scale;
  uint2 *row = reinterpret_cast<uint2 *>(args.out + out_row * VALUE_SIZE);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    u32 narrow[4];
#pragma unroll
    for (int k = 0; k < 4; k++) {
      const float2 both = unpack<BFLOAT16>(chunks[i].words[k]);
      narrow[k] = pack_fp8(both.x * scale, both.y * scale);
    }
    __stwb(row + first_chunk + i * STEP, {narrow[0] | narrow[1] << 16, narrow[2] | narrow[3] << 16});
  }
}

// Each lane of a quad brings one word of four chunks, and leaves with the whole chunk of its own number.
DEVICE void transpose_in_quad(Chunk &chunk) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      if (low & distance) continue;
      u32 &low_word = chunk.words[low];
      u32 &high_word = chunk.words[low + distance];
      const u32 received = __shfl_xor_sync(WHOLE_WARP, upper ? low_word : high_word, distance);
      low_word = upper ? received : low_word;
      high_word = upper ? high_word : received;
    }
  }
}

// The tokens and heads of a thread's two rows. A row past the tile's last pair has no parts.
struct MyRows {
  Query query[2];
  int head[2];

  DEVICE MyRows(const Arguments &args, const WorkList &work, const Item &item, int my_pair) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int index = query_of_pair(args, my_pair + 8 * row);
      query[row] = index < item.num_queries ? query_of_item(work, item, index) : Query{};
      head[row] = head_of_pair(args, item, my_pair + 8 * row);
    }
  }
};

// Writes a thread's rows: to the output if they are whole, and otherwise to their parts.
DEVICE void write_results(const Arguments &args, const WorkList &work, const MyRows &rows, const Softmax &softmax,
                          const float (&output)[MY_OUTPUTS]) {
  const int quad_lane = lane_index() % 4;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const Query &query = rows.query[row];
    if (!__any_sync(WHOLE_WARP, query.num_parts > 0)) continue;
    const bool whole = query.num_parts == 1;
    const i64 first_head = whole ? i64(query.token) * args.num_heads : i64(query.part) * work.part_heads;
    const i64 index = first_head + rows.head[row];
    const float total = quad_sum(softmax.total[row]);
    const float base = softmax.base[row];
    const float sink = whole ? softmax.sink[row] : MINUS_INFINITY;  // The merge adds that of a split row.
    const float factor = args.value_scale * normaliser(base, total, sink);

    Chunk chunks[OUTPUT_CHUNKS / 4];
#pragma unroll
    for (int j = 0; j < OUTPUT_CHUNKS / 4; j++) {
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const int i = 16 * j + 4 * k + 2 * row;
        chunks[j].words[k] = pack<BFLOAT16>(output[i] * factor, output[i + 1] * factor);
      }
      transpose_in_quad(chunks[j]);
    }
    if (whole) {
      store_output<4>(args, index, quad_lane, chunks);
      if (quad_lane == 0) write_lse(args, index, base, total, sink);
    } else if (query.num_parts > 1) {
      if (quad_lane == 0) __stwb(work.part_lse + index, base + __log2f(total));
      store_chunks<4>(work.parts + index * (VALUE_SIZE * 2), quad_lane, chunks);
    }
  }
}
