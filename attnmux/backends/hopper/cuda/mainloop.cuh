// The two warpgroups that multiply.
//
// They share a wide tile, and one's softmax hides behind the other's products.
// A narrow tile fits one warpgroup. They take such items alternately, so that an epilogue hides behind the next item.
#pragma once
#include "fp8.cuh"
#include "merge.cuh"

#if QUERIES_IN_REGISTERS
using QueryMatrix = MatrixInRegisters<KEY_SIZE * 2>;
#else
using QueryMatrix = Matrix<KEY_SIZE * 2>;
#endif
using KeyMatrix = Matrix<KEY_SIZE * 2>;
using ValueMatrix = Matrix<VALUE_SIZE * 2>;

DEVICE void start_scores(float (&scores)[MY_SCORES], const QueryMatrix &queries, KeyMatrix keys) {
  begin_products();
  multiply_transposed<BLOCK_KEYS, false>(scores, queries.from(0, 0), keys.from(0, 0));
#pragma unroll
  for (int column = 16; column < KEY_SIZE; column += 16) {
    multiply_transposed<BLOCK_KEYS, true>(scores, queries.from(0, column), keys.from(0, column));
  }
  commit_products();
}

DEVICE void start_weighted_sum(float (&output)[MY_OUTPUTS], u32 (&weights)[MY_SCORES / 2], ValueMatrix values) {
  constexpr int COLUMNS = VALUE_SIZE < 128 ? VALUE_SIZE : 128;
  pin(output);
  pin(weights);
  begin_products();
#pragma unroll
  for (int key = 0; key < BLOCK_KEYS; key += 16) {
#pragma unroll
    for (int column = 0; column < VALUE_SIZE; column += COLUMNS) {
      multiply_add<COLUMNS>(output + column / 2, weights + key / 4, values.from(key, column));
    }
  }
  commit_products();
}

// With queries in shared memory, the two warpgroups' products slow each other unless they strictly take turns.
DEVICE void wait_for_turn(int warpgroup, bool wide) {
  if (!QUERIES_IN_REGISTERS && wide) sync_at(TURN_BARRIER + warpgroup, 256);
}

DEVICE void pass_turn(int warpgroup, bool wide) {
  if (!QUERIES_IN_REGISTERS && wide) arrive_at(TURN_BARRIER + 1 - warpgroup, 256);
}

// Runs one warpgroup's share of item `n`, whose blocks are numbered from `first_block` in the pipes.
DEVICE void attend_item(const Arguments &args, Shared &shared, const Item &item, u32 n, u32 first_block, int warpgroup,
                        bool wide) {
  Pipe<BLOCK_STAGES> &key_pipe = shared.block_pipes[KEYS];
  Pipe<BLOCK_STAGES> &value_pipe = shared.block_pipes[VALUES];
  const u32 readers = wide ? 1 : 2;  // A warpgroup that works alone frees the buffers for both.
  const int first_pair = wide ? warpgroup * WARPGROUP_PAIRS : 0;
  const int my_pair = first_pair + threadIdx.x % 128 / 32 * 16 + lane_index() / 4;
  const u32 last_block = first_block + uniform(num_blocks(item)) - 1;
  // Every query of the tile sees these keys, so a block within them needs no mask.
  const int clear_begin = uniform(max(item.key_begin, item.lowest_visible + item.num_queries - 1));
  const int clear_end = uniform(min(item.key_end, item.highest_visible + 1));
  const int start = uniform(first_block_start(item));

  const int pairs_left_for_warp = uniform(item.num_queries * args.slice_heads - my_pair);  // It is lane 0's value.
  Softmax softmax = {{args.scale, args.scale}, pairs_left_for_warp > 8};
  char *tile = shared.queries[n % QUERY_STAGES];
  const char *queries = tile + first_pair * KEY_SIZE * 2;
  shared.query_pipe.wait_to_read(n);
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const int pair = my_pair + 8 * row;
    softmax.sink[row] = shared.sinks[n % QUERY_STAGES][pair - query_of_pair(args, pair) * args.slice_heads];
  }
  if constexpr (FP8_CACHE && BFLOAT16) {
    softmax.scale[0] *= convert_query_row(tile, my_pair);
    softmax.scale[1] *= convert_query_row(tile, my_pair + 8);
    fence_for_tensor_cores();
  }
  // Only converted queries need this barrier. But with it the assembler keeps the loop's counters in uniform registers.
  if constexpr (!QUERIES_IN_REGISTERS) sync_at(OWN_BARRIER + warpgroup, 128);

  float scores[MY_SCORES] = {};
  u32 weights[MY_SCORES / 2] = {};
  float output[MY_OUTPUTS] = {};
  const QueryMatrix query_matrix(queries);
  const u32 last_reader_of_queries = QUERIES_IN_REGISTERS ? first_block : last_block;
  // Rows that came without TMA need a fence. The warps that convert FP8 fence their own writes.
  const bool regular = uniform(has_regular_blocks(args, item));
  auto needs_fence = [&](u32 block) { return !FP8_CACHE && (!regular || block == first_block || block == last_block); };
  auto wait_for_block = [&](Pipe<BLOCK_STAGES> &pipe, u32 block) {
    pipe.wait_to_read(block);
    if (needs_fence(block)) fence_for_tensor_cores();
  };

  // Most blocks of a long item are plain: they need no mask, and neither they nor the next keys need a fence.
  const u32 first_plain = max(clear_begin - start + BLOCK_KEYS - 1, BLOCK_KEYS) / u32(BLOCK_KEYS);
  const int plain_end = min(max(clear_end - start, 0) / u32(BLOCK_KEYS) + 1, last_block - first_block) - 1;
  const u32 num_plain = regular && softmax.has_second_rows ? max(plain_end - int(first_plain), 0) : 0;

  key_pipe.wait_to_read(first_block);
  fence_for_tensor_cores();
  start_scores(scores, query_matrix, KeyMatrix(shared.block<KEYS>(first_block)));
  // What the next pass needs is worked out while the products run.
  ValueMatrix values(shared.block<VALUES>(first_block));
  KeyMatrix next_keys(shared.block<KEYS>(first_block + 1));
  bool has_values = false;
  bool is_plain = false;
  bool has_next_keys = false;
  wait_for_products<0>();
  pin(scores);
  key_pipe.finish_reading(first_block, readers);
  // Each pass must wait for all its products. The assembler reuses the registers of one that runs into the next pass.
#pragma unroll 1
  for (u32 block = first_block;; block++) {
    if (SOFT_CAP && pairs_left_for_warp > 0) softmax.apply_cap(scores, args.soft_cap);
    // A plain block whose values have come skips all the branches within, unless a base must move.
    if (!is_plain || !softmax.weigh_plain(scores, args.soft_cap, weights)) {
      if (block == last_reader_of_queries) shared.query_pipe.finish_reading(n, readers);
      if (pairs_left_for_warp > 0) {
        const int first_key = start + (block - first_block) * BLOCK_KEYS;
        if (CUSTOM_MASK || first_key < clear_begin || first_key + BLOCK_KEYS > clear_end) {
          apply_masks(scores, args, item, my_pair, first_key);
        }
        softmax.weigh(scores, args.soft_cap, weights, output, block == first_block);
      }
      if (!has_values) wait_for_block(value_pipe, block);
      if (block == last_block) break;
    }

    wait_for_turn(warpgroup, wide);
    start_weighted_sum(output, weights, values);
    if constexpr (FP8_CACHE) pass_turn(warpgroup, wide);  // early, since the next keys may still be converting
    if (!has_next_keys) wait_for_block(key_pipe, block + 1);
    start_scores(scores, query_matrix, next_keys);
    if constexpr (!FP8_CACHE) pass_turn(warpgroup, wide);
    wait_for_products<1>();
    value_pipe.finish_reading(block, readers);
    values = ValueMatrix(shared.block<VALUES>(block + 1));
    next_keys = KeyMatrix(shared.block<KEYS>(block + 2));
    has_values = __all_sync(WHOLE_WARP, !needs_fence(block + 1) & value_pipe.is_ready(block + 1));
    if constexpr (HAS_PLAIN_PASS) {
      is_plain = has_values & (block + 1 - first_block - first_plain < num_plain);
      has_next_keys = __all_sync(WHOLE_WARP, is_plain & key_pipe.is_ready(block + 2));
    }
    wait_for_products<0>();
    pin(output);
    pin(scores);
    key_pipe.finish_reading(block + 1, readers);
  }

  wait_for_turn(warpgroup, wide);
  start_weighted_sum(output, weights, values);
  pass_turn(warpgroup, wide);
  if (!wide) arrive_at(HANDOVER_BARRIER + warpgroup, 256);
  const MyRows rows(args, shared.work, item, my_pair);
  wait_for_products<0>();
  pin(output);
  value_pipe.finish_reading(last_block, readers);
  write_results(args, shared.work, rows, softmax, output);
  merge_completed_rows(args, shared.work, rows);
}

DEVICE void attend_items(const Arguments &args, Shared &shared, int warpgroup) {
  u32 block = 0;
  int next_alone = 0;  // the warpgroup that takes the next narrow tile
  if (warpgroup == 1) pass_turn(warpgroup, true);
  for_each_item(shared, [&](const Item &item, u32 n) {
    const bool wide = uniform(item.num_queries) * args.slice_heads > WARPGROUP_PAIRS;
    if (wide || warpgroup == next_alone) {
      attend_item(args, shared, item, n, block, warpgroup, wide);
    } else {
      // A pipe's barrier tells only neighbouring messages apart, so this warpgroup must not run ahead of the other.
      sync_at(HANDOVER_BARRIER + next_alone, 256);
    }
    if (!wide) next_alone = 1 - next_alone;
    block += uniform(num_blocks(item));
  });
}
