// The sizes of one compiled variant. variant.py defines the names in capitals that are not defined here.
#pragma once
#include "work.cuh"

constexpr int BLOCK_BOXES = BLOCK_KEYS / BOX_KEYS;

constexpr int CACHE_ELEMENT_BYTES = FP8_CACHE ? 1 : 2;

// FP8 converts to float16 in one instruction, so an FP8 cache is multiplied in float16 whatever the queries are.
#define MULTIPLIES_BFLOAT16 (BFLOAT16 && !FP8_CACHE)

// Warps 0 to 3 load, warps 4 to 11 multiply, and with an FP8 cache warps 12 to 15 convert.
constexpr int THREADS = FP8_CACHE ? 512 : 384;
constexpr int LOADER_REGISTERS = 40;
constexpr int MULTIPLIER_REGISTERS = FP8_CACHE ? 216 : 232;
constexpr int CONVERTER_REGISTERS = 40;

// Queries that stay in registers spare shared memory a fifth of its traffic. Other variants have no room for them.
#define QUERIES_IN_REGISTERS (KEY_SIZE <= 128 && !FP8_CACHE)

// With heads of 64 a block's products are too short to hide the main loop's branches, so plain blocks skip them.
constexpr bool HAS_PLAIN_PASS = KEY_SIZE == 64 && !FP8_CACHE && !CUSTOM_MASK;

// Keys and values take the same way through the kernel, so arrays of two hold what belongs to each.
enum Operand { KEYS, VALUES };

template <Operand OPERAND>
constexpr int SIZE_OF = OPERAND == KEYS ? KEY_SIZE : VALUE_SIZE;

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
#define MINUS_INFINITY __int_as_float(0xff800000)
