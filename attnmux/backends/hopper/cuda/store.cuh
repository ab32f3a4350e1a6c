// The cache write. Attention usually reads new keys from the inputs, so it need not wait while they are stored.
// With RoPE, a bias or FP8, and for keys wider than 128, a separate launch writes the cache first.
#pragma once
#include "pipes.cuh"
#include "rows.cuh"

#if STORES_KEYS
enum StoreCounter { RUNS_TAKEN, RUNS_DONE };

DEVICE u32 count_rows(const Arguments &args) { return args.num_keys_to_store * args.num_kv_heads; }

DEVICE u32 count_runs(const Arguments &args) { return (count_rows(args) + STORE_ROWS - 1) / STORE_ROWS; }

// Stores a run of STORE_ROWS (token, head) rows. They pass through a buffer in shared memory, which keeps far more
// bytes in flight than a loading warp's few registers could.
DEVICE void store_run(const Arguments &args, char *buffer, u32 run) {
  constexpr int ROW_BYTES = KEY_SIZE * 2;
  constexpr int TURN_BYTES = RUN_BYTES / 4;
  const u32 my_row = run * STORE_ROWS + lane_index();
  const bool real = my_row < count_rows(args);
  const int token = my_row / args.num_kv_heads;
  const int head = my_row % args.num_kv_heads;
  const int slot = real ? args.slots[token] : -1;
  // The four turns are the two halves of the keys, and those of the values.
#pragma unroll 1
  for (int turn = 0; turn < 4; turn++) {
    const char *source = real ? address_of(args.inputs[turn / 2], {0, token}, head) : nullptr;
    copy_rows_or_zeros<ROW_BYTES, false>(buffer + turn * TURN_BYTES, source, turn % 2 * 16);
  }
  wait_for_my_copies();  // Each lane reads back only the chunks that it copied.
#pragma unroll 1
  for (int turn = 0; turn < 4; turn++) {
    char *my_target = slot < 0 ? nullptr : address_of(args.pool[turn / 2], divide_into_pages(args, slot), head);
    const uint4 *chunks = reinterpret_cast<const uint4 *>(buffer + turn * TURN_BYTES);
    // Eight lanes store a row. The loop stays rolled, which keeps a loading warp within its few registers.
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
DEVICE void store_before_attention(const Arguments &args, Shared &shared) {
  const u32 num_runs = count_runs(args);
  const u32 last_ticket = num_runs + gridDim.x - 1;
  u32 *runs_done = args.work->store_counters + RUNS_DONE;
#pragma unroll 1
  while (true) {
    const u32 run = draw_for_warp(args.work->store_counters + RUNS_TAKEN, last_ticket);
    if (run >= num_runs) break;
    store_run(args, shared.run_to_store, run);
    fence_for_tma();
    draw_for_warp(runs_done, last_ticket);
  }
  while (read_count(runs_done) < num_runs) continue;
  shared.keys_stored.arrive_once(1);
  draw_for_warp(runs_done, last_ticket);
}

// In any other step, each processor has one run in each round, which any of its warps may take.
DEVICE u32 draw_round(Shared &shared) {
  u32 round = 0;
  if (lane_index() == 0) round = atomicAdd(&shared.next_round, 1);
  return uniform(round);
}

DEVICE void store_rounds(const Arguments &args, Shared &shared, char *buffer, u32 round) {
#pragma unroll 1
  for (;; round = draw_round(shared)) {
    // The last processors come first, since a small step leaves them idle.
    const u32 run = (round + 1) * gridDim.x - 1 - blockIdx.x;
    if (run >= count_runs(args)) return;
    store_run(args, buffer, run);
  }
}

DEVICE void store_new_keys(const Arguments &args, Shared &shared, bool stores_first) {
  if (stores_first) {
    store_before_attention(args, shared);
  } else {
    store_rounds(args, shared, shared.run_to_store, 0);
  }
}

// Short prompts with many KV heads take one warp longer to store than to attend. So the multiplying warps join in
// once they have all finished. The blocks of keys and values are free by then, and serve as their buffers.
DEVICE void help_to_store(const Arguments &args, Shared &shared) {
  static_assert(MULTIPLYING_WARPS / 2 * RUN_BYTES <= sizeof shared.keys);
  if (count_runs(args) <= gridDim.x || uniform(shared.work.stores_first)) return;
  sync_at(FINISHED_BARRIER, MULTIPLYING_WARPS * 32);
  const int warp = threadIdx.x / 32 % MULTIPLYING_WARPS;
  char *blocks = warp % 2 == 0 ? shared.keys[0] : shared.values[0];
  store_rounds(args, shared, blocks + warp / 2 * RUN_BYTES, draw_round(shared));
}
#endif
