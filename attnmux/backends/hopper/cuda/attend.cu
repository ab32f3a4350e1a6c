// One persistent kernel runs a whole step. Each processor has one thread block, whose warps divide the roles.
// docs/hopper.md explains the design.
#include "loads.cuh"
#include "mainloop.cuh"
#include "store.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(ATOM_BYTES) char memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  const int warp = uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) shared.init();
  if (warp == 1 && lane_index() < 2 && args.pool_has_map) prefetch_map(&args.pool[lane_index()].map);
  __syncthreads();

  // The work list and the pages were ready before the step's first launch. So the loaders look up their first pages
  // while the previous kernel still runs, and wait for it only before they read a tensor.
  if (warp < 4) {
    shrink_registers<LOADER_REGISTERS>();
    if (warp == 0) {
      load_keys(args, shared);
    } else if (warp == 1) {
      load_values(args, shared);
    } else if (warp == 2) {
      load_queries(args, shared);
    } else {
      [[maybe_unused]] const bool stores_first = uniform(__ldg(&args.work->stores_first));
      wait_for_previous_kernel();
      let_next_kernel_begin();
#if STORES_KEYS
      store_new_keys(args, shared, stores_first);
#endif
    }
#if FP8_CACHE
  } else if (warp >= 12) {
    shrink_registers<CONVERTER_REGISTERS>();
    if (warp < 14) {
      convert_blocks<KEYS>(shared, threadIdx.x % 64);
    } else {
      convert_blocks<VALUES>(shared, threadIdx.x % 64);
    }
#endif
  } else {
    grow_registers<MULTIPLIER_REGISTERS>();
    wait_for_previous_kernel();
    attend_items(args, shared, warp / 4 - 1);
#if STORES_KEYS
    help_to_store(args, shared);
#endif
  }
}
