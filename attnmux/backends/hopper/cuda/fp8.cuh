// An FP8 cache is widened to float16 in shared memory. Multiplying in FP8 would be faster, but errs by several percent.
#pragma once
#include "pipes.cuh"
#include "wgmma.cuh"

#if FP8_CACHE
// Two warps convert the keys, and two the values. `thread` counts from 0 to 63 among those.
template <Operand OPERAND>
DEVICE void convert_blocks(Shared &shared, int thread) {
  constexpr int ROW_CHUNKS = KEY_SIZE / 8;
  constexpr int ROWS_AT_ONCE = 64 / ROW_CHUNKS;
  constexpr int LOADS = 8;  // in flight together
  constexpr int ROWS_PER_TURN = LOADS * ROWS_AT_ONCE;
  static_assert(BLOCK_KEYS % ROWS_PER_TURN == 0 && ROWS_PER_TURN % 8 == 0);
  u32 count = 0;
  for_each_item(shared, [&](const Item &item, u32) {
    for (const u32 end = count + uniform(num_blocks(item)); count < end; count++) {
      const uint2 *source = reinterpret_cast<const uint2 *>(shared.loaded_block<OPERAND>(count)) + thread;
      char *target = shared.block<OPERAND>(count);
      shared.fp8_pipes[OPERAND].wait_to_read(count);
      shared.block_pipes[OPERAND].wait_to_write(count);
#pragma unroll 1
      for (int turn = 0; turn < BLOCK_KEYS / ROWS_PER_TURN; turn++) {
        uint2 narrow[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) narrow[i] = source[i * 64];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
          const uint2 first = widen_fp8(narrow[i].x);
          const uint2 second = widen_fp8(narrow[i].y);
          const int row = i * ROWS_AT_ONCE + u32(thread) / ROW_CHUNKS % ROWS_AT_ONCE;
          const int offset = swizzled_offset<KEY_SIZE * 2>(row, u32(thread) % ROW_CHUNKS);
          *reinterpret_cast<Chunk *>(target + offset) = {first.x, first.y, second.x, second.y};
        }
        source += LOADS * 64;
        target += ROWS_PER_TURN * KEY_SIZE * 2;
      }
      fence_for_tensor_cores();
      shared.block_pipes[OPERAND].finish_writing(count);
      shared.fp8_pipes[OPERAND].finish_reading(count);
    }
  });
}
#endif

// Turns a row of bfloat16 queries into float16, in place. Its quad calls this together.
// Dividing by a power of two brings any row into float16's range. That power is returned, for the scores' scale.
DEVICE float convert_query_row(char *tile, int row) {
  constexpr int MY_CHUNKS = KEY_SIZE / 8 / 4;
  auto my_chunk = [&](int i) -> Chunk & {
    return *reinterpret_cast<Chunk *>(tile + swizzled_offset<KEY_SIZE * 2>(row, 4 * i + lane_index() % 4));
  };
  Chunk chunks[MY_CHUNKS];
  float largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < MY_CHUNKS; i++) {
    chunks[i] = my_chunk(i);
#pragma unroll
    for (u32 word : chunks[i].words) {
      const float2 both = unpack<true>(word);
      largest = fmaxf(largest, fmaxf(fabsf(both.x), fabsf(both.y)));
    }
  }
  const float power = __uint_as_float(__float_as_uint(quad_max(largest)) & 0x7f800000);
  const float inverse = __frcp_rn(power);
#pragma unroll
  for (int i = 0; i < MY_CHUNKS; i++) {
#pragma unroll
    for (u32 &word : chunks[i].words) {
      const float2 both = unpack<true>(word);
      word = pack<false>(both.x * inverse, both.y * inverse);
    }
    my_chunk(i) = chunks[i];
  }
  return power;
}
