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
      for_my_chunks<ROW_BYTES>([&](int row) { return pointer_of_lane(my_target, turn % 2 * 16 + row); },
                               [&](char *target, int row, int chunk) {
                                 const uint4 data = chunks[row * ROW_BYTES / 16 + chunk];
                                 if (target != nullptr) __stcs(reinterpret_cast<uint4 *>(target) + chunk, data);
                               });
    }
  }
}
#endif
