// Shared memory: the buffers through which the warps hand data to each other.
#pragma once
#include "arguments.cuh"

// The barriers of a ring of buffers. Both ends count what has passed through, and message n uses buffer n % STAGES.
template <int STAGES>
struct Pipe {
  Barrier filled[STAGES];
  Barrier emptied[STAGES];

  DEVICE void init(int writing_warps, int reading_warps) {
    for (int stage = 0; stage < STAGES; stage++) {
      filled[stage].init(writing_warps);
      emptied[stage].init(reading_warps);
    }
  }

  DEVICE void wait_to_write(u32 n) { emptied[n % STAGES].wait((n / STAGES + 1) % 2); }

  DEVICE Barrier &filling(u32 n) { return filled[n % STAGES]; }

  DEVICE void finish_writing(u32 n) {
    __syncwarp();
    if (lane_index() == 0) filling(n).arrive();
  }

  DEVICE void wait_to_read(u32 n) { filled[n % STAGES].wait(n / STAGES % 2); }

  DEVICE bool is_ready(u32 n) { return filled[n % STAGES].test(n / STAGES % 2); }

  // A warp may speak for several, when the others skip this message.
  DEVICE void finish_reading(u32 n, u32 warps = 1) { emptied[n % STAGES].arrive_once(warps); }
};

// Numbered barriers. Barrier 0 is __syncthreads, and each warpgroup has its own of the first three kinds.
constexpr int TURN_BARRIER = 1;
constexpr int HANDOVER_BARRIER = 3;
constexpr int OWN_BARRIER = 5;
constexpr int FINISHED_BARRIER = 7;

constexpr int ITEM_STAGES = 4;
constexpr int MULTIPLYING_WARPS = 8;
constexpr int CONVERTING_WARPS = FP8_CACHE ? 2 : 0;  // for keys, and as many for values

constexpr int QUERY_TILE_BYTES = TILE_PAIRS * KEY_SIZE * 2;
constexpr int KEY_BLOCK_BYTES = BLOCK_KEYS * KEY_SIZE * 2;
constexpr int VALUE_BLOCK_BYTES = BLOCK_KEYS * VALUE_SIZE * 2;
constexpr int STORE_ROWS = 32;
constexpr int RUN_BYTES = STORE_ROWS * (KEY_SIZE + VALUE_SIZE) * 2;

// Under a page mask, a loader's way from a page's place among the chosen ones to its place in the row.
struct ChosenPages {
  static constexpr u32 CAPACITY = BLOCK_KEYS + 32;  // the pages of a block, and those of one word of the mask

  int ring[CAPACITY];
  int next_page;   // the first whose bit has not been read
  int next_place;  // what the next chosen page will get

  DEVICE int &operator[](u32 place) { return ring[place % CAPACITY]; }
};

struct Shared {
  char queries[QUERY_STAGES][QUERY_TILE_BYTES];
  char keys[BLOCK_STAGES][KEY_BLOCK_BYTES];
  char values[BLOCK_STAGES][VALUE_BLOCK_BYTES];
#if FP8_CACHE
  char fp8_blocks[2][FP8_STAGES][KEY_BLOCK_BYTES / 2];
  Pipe<FP8_STAGES> fp8_pipes[2];
#endif
#if STORES_KEYS
  char run_to_store[RUN_BYTES];
#endif
  float sinks[QUERY_STAGES][TILE_PAIRS];  // of the tile's heads; they come with its queries
#if PAGE_MASK
  ChosenPages chosen_pages[2];  // by Operand
#endif
  WorkList work;  // It is here once the first item is.
  Item items[ITEM_STAGES];
  Pipe<ITEM_STAGES> item_pipe;
  Pipe<QUERY_STAGES> query_pipe;
  Pipe<BLOCK_STAGES> block_pipes[2];
  Barrier keys_stored;  // in a step that stores first
  u32 next_round;       // of the cache write, in any other step

  DEVICE void init() {
    // The warp that loads keys writes the items. Those that load values and queries read them too.
    item_pipe.init(1, 2 + MULTIPLYING_WARPS + 2 * CONVERTING_WARPS);
    query_pipe.init(1, MULTIPLYING_WARPS);
    keys_stored.init(1);
    next_round = 1;  // The storing warp begins with round 0.
    for (int operand = 0; operand < 2; operand++) {
      block_pipes[operand].init(FP8_CACHE ? CONVERTING_WARPS : 1, MULTIPLYING_WARPS);
#if FP8_CACHE
      fp8_pipes[operand].init(1, CONVERTING_WARPS);
#endif
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Block n as the tensor cores read it.
  template <Operand OPERAND>
  DEVICE char *block(u32 n) {
    return OPERAND == KEYS ? keys[n % BLOCK_STAGES] : values[n % BLOCK_STAGES];
  }

  // Block n as it comes from the cache, and the pipe that it goes into.
#if FP8_CACHE
  template <Operand OPERAND>
  DEVICE char *loaded_block(u32 n) { return fp8_blocks[OPERAND][n % FP8_STAGES]; }

  DEVICE Pipe<FP8_STAGES> &load_pipe(Operand operand) { return fp8_pipes[operand]; }
#else
  template <Operand OPERAND>
  DEVICE char *loaded_block(u32 n) { return block<OPERAND>(n); }

  DEVICE Pipe<BLOCK_STAGES> &load_pipe(Operand operand) { return block_pipes[operand]; }
#endif
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls `work(item, n)` for each item that the queue gives this processor.
template <typename Work>
DEVICE void for_each_item(Shared &shared, Work work) {
  for (u32 n = 0;; n++) {
    shared.item_pipe.wait_to_read(n);
    const Item &item = shared.items[n % ITEM_STAGES];
    if (uniform(item.num_queries) == 0) return;
    work(item, n);
    __syncwarp();
    shared.item_pipe.finish_reading(n);
  }
}
