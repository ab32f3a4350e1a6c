// What the scheduler's threads do together. All of them call each function, and then see all that it wrote.
//
// The scheduler uses only a few of CUDA's functions, so the tests can compile it for a CPU.
#pragma once
#include "work.cuh"

constexpr int WARPS = THREADS / WARP_THREADS;

// The kernel runs once, from a cold instruction cache, so short code is fast code.
#define CALLED __device__ __noinline__

template <typename Visit>
DEVICE void for_each(int count, Visit visit) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) visit(i);
  __syncthreads();
}

struct Sums {
  i64 before_mine;
  i64 total;
};

CALLED Sums add_up_threads(i64 mine) {
  __shared__ i64 warp_sums[WARPS];
  const int lane = threadIdx.x % WARP_THREADS;
  const int my_warp = threadIdx.x / WARP_THREADS;
  i64 up_to_mine = mine;
  for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    const i64 below = __shfl_up_sync(WHOLE_WARP, up_to_mine, distance);
    if (lane >= distance) up_to_mine += below;
  }
  if (lane == WARP_THREADS - 1) warp_sums[my_warp] = up_to_mine;
  __syncthreads();
  Sums sums = {up_to_mine - mine, 0};
  for (int warp = 0; warp < WARPS; warp++) {
    if (warp < my_warp) sums.before_mine += warp_sums[warp];
    sums.total += warp_sums[warp];
  }
  return sums;
}

// Calls `visit(i, value(i), the sum of the values before i)`, and returns the sum of all.
template <typename Value, typename Visit>
DEVICE i64 scan(int count, Value value, Visit visit) {
  i64 total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += THREADS) {
    const int i = first + threadIdx.x;
    const i64 mine = i < count ? value(i) : 0;
    const Sums sums = add_up_threads(mine);
    if (i < count) visit(i, mine, total + sums.before_mine);
    total += sums.total;
    __syncthreads();
  }
  return total;
}

template <typename Value>
DEVICE i64 sum(int count, Value value) {
  return scan(count, value, [](int, i64, i64) {});
}

// Fills `count + 1` entries with the sum of the values before each, and returns the last.
template <typename Value>
DEVICE i64 prefix_sums(int count, Value value, i64 *sums) {
  return scan(count + 1, [&](int i) { return i < count ? i64(value(i)) : 0; },
              [&](int i, i64, i64 before) { sums[i] = before; });
}

// The greatest of some values that are not negative.
template <typename Value>
DEVICE i64 greatest(int count, Value value) {
  __shared__ i64 of_warps[WARPS];
  i64 result = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) result = max(result, i64(value(i)));
  for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    result = max(result, __shfl_xor_sync(WHOLE_WARP, result, distance));
  }
  if (threadIdx.x % WARP_THREADS == 0) of_warps[threadIdx.x / WARP_THREADS] = result;
  __syncthreads();
  for (int warp = 0; warp < WARPS; warp++) result = max(result, of_warps[warp]);
  __syncthreads();
  return result;
}

// Sorts from the greatest down, by a bitonic network in which pairs that reach past the end are left out.
CALLED void sort_descending(i64 *keys, int count) {
  constexpr int MOST_IN_SHARED_MEMORY = 2048;
  __shared__ i64 nearby[MOST_IN_SHARED_MEMORY];
  i64 *sorted = count <= MOST_IN_SHARED_MEMORY ? nearby : keys;
  for_each(count, [&](int i) { sorted[i] = keys[i]; });
  for (int run = 2; run / 2 < count; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const int flipped_bits = distance == run / 2 ? run - 1 : distance;
      for_each(count, [&](int i) {
        const int partner = i ^ flipped_bits;
        if (partner < i || partner >= count) return;
        const i64 first = sorted[i];
        const i64 second = sorted[partner];
        sorted[i] = max(first, second);
        sorted[partner] = min(first, second);
      });
    }
  }
  for_each(count, [&](int i) { keys[i] = sorted[i]; });
}

// One thread alone may call this. It returns how many of some ascending values are at most `limit`.
DEVICE int count_up_to(const i64 *values, int count, i64 limit) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (values[middle] <= limit) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The run that holds `position`, given the results of `prefix_sums` over the runs' lengths.
DEVICE int run_at(const i64 *sums, int count, i64 position) { return count_up_to(sums, count, position) - 1; }
