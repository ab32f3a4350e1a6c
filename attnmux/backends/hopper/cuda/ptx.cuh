// The machine's instructions, behind names. The matrix products are in wgmma.cuh.
#pragma once
#include "variant.cuh"

DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes hold the same value, so that it can use the warp's uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

// True in one lane. Unlike a test of the lane's index, this tells the assembler that no other lane comes along.
DEVICE bool is_chosen_lane() {
  u32 chosen = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; @one mov.u32 %0, 1; }" : "+r"(chosen));
  return chosen;
}

template <typename T>
DEVICE T *pointer_of_lane(T *pointer, int lane) {
  return reinterpret_cast<T *>(__shfl_sync(WHOLE_WARP, reinterpret_cast<u64>(pointer), lane));
}

DEVICE u32 shared_address(const void *pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// ---- Launch ----

// A launch may begin while the kernel before it still runs. What that kernel writes is safe to touch after this.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void let_next_kernel_begin() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Barriers in shared memory, which count arrivals and bytes ----

struct Barrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive(u32 count = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  // The same by one lane. A branch around `arrive` would make the assembler doubt that the warp stays whole.
  DEVICE void arrive_once(u32 count) {
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
                 "@chosen mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(shared_address(this)),
                 "r"(count)
                 : "memory");
  }

  // Arrives, and keeps the phase open until TMA has delivered so many bytes.
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until this thread's `copy_chunk` calls so far have landed.
  DEVICE void hold_open_for_my_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Whether the phase of this parity is complete. A true answer is as good as a wait.
  DEVICE bool test(u32 parity) {
    u32 complete;
    asm volatile("{ .reg .pred done;\n"
                 "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                 : "=r"(complete)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return complete;
  }

  // Waits until the phase of this parity is complete. The long time limit lets the warp sleep, where it would spin.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// ---- Barriers by number, among so many threads ----

DEVICE void sync_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Orders ordinary writes to shared memory before the tensor cores' reads of it.
DEVICE void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders ordinary writes to global memory before TMA's reads of it.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Whoever reads a count sees all that those who drew its tickets had written.
DEVICE u32 read_count(const u32 *counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Counts from 0 to `last` and starts over. Whoever draws `last` sees all that the earlier callers had written.
DEVICE u32 draw_ticket(u32 *counter, u32 last) {
  u32 ticket;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(last) : "memory");
  return ticket;
}

// ---- Copies from global to shared memory ----

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch_map(const TensorMap *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Data that is read once should not push out of the L2 cache what other processors are about to read again.
DEVICE u64 l2_policy(bool read_once) {
  u64 evict_first, evict_normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(evict_normal));
  return read_once ? evict_first : evict_normal;
}

// Copies one box by TMA. tensor_maps.py explains the five coordinates.
DEVICE void copy_box(u32 target, const TensorMap *map, int column, int token, int page, Barrier &landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, 0, 0, %4}], [%5], %6;" ::"r"(target),
      "l"(map), "r"(column), "r"(token), "r"(page), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

// Copies 16 bytes without waiting for them, or writes zeros and reads nothing.
DEVICE void copy_chunk(u32 target, const char *source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

DEVICE void wait_for_my_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Arithmetic ----

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Four neighbouring lanes, a quad, share each row of a product.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(WHOLE_WARP, x, 1);
  return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

// ---- Conversions. A word holds two 16-bit numbers, the first in its low half. ----

template <bool IS_BFLOAT16>
DEVICE u32 pack(float first, float second) {
  u32 word;
  if constexpr (IS_BFLOAT16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <bool IS_BFLOAT16>
DEVICE float2 unpack(u32 word) {
  if constexpr (IS_BFLOAT16) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    float2 both;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(both.x), "=f"(both.y)
        : "r"(word));
    return both;
  }
}

// Four FP8 numbers as two words of float16.
DEVICE uint2 widen_fp8(u32 four) {
  uint2 words;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(words.x), "=r"(words.y)
      : "r"(four));
  return words;
}

// Rounds two numbers to FP8, saturating.
DEVICE u16 pack_fp8(float first, float second) {
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(second), "f"(first));
  return both;
}

// Eight 16-bit numbers, which is the most that one instruction moves.
struct alignas(16) Chunk {
  u32 words[4];
};
