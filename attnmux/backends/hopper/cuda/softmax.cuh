// From a block's scores to its weights: the soft cap, the masks and the online softmax, all in base 2.
#pragma once
#include "arguments.cuh"

// A thread's share of a product, in wgmma.cuh's order.
constexpr int MY_SCORES = BLOCK_KEYS / 2;
constexpr int MY_OUTPUTS = VALUE_SIZE / 2;

DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }

// The fast tanh is good to 11 bits, which float16 would show where a score nears the cap.
DEVICE float capping_tanh(float x) {
  if (BFLOAT16) return tanh_fast(x);
  const float far_from_zero = 1 - __fdividef(2, exp2_fast(x * (2 * LOG2_E)) + 1);
  return fabsf(x) < 0.0625f ? x - x * x * x * (1.f / 3 - x * x * (2.f / 15)) : far_from_zero;
}

// A word with a bit for each of a thread's columns, in order. Those before `limit` are set.
DEVICE u32 columns_before(int limit) {
  const int count = max(limit, 0) / 8 * 2 + min(max(limit, 0) % 8, 2);
  return __funnelshift_lc(0xffffffff, 0, count);
}

// Hides the keys that a thread's two rows don't see. `my_pair` is the first of those rows.
DEVICE void apply_masks(float (&scores)[MY_SCORES], const Arguments &args, const Item &item, int my_pair, int start) {
  const int my_first_key = start + lane_index() % 4 * 2;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const int query = min(query_of_pair(args, my_pair + 8 * row), item.num_queries - 1);
    const int begin = max(item.key_begin, item.lowest_visible + query);
    const int end = min(item.key_end, item.highest_visible + query + 1);
    u32 visible = columns_before(end - my_first_key) & ~columns_before(begin - my_first_key);
    if constexpr (CUSTOM_MASK) {
      const u8 *mask = args.mask + (i64(item.mask_start) + i64(query) * item.mask_width + my_first_key);
      const u32 in_range = visible;
#pragma unroll 4
      for (int bit = 0; bit < MY_SCORES / 2; bit++) {
        if ((in_range >> bit & 1) && mask[bit / 2 * 8 + bit % 2] == 0) visible ^= 1 << bit;
      }
    }
#pragma unroll
    for (int bit = 0; bit < MY_SCORES / 2; bit++) {
      if ((visible & 1 << bit) == 0) scores[bit / 2 * 4 + 2 * row + bit % 2] = MINUS_INFINITY;
    }
  }
}

// The running softmax of a thread's two rows.
//
// Weights are taken relative to a row's `base`, which need not be its greatest logit: any value will do that keeps them
// in range. So the base is the greatest logit of the row's first block, and moves only if a later block's weights come
// out too large. Most blocks then need no maximum and no rescaling.
struct Softmax {
  static constexpr float LARGEST_SUM = 4096;  // of a thread's weights in one row and block; float16 ends at 65,504

  float scale[2];
  bool has_second_rows;                              // A decode tile fills only the first 8 of a warp's 16 rows.
  float base[2] = {MINUS_INFINITY, MINUS_INFINITY};  // until the row has seen a key
  float total[2] = {0, 0};                           // of this thread's columns
  float sink[2] = {};                                // Only the epilogue counts these in.
  bool lacks_a_base = true;                          // whether any row of the warp does

  DEVICE void apply_cap(float (&scores)[MY_SCORES], float cap) const {
    const float inverse = __fdividef(1, cap);
#pragma unroll
    for (int i = 0; i < MY_SCORES; i++) scores[i] = capping_tanh(scores[i] * (scale[row_of_element(i)] * inverse));
  }

  // Turns a block's scores into its weights, and rescales `output` if a base moves.
  DEVICE void weigh(const float (&scores)[MY_SCORES], float cap, u32 (&weights)[MY_SCORES / 2],
                    float (&output)[MY_OUTPUTS], bool first_block) {
    const float to_logit[2] = {(SOFT_CAP ? cap : scale[0]) * LOG2_E, (SOFT_CAP ? cap : scale[1]) * LOG2_E};
    float sum[2] = {0, 0};
#pragma unroll 1
    for (bool again = false;; again = true) {
      if (lacks_a_base || again) move_bases(scores, to_logit, sum, output, first_block);
      if (has_second_rows) {
        exponentiate<2>(scores, to_logit, weights, sum);
      } else {
        exponentiate<1>(scores, to_logit, weights, sum);
      }
      if (again || !__any_sync(WHOLE_WARP, fmaxf(sum[0], sum[1]) > LARGEST_SUM)) break;
    }
    total[0] += sum[0];
    total[1] += sum[1];
  }

  // The same without a branch, for a block that needs no mask. It fails, and changes no total, if a base must move.
  DEVICE bool weigh_plain(const float (&scores)[MY_SCORES], float cap, u32 (&weights)[MY_SCORES / 2]) {
    const float to_logit[2] = {(SOFT_CAP ? cap : scale[0]) * LOG2_E, (SOFT_CAP ? cap : scale[1]) * LOG2_E};
    float sum[2];
    exponentiate<2>(scores, to_logit, weights, sum);
    const bool failed = __any_sync(WHOLE_WARP, lacks_a_base || fmaxf(sum[0], sum[1]) > LARGEST_SUM);
    total[0] += failed ? 0 : sum[0];
    total[1] += failed ? 0 : sum[1];
    return !failed;
  }

  template <int ROWS>
  DEVICE void exponentiate(const float (&scores)[MY_SCORES], const float (&to_logit)[2], u32 (&weights)[MY_SCORES / 2],
                           float (&sum)[2]) const {
#pragma unroll
    for (int i = 0; i < MY_SCORES; i += 2) {
      const int row = row_of_element(i);
      if (row >= ROWS) continue;
      const float shift = base[row] == MINUS_INFINITY ? 0 : -base[row];
      const float first = exp2_fast(fmaf(scores[i], to_logit[row], shift));
      const float second = exp2_fast(fmaf(scores[i + 1], to_logit[row], shift));
      sum[row] = i < 4 ? first + second : sum[row] + (first + second);
      weights[i / 2] = pack<MULTIPLIES_BFLOAT16>(first, second);
    }
  }

  // Each row decides by its own numbers alone, so that its bits don't depend on the rest of the tile.
  DEVICE void move_bases(const float (&scores)[MY_SCORES], const float (&to_logit)[2], const float (&sum)[2],
                         float (&output)[MY_OUTPUTS], bool first_block) {
    float fade[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < MY_SCORES; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      const float greatest = quad_max(fmaxf(even, odd)) * to_logit[row];
      const bool too_large = quad_max(sum[row]) > LARGEST_SUM;
      fade[row] = too_large ? exp2_fast(base[row] - greatest) : 1;
      if (too_large || base[row] == MINUS_INFINITY) base[row] = greatest;
      total[row] *= fade[row];
    }
    lacks_a_base = __any_sync(WHOLE_WARP, fminf(base[0], base[1]) == MINUS_INFINITY);
    if (first_block) return;
#pragma unroll
    for (int i = 0; i < MY_OUTPUTS; i++) output[i] *= fade[row_of_element(i)];
  }
};
