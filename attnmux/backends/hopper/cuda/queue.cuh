// Which item a processor runs next.
//
// The queue has an entry for each chain and each of its slices of heads. Processor p begins with entry p,
// follows that chain, and then takes the first entry that nobody has. Who runs an item is of no consequence.
#pragma once
#include "page_mask.cuh"

// A warp copies a structure to shared memory with one word in each lane.
template <typename T>
DEVICE int load_my_word(const T *source) {
  return __ldg(reinterpret_cast<const int *>(source) + lane_index() % (sizeof(T) / 4));
}

template <typename T>
DEVICE void store_words(T &target, int word) {
  if (lane_index() < sizeof(T) / 4) reinterpret_cast<int *>(&target)[lane_index()] = word;
  __syncwarp();
}

constexpr u32 NO_ENTRY = 0xffffffff;

// Each entry ends in one draw, so the counter is back at zero when the launch ends.
DEVICE u32 draw_entry(const WorkList &work) {
  const u32 queue_length = work.num_chains * work.slices_per_item;
  if (queue_length <= gridDim.x) return NO_ENTRY;
  u32 entry = 0;
  if (lane_index() == 0) entry = gridDim.x + atomicInc(work.queue_position, queue_length - 1);
  entry = uniform(entry);
  return entry < queue_length ? entry : NO_ENTRY;
}

// The whole warp calls this. It shows each item to the other warps, and then calls `work(item)` itself.
// The next entry is taken only after that, so that a processor with a long item leaves it to one that is free sooner.
template <typename Work>
DEVICE void take_items(const Arguments &args, Shared &shared, Work work) {
  const int lane = lane_index();
  u32 entry = blockIdx.x;
  const Item *first_items = reinterpret_cast<const Item *>(args.work + 1);
  int word = load_my_word(first_items + entry / args.likely_slices_per_item);
  store_words(shared.work, load_my_word(args.work));
  const u32 slices_per_item = shared.work.slices_per_item;
  if (slices_per_item != args.likely_slices_per_item) word = load_my_word(first_items + entry / slices_per_item);
  if (lane == 0 && args.borrowed_parts != nullptr) shared.work.parts = args.borrowed_parts;

  if (entry >= shared.work.num_chains * slices_per_item) entry = NO_ENTRY;
  for (u32 n = 0;; n++) {
    Item &item = shared.items[n % ITEM_STAGES];
    const bool finished = entry == NO_ENTRY;
    shared.item_pipe.wait_to_write(n);
    store_words(item, finished ? 0 : word);
    if (lane == 0) item.head_slice += entry % shared.work.slices_per_item;
#if PAGE_MASK
    if (n == 0) wait_for_previous_kernel();
    leave_out_hidden_pages(args, shared.work, item);
#endif
    shared.item_pipe.finish_writing(n);
    if (finished) return;

    work(item);

    if (item.next != NONE) {
      word = load_my_word(shared.work.items + item.next);
      continue;
    }
    entry = draw_entry(shared.work);
    if (entry != NO_ENTRY) word = load_my_word(shared.work.queue + entry / shared.work.slices_per_item);
  }
}
