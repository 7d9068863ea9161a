// The online softmax, and the second product, V^T P^T.
#pragma once

#include "hip/decode/score.cuh"

namespace lkv::hip {

// The softmax's reference moves only when a score passes it by this much, so most steps rescale nothing.
constexpr float kReferenceSlack = 4;

// fp16 weights are multiplied by this, which takes the largest possible one to 2^15.
constexpr float kFp16WeightLift = 0x1p11F;

// A wave's attention over its tokens so far. A lane has one query row, and a quarter of its columns.
template <class T>
class Accumulator {
 public:
  __device__ Accumulator() {
    if constexpr (kRoundsToBf16) keep_in_agprs(ones_);
  }

  // `values` has the step's first panel.
  __device__ void add(const Step<T>& step, StepFloats scores, const ValuePanel& values) {
    follow_largest(__builtin_reduce_max(scores));
    const StepFloats exponents = scores + offset_;
    StepFloats weights;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) weights[i] = Wave::ex2(exponents[i]);
    exact_sums_ += weights.lo + weights.hi;

    if constexpr (T::kFloatScales) {
      add_scaled_values(step, weights, values);
    } else if constexpr (T::kOperand == Codec::kFp16) {
      add_fp16_values(step, weights, values);
    } else {
      add_bf16_values(step, weights, values);
    }
  }

  [[nodiscard]] __device__ const PanelSums& panel(int index) const { return sums_[index]; }

  __device__ void publish(RowSums& row_sums) const {
    float own = 0;
#pragma unroll
    for (int i = 0; i < kLaneTokens / 2; ++i) own += exact_sums_[i];
    const float exact = gpu::sum_over_lanes<Wave>(own, kMfmaSide, Wave::kLanes);
    const float lift = T::kOperand == Codec::kFp16 ? kFp16WeightLift : 1;
    if (mfma_group() != 0) return;
    row_sums.reference[mfma_index()] = -offset_;
    row_sums.exact[mfma_index()] = exact;
    row_sums.applied[mfma_index()] = kRoundsToBf16 ? rounded_sums_.x : exact * lift;
  }

 private:
  static constexpr bool kRoundsToBf16 = T::kOperand == Codec::kBf16 && !T::kFloatScales;

  // Each row decides for itself, so that its bits don't depend on the wave's other rows.
  __device__ void follow_largest(float score) {
    if (!any_lane(score + offset_ > kReferenceSlack)) [[likely]]
      return;
    const float largest = gpu::max_over_lanes<Wave>(score, kMfmaSide, Wave::kLanes);
    const float offset = largest + offset_ > kReferenceSlack ? -largest : offset_;
    const float rescale = Wave::ex2(offset - offset_);
    offset_ = offset;
    exact_sums_ *= rescale;
    rounded_sums_ *= rescale;
#pragma unroll
    for (PanelSums& panel : sums_) {
#pragma unroll
      for (Floats4& sum : panel) sum *= rescale;
    }
  }

  // Calls multiply(panel, its values) for each panel, while the next is on its way.
  template <class Multiply>
  __device__ static void for_each_panel(const Step<T>& step, const ValuePanel& first, Multiply multiply) {
    ValuePanel values[2] = {first};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      keep_order();
      values[panel % 2].wait();
      if (panel + 1 < kPanels) values[(panel + 1) % 2].load(step.rows, panel + 1);
      keep_order();
      multiply(panel, values[panel % 2]);
    }
    keep_order();
  }

  // The output is divided by the sum of the rounded weights, which cancels most of their error.
  __device__ void add_bf16_values(const Step<T>& step, StepFloats weights, const ValuePanel& first) {
    const StepOperand rounded = rounded_operand<Codec::kBf16>(weights);
    for_each_panel(step, first, [&](int panel, const ValuePanel& values) {
      add_product<T::kOperand>(values, rounded, sums_[panel]);
    });
    rounded_sums_ = mfma<Codec::kBf16>(ones_, rounded, rounded_sums_);
  }

  // A float scale is folded into its token's weight. No sum cancels the rounding of that, so it takes two bf16 terms.
  __device__ void add_scaled_values(const Step<T>& step, StepFloats weights, const ValuePanel& first) {
    for_each_panel(step, first, [&](int panel, const ValuePanel& values) {
      StepFloats rest = weights * step.float_scales[panel];
      const StepOperand rounded = rounded_operand<Codec::kBf16>(rest);
#pragma unroll
      for (int i = 0; i < kLaneTokens / 2; ++i) {
        const float2 taken = floats_from_bf16_pair(rounded[i]);
        rest[2 * i] -= taken.x;
        rest[2 * i + 1] -= taken.y;
      }
      add_product<T::kOperand>(values, rounded, sums_[panel]);
      add_product<T::kOperand>(values, rounded_operand<Codec::kBf16>(rest), sums_[panel]);
    });
  }

  // fp16 has too little range for the weights, since a light token's values may be far larger than a heavy one's. So
  // weights that it can't hold take a second product in bf16. Most steps have none.
  __device__ void add_fp16_values(const Step<T>& step, StepFloats weights, const ValuePanel& first) {
    constexpr float kLeastNormal = 0x1p-14F;
    weights *= kFp16WeightLift;
    const StepFloats light = weights < kLeastNormal ? weights : StepFloats(0);
    const StepOperand heavy = rounded_operand<Codec::kFp16>(weights - light);
    for_each_panel(step, first, [&](int panel, const ValuePanel& values) {
      add_product<Codec::kFp16>(values, heavy, sums_[panel]);
    });
    if (any_lane(__builtin_reduce_max(light) > 0)) [[unlikely]]
      add_in_bf16_terms(step, rounded_operand<Codec::kBf16>(light));
  }

  __device__ void add_in_bf16_terms(const Step<T>& step, StepOperand weights) {
    sync_wave();  // or the compiler would keep all of the first product's values for this one
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ValuePanel values;
      values.load(step.rows, panel);
#pragma unroll
      for (int tile = 0; tile < kPanelTiles; ++tile) {
        StepOperand terms[2];
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) terms[i % 2][i / 2] = bf16_term(values[tile][i / 2], i % 2 == 1);
        Floats4& sum = sums_[panel][tile];
        sum = mfma<Codec::kBf16>(terms[0], weights, mfma<Codec::kBf16>(terms[1], weights, sum));
        keep_order();
      }
    }
  }

  StepOperand ones_ = 0x3F803F80;
  PanelSums sums_[kPanels] = {};
  Floats4 rounded_sums_ = {};                       // all four are the row's
  Vector<float, kLaneTokens / 2> exact_sums_ = {};  // over the lane's own tokens
  float offset_ = -gpu::kNoScore;  // the reference, negated since only an addition takes two values at once
};

}  // namespace lkv::hip
