// Loading queries, keys and values into shared memory. One warp does each.
//
// A box whose 16 keys are all wanted, and lie together, goes by TMA. Any other is copied row by row, with zeros for
// the keys outside the item: a zero weight would not cancel a NaN among their values.
#pragma once
#include "rows.cuh"
#include "queue.cuh"

DEVICE void load_queries(const Arguments &args, Shared &shared) {
  for_each_item(shared, [&](const Item &item, u32 n) {
    const QuerySource &source = args.queries[item.uses_sink_queries];
    const int num_pairs = item.num_queries * args.slice_heads;
    const ScatteredRows rows([&](int row) {
      const int pair = min(row, num_pairs - 1);
      const u32 token = query_of_item(shared.work, item, query_of_pair(args, pair)).token;
      return token * source.token_chunks + head_of_pair(args, item, pair) * source.head_chunks;
    });
    shared.query_pipe.wait_to_write(n);
    if (n == 0) wait_for_previous_kernel();
    // Rows past these keep what they held. That is harmless, since no row of a product affects another.
    rows.copy<KEY_SIZE * 2, true>(shared.queries[n % QUERY_STAGES], source.base, sizeof(Chunk), num_pairs);
#pragma unroll 1
    for (int head = lane_index(); head < args.slice_heads; head += 32) {
      shared.sinks[n % QUERY_STAGES][head] = sink_of_head(args, item.head_slice * args.slice_heads + head);
    }
    shared.query_pipe.filling(n).hold_open_for_my_copies();
    shared.query_pipe.finish_writing(n);
  });
}

// Loads the blocks of keys, or those of values.
template <Operand OPERAND>
struct BlockLoader {
  static constexpr int ROW_BYTES = SIZE_OF<OPERAND> * CACHE_ELEMENT_BYTES;
  static constexpr int BOX_BYTES = BOX_KEYS * ROW_BYTES;

  const Arguments &args;
  Shared &shared;
  u32 count = 0;  // the blocks loaded so far

  DEVICE void load_item(const Item &item) {
    const int kv_head = u32(item.head_slice) / args.slices_per_kv_head;
    const int pool_end = end_of_pool_keys(args, item);
    int start = first_block_start(item);
#if PAGE_MASK
    start_choosing(args, item, shared.chosen_pages[OPERAND]);
#endif
#pragma unroll 1
    do {
#if PAGE_MASK
      choose_pages(args, item, min(start + BLOCK_KEYS, item.key_end), shared.chosen_pages[OPERAND]);
#endif
      if (STORES_KEYS && start >= max(item.key_begin, pool_end) && start + BLOCK_KEYS <= item.key_end) {
        load_from_inputs(item, kv_head, start);
      } else if (!PAGE_MASK && !args.pool_has_map && start >= item.key_begin && start + BLOCK_KEYS <= pool_end) {
        load_by_rows(item, kv_head, start);
      } else {
        load_by_boxes(item, kv_head, start, pool_end);
      }
      count++;
      start += BLOCK_KEYS;
    } while (start < item.key_end);
  }

  // A key's page in the pool, and its place there.
  DEVICE Place look_up(const Item &item, int key) {
    Place in_list = divide_into_pages(args, key);
#if PAGE_MASK
    in_list.page = shared.chosen_pages[OPERAND][in_list.page];
#endif
    return {__ldg(shared.work.pages + item.first_page + in_list.page), in_list.token};
  }

  DEVICE char *wait_for_buffer() {
    shared.load_pipe(OPERAND).wait_to_write(count);
    if (count == 0) {
      wait_for_previous_kernel();
      if (STORES_KEYS && shared.work.stores_first) {
        shared.keys_stored.wait(0);
        fence_for_tma();
      }
    }
    return shared.loaded_block<OPERAND>(count);
  }

  // A whole block of new keys. They lie in a row, so one lane copies them with a fraction of the instructions.
  DEVICE void load_from_inputs(const Item &item, int kv_head, int start) {
    const Source &inputs = args.inputs[OPERAND];
    const int column = kv_head * int(inputs.head_stride / CACHE_ELEMENT_BYTES);
    const int token = start + item.input_shift;
    const u64 policy = l2_policy(item.readers == 1);
    const u32 target = shared_address(wait_for_buffer());
    Barrier &landed = shared.load_pipe(OPERAND).filling(count);
    if (is_chosen_lane()) {
#pragma unroll
      for (int box = 0; box < BLOCK_BOXES; box++) {
        copy_box(target + box * BOX_BYTES, &inputs.map, column, token + box * BOX_KEYS, 0, landed, policy);
      }
      landed.arrive_expecting(BLOCK_BOXES * BOX_BYTES);
    }
  }

  // A whole block of pages that TMA cannot read, because they are no multiple of a box. Under a page mask the loader
  // has no registers for this, and takes such pages by boxes.
  DEVICE void load_by_rows(const Item &item, int kv_head, int start) {
    const Source &pool = args.pool[OPERAND];
    const ScatteredRows rows([&](int row) {
      const Place place = look_up(item, start + min(row, BLOCK_KEYS - 1));
      return place.page * pool.page_units + place.token * pool.token_units;
    });
    char *block = wait_for_buffer();
    rows.copy<ROW_BYTES, !FP8_CACHE>(block, pool.base + kv_head * pool.head_stride, pool.unit_bytes, BLOCK_KEYS);
    shared.load_pipe(OPERAND).filling(count).hold_open_for_my_copies();
    shared.load_pipe(OPERAND).finish_writing(count);
  }

  // Lane b looks after box b.
  DEVICE void load_by_boxes(const Item &item, int kv_head, int start, int pool_end) {
    const int first = start + lane_index() * BOX_KEYS;
    const bool wanted = lane_index() < BLOCK_BOXES && first < item.key_end;
    const bool whole = wanted && first >= item.key_begin && first + BOX_KEYS <= item.key_end;
    const bool is_new = first >= pool_end;
    const bool by_tma = whole && (is_new || (args.pool_has_map && first + BOX_KEYS <= pool_end));
    Place place = {0, first + item.input_shift};
    if (by_tma && !is_new) place = look_up(item, first);
    const Source &source = is_new ? args.inputs[OPERAND] : args.pool[OPERAND];
    const int column = kv_head * int(source.head_stride / CACHE_ELEMENT_BYTES);
    const u32 wanted_boxes = __ballot_sync(WHOLE_WARP, wanted);
    const u32 tma_boxes = __ballot_sync(WHOLE_WARP, by_tma);
    u32 other_boxes = wanted_boxes & ~tma_boxes;
    const char *my_row = row_in_first_two(item, kv_head, start, pool_end, other_boxes);

    char *block = wait_for_buffer();
    Barrier &landed = shared.load_pipe(OPERAND).filling(count);
    if (by_tma) {
      const u32 target = shared_address(block) + lane_index() * BOX_BYTES;
      copy_box(target, &source.map, column, place.token, place.page, landed, l2_policy(item.readers == 1));
    }
    if (tma_boxes != (1 << BLOCK_BOXES) - 1) {
#pragma unroll 1
      for (int first_lane = 0; other_boxes != 0; first_lane = 16 - first_lane) {
        copy_rows_or_zeros<ROW_BYTES, !FP8_CACHE>(block + (__ffs(other_boxes) - 1) * BOX_BYTES, my_row, first_lane);
        other_boxes &= other_boxes - 1;
        if (first_lane == 16) my_row = row_in_first_two(item, kv_head, start, pool_end, other_boxes);
      }
      landed.hold_open_for_my_copies();
      clear_from(block, __popc(wanted_boxes));
    }
    __syncwarp();
    if (lane_index() == 0) landed.arrive_expecting(__popc(tma_boxes) * BOX_BYTES);
  }

  // The address of this lane's key among the first two of these boxes, or null if the item doesn't have that key.
  DEVICE const char *row_in_first_two(const Item &item, int kv_head, int start, int pool_end, u32 boxes) {
    if (lane_index() >= BOX_KEYS) boxes &= boxes - 1;
    if (boxes == 0) return nullptr;
    const int key = start + (__ffs(boxes) - 1) * BOX_KEYS + lane_index() % BOX_KEYS;
    if (key < item.key_begin || key >= item.key_end) return nullptr;
    if (key >= pool_end) return address_of(args.inputs[OPERAND], {0, key + item.input_shift}, kv_head);
    return address_of(args.pool[OPERAND], look_up(item, key), kv_head);
  }

  // Keys past the item's end may hold anything, because the mask replaces their scores.
  DEVICE void clear_from(char *block, int first_box) {
    if (OPERAND == KEYS || first_box == BLOCK_BOXES) return;
    Chunk *chunks = reinterpret_cast<Chunk *>(block);
#pragma unroll 2
    for (int i = first_box * BOX_BYTES / 16 + lane_index(); i < BLOCK_BOXES * BOX_BYTES / 16; i += 32) chunks[i] = {};
    fence_for_tensor_cores();
  }
};

// The warp that loads keys is furthest ahead, so it is also the one that fetches the items.
DEVICE void load_keys(const Arguments &args, Shared &shared) {
  BlockLoader<KEYS> loader{args, shared};
  take_items(args, shared, [&](const Item &item) { loader.load_item(item); });
}

DEVICE void load_values(const Arguments &args, Shared &shared) {
  BlockLoader<VALUES> loader{args, shared};
  for_each_item(shared, [&](const Item &item, u32) { loader.load_item(item); });
}
