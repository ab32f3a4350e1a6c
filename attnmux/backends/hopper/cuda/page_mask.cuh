// Sparse prefill: a tile reads only the pages of its row whose bits are set.
//
// The item's keys are numbered anew with the hidden pages left out, so only the loaders know of the mask. That keeps
// the causal mask right, because no page from that of the tile's first query on is hidden.
#pragma once
#include "pipes.cuh"

#if PAGE_MASK
// The bits of a word that stand for the pages from `first` on.
DEVICE u32 bits_from(int word, int first) { return __funnelshift_lc(0, 0xffffffff, max(first - 32 * word, 0)); }

DEVICE const u32 *page_mask_of(const Arguments &args, int mask_row) {
  return args.page_mask + i64(mask_row) * args.page_mask_words;
}

// The whole warp calls this, before any other warp sees the item.
DEVICE void leave_out_hidden_pages(const Arguments &args, const WorkList &work, Item &item) {
  __syncwarp();
  if (item.num_queries == 0 || item.key_end <= item.key_begin) return;
  const int tile = args.token_tiles[query_of_item(work, item, 0).token];
  const int mask_row = tile * args.num_kv_heads + item.head_slice;
  const u32 *mask = page_mask_of(args, mask_row);
  // The ends come first and one at a time, which keeps this warp within its few registers.
  auto is_hidden = [&](int page) { return (mask[page / 32] >> page % 32 & 1) == 0; };
  const Place first = divide_into_pages(args, item.key_begin);
  const Place last = divide_into_pages(args, item.key_end - 1);
  __syncwarp();
  if (lane_index() == 0) {
    item.mask_start = mask_row;
    if (is_hidden(first.page)) item.key_begin -= first.token;
  }
  int hidden_keys = lane_index() == 0 && is_hidden(last.page) ? last.token + 1 : 0;
#pragma unroll 1
  for (int word = first.page / 32 + lane_index(); word <= last.page / 32; word += 32) {
    hidden_keys += __popc(~mask[word] & bits_from(word, first.page) & ~bits_from(word, last.page)) * args.page_size;
  }
  hidden_keys = __reduce_add_sync(WHOLE_WARP, hidden_keys);
  if (lane_index() == 0) {
    item.key_end -= hidden_keys;
    item.highest_visible -= hidden_keys;
  }
}

DEVICE void start_choosing(const Arguments &args, const Item &item, ChosenPages &chosen) {
  __syncwarp();
  if (lane_index() == 0) chosen.next_page = chosen.next_place = divide_into_pages(args, item.key_begin).page;
}

// Makes sure that the ring has the pages of the block that ends at `key_end`.
DEVICE void choose_pages(const Arguments &args, const Item &item, int key_end, ChosenPages &chosen) {
  if (key_end <= item.key_begin) return;
  __syncwarp();
  int page = chosen.next_page;
  int place = chosen.next_place;
#pragma unroll 1
  for (const int last = divide_into_pages(args, key_end - 1).page; place <= last; page = page / 32 * 32 + 32) {
    const u32 bits = page_mask_of(args, item.mask_start)[page / 32] & 0xffffffff << page % 32;
    const int my_place = place + __popc(bits & ((1u << lane_index()) - 1));
    if (bits >> lane_index() & 1) chosen[my_place] = page / 32 * 32 + lane_index();
    place += __popc(bits);
  }
  __syncwarp();
  if (lane_index() == 0) {
    chosen.next_page = page;
    chosen.next_place = place;
  }
}
#endif
