// The tensor cores' matrix products, and the layout of shared memory that they read.
//
// A product has 64 rows. Each thread of the warpgroup holds two of them, 8 apart, and of every 8 columns the two that
// begin at `2 * (lane % 4)`. So its element `i` is in row `i / 2 % 2` and column `i / 4 * 8 + i % 2`, from those.
#pragma once
#include "ptx.cuh"

// A matrix of 16-bit numbers lies in atoms of 8 rows by 128 bytes, and the atoms of the same rows follow each other.
// Within an atom each row's chunks are permuted by the row's number, which spreads a column over all memory banks.
constexpr int ATOM_BYTES = 1024;

template <int ROW_BYTES>
DEVICE int swizzled_offset(int row, int chunk) {
  return row / 8 * 8 * ROW_BYTES + chunk / 8 * ATOM_BYTES + row % 8 * 128 + (chunk % 8 ^ row % 8) * 16;
}

// Such a matrix as the tensor cores want it described. Distances are in units of 16 bytes.
template <int ROW_BYTES>
struct Matrix {
  u32 low_word;

  DEVICE explicit Matrix(const char *start) {
    constexpr u32 next_atom = ATOM_BYTES / 16;
    low_word = uniform(shared_address(start) / 16 | next_atom << 16);
  }

  // The part that begins at this row, a multiple of 8, and this column.
  DEVICE u64 from(int row, int column) const {
    constexpr u32 next_8_rows = 8 * ROW_BYTES / 16;
    constexpr u32 swizzle_128_bytes = 1;
    const u32 offset = (row * ROW_BYTES + column / 64 * ATOM_BYTES + column % 64 * 2) / 16;
    constexpr u32 high_word = next_8_rows | swizzle_128_bytes << 30;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low_word + offset), "n"(high_word));
    return descriptor;
  }
};

// A warpgroup's 64 rows of such a matrix, loaded into its registers.
template <int ROW_BYTES>
struct MatrixInRegisters {
  u32 words[ROW_BYTES / 8];

  DEVICE explicit MatrixInRegisters(const char *start) {
    const int row = threadIdx.x % 128 / 32 * 16 + lane_index() % 16;
#pragma unroll
    for (int i = 0; i < ROW_BYTES / 8; i += 4) {
      const u32 address = shared_address(start) + swizzled_offset<ROW_BYTES>(row, i / 2 + lane_index() / 16);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(address)
                   : "memory");
    }
  }

  DEVICE const u32 *from(int, int column) const { return words + column / 4; }
};

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest `PENDING` commits are still running.
template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across this point, since products use them asynchronously.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// The instruction lists every register of its result.
#define RESULT_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define RESULT_8(d, i) RESULT_4(d, i), RESULT_4(d, i + 4)
#define RESULT_32(d, i) RESULT_8(d, i), RESULT_8(d, i + 8), RESULT_8(d, i + 16), RESULT_8(d, i + 24)
#define OPERANDS_32                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_40 OPERANDS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OPERANDS_64                                                          \
  OPERANDS_40 ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51" \
              ", %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#if MULTIPLIES_BFLOAT16
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 "
#else
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 "
#endif

// d = a * transpose(b) over 16 columns of both, which lie in shared memory. It adds to d if ADDS.
template <int ROWS_OF_B, bool ADDS>
DEVICE void multiply_transposed(float *d, u64 a, u64 b) {
  if constexpr (ROWS_OF_B == 128) {
    asm volatile(WGMMA("m64n128k16") "{" OPERANDS_64 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : RESULT_32(d, 0), RESULT_32(d, 32)
                 : "l"(a), "l"(b), "n"(int(ADDS)));
  } else if constexpr (ROWS_OF_B == 64) {
    asm volatile(WGMMA("m64n64k16") "{" OPERANDS_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : RESULT_32(d, 0)
                 : "l"(a), "l"(b), "n"(int(ADDS)));
  } else {
    static_assert(ROWS_OF_B == 80);
    asm volatile(WGMMA("m64n80k16") "{" OPERANDS_40 "}, %40, %41, %42, 1, 1, 0, 0;"
                 : RESULT_32(d, 0), RESULT_8(d, 32)
                 : "l"(a), "l"(b), "n"(int(ADDS)));
  }
}

// The same with a in registers.
template <int ROWS_OF_B, bool ADDS>
DEVICE void multiply_transposed(float *d, const u32 *a, u64 b) {
  static_assert(ROWS_OF_B == 128 || !QUERIES_IN_REGISTERS);
  asm volatile(WGMMA("m64n128k16") "{" OPERANDS_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
               : RESULT_32(d, 0), RESULT_32(d, 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)));
}

// d += a * b, with 16 columns of a in registers and 16 rows of b in shared memory.
template <int COLUMNS_OF_B>
DEVICE void multiply_add(float *d, const u32 *a, u64 b) {
  if constexpr (COLUMNS_OF_B == 128) {
    asm volatile(WGMMA("m64n128k16") "{" OPERANDS_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : RESULT_32(d, 0), RESULT_32(d, 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    static_assert(COLUMNS_OF_B == 64);
    asm volatile(WGMMA("m64n64k16") "{" OPERANDS_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : RESULT_32(d, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}
