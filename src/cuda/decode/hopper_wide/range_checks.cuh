// An fp16 query needs fp16 operands, which lack the range of block scales. A value or a weight that is too small for
// them is off by up to 2^-25, and a value that is too large becomes infinite. So a work item checks afterwards that
// neither showed, which costs its tiles next to nothing. If one did, it asks for a redo.
#pragma once

#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/redo.cuh"
#include "cuda/dequant/half.cuh"

namespace lkv::cuda::wide {

constexpr float kOperandError = 0x1p-25F;
constexpr float kHarmlessError = 0x1p-9F;  // in a score, and relative to a result

// Whether the operands' errors can't move a score, however they add up. The sum of the magnitudes in all of a warp's
// query rows stands in for each row's own.
class QueryCheck {
 public:
  __device__ void add(const uint32_t (&pairs)[4]) {
    const uint32_t shrink = ptx::f16x2_from_floats(kShrink, kShrink);
#pragma unroll
    for (const uint32_t pair : pairs) sums_ = ptx::fma_f16x2(pair & 0x7fff7fffU, shrink, sums_);
  }

  __device__ void finish(const Call& call, float score_scale) const {
    const float2 sums = ptx::floats_from_f16x2(sums_);
    const float magnitudes = sum_over_lanes(sums.x + sums.y, 1, 32) / kShrink;
    if (magnitudes * fabsf(score_scale) * kOperandError > kHarmlessError) ask_for_redo(call);
  }

 private:
  static constexpr float kShrink = 0x1p-8F;  // keeps the sums finite

  uint32_t sums_ = 0x00800080U;  // 2^-17 each, for the terms that underflow
};

// Whether some columns of a result are finite, and large beside the errors of the values and of the weights.
// `mean_square` is theirs before `factor` normalizes them. The factor of a row without tokens is 0, and an infinite
// value gives NaN even there. But an infinite key might only hide its token, so `largest_value` must fit too.
__device__ __forceinline__ bool is_result_in_range(float mean_square, float factor, int tokens, float largest_value) {
  const float least = (1 + static_cast<float>(tokens) * largest_value * factor) * (kOperandError / kHarmlessError);
  return mean_square < INFINITY && largest_value <= Fp16Codes::kLargest &&
         (factor == 0 || mean_square * factor * factor >= least * least);
}

}  // namespace lkv::cuda::wide
