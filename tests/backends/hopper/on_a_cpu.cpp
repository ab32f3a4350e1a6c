// The few parts of CUDA that the scheduler uses, with a CPU thread for each of its threads.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <cmath>
#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;

static thread_local struct { int x; } threadIdx;
static std::barrier<> whole_block(THREADS);
static std::deque<std::barrier<>> warps;

static void __syncthreads() {
  if (THREADS > 1) whole_block.arrive_and_wait();
}

static void __syncwarp() {
  if (WARP_THREADS > 1) warps[threadIdx.x / WARP_THREADS].arrive_and_wait();
}

static long long from_thread(long long value, int thread) {
  static long long offered[THREADS];
  offered[threadIdx.x] = value;
  __syncwarp();
  const long long received = offered[thread];
  __syncwarp();
  return received;
}

static long long __shfl_xor_sync(unsigned, long long value, int bits) { return from_thread(value, threadIdx.x ^ bits); }

static long long __shfl_up_sync(unsigned, long long value, int distance) {
  return from_thread(value, threadIdx.x % WARP_THREADS < distance ? threadIdx.x : threadIdx.x - distance);
}

static unsigned __reduce_min_sync(unsigned lanes, unsigned value) {
  for (int bit = 1; bit < WARP_THREADS; bit *= 2) value = min<unsigned>(value, __shfl_xor_sync(lanes, value, bit));
  return value;
}

static int atomicExch(int *place, int value) { return std::atomic_ref(*place).exchange(value); }

#include "schedule.cu"

extern "C" void run(const Job *job) {
  while (warps.size() < WARPS) warps.emplace_back(WARP_THREADS);
  std::vector<std::jthread> others;
  for (int thread = 1; thread < THREADS; thread++) {
    others.emplace_back([=] {
      threadIdx.x = thread;
      schedule(*job);
    });
  }
  schedule(*job);
}
