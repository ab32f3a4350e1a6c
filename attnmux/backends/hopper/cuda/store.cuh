// The cache write. Attention reads new keys from the inputs, so nothing in the launch waits for this warp.
// Under CUDA graphs, with RoPE, a bias or FP8, and for keys wider than 128, a separate launch writes the cache first.
#pragma once
#include "pipes.cuh"
#include "rows.cuh"

#if STORES_KEYS
// The rows pass through shared memory, which keeps far more bytes in flight than the warp's few registers could.
DEVICE void store_new_keys(const Arguments &args, Shared &shared) {
  constexpr int ROW_BYTES = KEY_SIZE * 2;
  const u32 num_rows = args.num_keys_to_store * args.num_kv_heads;
  // The last processors come first, since a small step leaves them idle.
  const u32 first_row = (gridDim.x - 1 - blockIdx.x) * STORE_ROWS;
#pragma unroll 1
  for (u32 first = first_row; first < num_rows; first += gridDim.x * STORE_ROWS) {
    const u32 my_row = first + lane_index();
    const bool real = my_row < num_rows;
    const int token = my_row / args.num_kv_heads;
    const int head = my_row % args.num_kv_heads;
    const int slot = real ? args.slots[token] : -1;
    // The four turns are the two halves of the keys, and those of the values.
#pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
      const char *source = real ? address_of(args.inputs[turn / 2], {0, token}, head) : nullptr;
      copy_rows_or_zeros<ROW_BYTES, false>(shared.rows_to_store[turn], source, turn % 2 * 16);
    }
    wait_for_my_copies();  // Each lane reads back only the chunks that it copied.
#pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
      char *my_target = slot < 0 ? nullptr : address_of(args.pool[turn / 2], divide_into_pages(args, slot), head);
      const uint4 *chunks = reinterpret_cast<const uint4 *>(shared.rows_to_store[turn]);
      // Eight lanes store a row. The loop stays rolled, which keeps this warp within its few registers.
#pragma unroll 1
      for (int rows_done = 0; rows_done < 16; rows_done += 4) {
        const int row = rows_done + lane_index() / 8;
        uint4 *target = reinterpret_cast<uint4 *>(pointer_of_lane(my_target, turn % 2 * 16 + row));
#pragma unroll
        for (int first_chunk = 0; first_chunk < ROW_BYTES / 16; first_chunk += 8) {
          const int chunk = first_chunk + lane_index() % 8;
          const uint4 data = chunks[row * ROW_BYTES / 16 + chunk];
          if (target != nullptr) __stcs(target + chunk, data);
        }
      }
    }
  }
}
#endif
