// The cache write. Attention usually reads new keys from the inputs, so nothing in the launch waits for this warp.
// With RoPE, a bias or FP8, and for keys wider than 128, a separate launch writes the cache first.
#pragma once
#include "pipes.cuh"
#include "rows.cuh"

#if STORES_KEYS
enum StoreCounter { RUNS_TAKEN, RUNS_DONE };

// Stores a run of STORE_ROWS (token, head) rows. They pass through shared memory, which keeps far more bytes in flight
// than the warp's few registers could.
DEVICE void store_run(const Arguments &args, Shared &shared, u32 run, u32 num_rows) {
  constexpr int ROW_BYTES = KEY_SIZE * 2;
  const u32 my_row = run * STORE_ROWS + lane_index();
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

// One lane draws for the whole warp, whose writes the ticket covers.
DEVICE u32 draw_for_warp(u32 *counter, u32 last) {
  __syncwarp();
  u32 ticket = 0;
  if (lane_index() == 0) ticket = draw_ticket(counter, last);
  return uniform(ticket);
}

// In a step that stores first, every loader waits for all the runs. Those then go to whichever processors ask, so that
// none waits for a thread block that has yet to start. Both counters get a ticket from each run and each processor.
DEVICE void store_new_keys(const Arguments &args, Shared &shared, bool stores_first) {
  const u32 num_rows = args.num_keys_to_store * args.num_kv_heads;
  const u32 num_runs = (num_rows + STORE_ROWS - 1) / STORE_ROWS;
  const u32 last_ticket = num_runs + gridDim.x - 1;
  // Otherwise the last processors come first, since a small step leaves them idle.
#pragma unroll 1
  for (u32 run = gridDim.x - 1 - blockIdx.x;; run += gridDim.x) {
    if (stores_first) run = draw_for_warp(args.work->store_counters + RUNS_TAKEN, last_ticket);
    if (run >= num_runs) break;
    store_run(args, shared, run, num_rows);
    if (stores_first) {
      fence_for_tma();
      draw_for_warp(args.work->store_counters + RUNS_DONE, last_ticket);
    }
  }
  if (!stores_first) return;
  u32 *runs_done = args.work->store_counters + RUNS_DONE;
  while (read_count(runs_done) < num_runs) continue;
  shared.keys_stored.arrive_once(1);
  draw_for_warp(runs_done, last_ticket);
}
#endif
