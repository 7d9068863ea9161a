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
  // `values` has the step's first panel.
  __device__ void add(const Step<T>& step, StepFloats scores, const ValuePanel& values) {
    follow_largest(__builtin_reduce_max(scores));
    const StepFloats exponents = scores - reference_;
    StepFloats weights;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) weights[i] = Wave::ex2(exponents[i]);
#pragma unroll
    for (int i = 0; i < kLaneTokens; i += 2) exact_sums_ += Vector<float, 2>{weights[i], weights[i + 1]};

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
    const float exact = gpu::sum_over_lanes<Wave>(exact_sums_.x + exact_sums_.y, kMfmaSide, Wave::kLanes);
    const float lift = T::kOperand == Codec::kFp16 ? kFp16WeightLift : 1;
    if (mfma_group() != 0) return;
    row_sums.reference[mfma_index()] = reference_;
    row_sums.exact[mfma_index()] = exact;
    row_sums.applied[mfma_index()] = kRoundsToBf16 ? rounded_sums_.x : exact * lift;
  }

 private:
  static constexpr bool kRoundsToBf16 = T::kOperand == Codec::kBf16 && !T::kFloatScales;

  // Each row decides for itself, so that its bits don't depend on the wave's other rows.
  __device__ void follow_largest(float score) {
    if (!any_lane(score - reference_ > kReferenceSlack)) [[likely]]
      return;
    const float largest = gpu::max_over_lanes<Wave>(score, kMfmaSide, Wave::kLanes);
    const float reference = largest - reference_ > kReferenceSlack ? largest : reference_;
    const float rescale = Wave::ex2(reference_ - reference);
    reference_ = reference;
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

  __device__ static void add_product(const ValuePanel& values, StepOperand weights, PanelSums& sums) {
#pragma unroll
    for (int tile = 0; tile < kPanelTiles; ++tile) sums[tile] = mfma<T::kOperand>(values[tile], weights, sums[tile]);
  }

  // The output is divided by the sum of the rounded weights, which cancels most of their error.
  __device__ void add_bf16_values(const Step<T>& step, StepFloats weights, const ValuePanel& first) {
    constexpr uint32_t kOnes = 0x3F803F80;
    const StepOperand rounded = rounded_operand<Codec::kBf16>(weights);
    for_each_panel(step, first, [&](int panel, const ValuePanel& values) { add_product(values, rounded, sums_[panel]); });
    rounded_sums_ = mfma<Codec::kBf16>(StepOperand(kOnes), rounded, rounded_sums_);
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
      add_product(values, rounded, sums_[panel]);
      add_product(values, rounded_operand<Codec::kBf16>(rest), sums_[panel]);
    });
  }

  // Returns the weights that are normal in fp16, and leaves the lighter ones.
  __device__ static StepOperand take_fp16_band(StepFloats& weights) {
    constexpr float kLeastNormal = 0x1p-14F;
    const StepFloats band = weights < kLeastNormal ? StepFloats(0) : weights;
    weights = weights < kLeastNormal ? weights : StepFloats(0);
    return rounded_operand<Codec::kFp16>(band);
  }

  // fp16 has too little range for the weights, since a light token's values may be far larger than a heavy one's. So
  // the product is repeated for each further factor of 2^29 that they span. Most steps have no such weight.
  __device__ void add_fp16_values(const Step<T>& step, StepFloats weights, const ValuePanel& first) {
    constexpr float kBandRatio = 0x1p29F;
    weights *= kFp16WeightLift;
    const StepOperand heavy = take_fp16_band(weights);
    for_each_panel(step, first, [&](int panel, const ValuePanel& values) { add_product(values, heavy, sums_[panel]); });
    for (float unit = 1 / kBandRatio; __builtin_expect(any_lane(__builtin_reduce_max(weights) > 0), false);
         unit /= kBandRatio) {
      weights *= kBandRatio;
      const StepOperand light = take_fp16_band(weights);
      ValuePanel again;
      again.load(step.rows, 0);
      for_each_panel(step, again, [&](int panel, const ValuePanel& values) {
        PanelSums product = {};
        add_product(values, light, product);
#pragma unroll
        for (int tile = 0; tile < kPanelTiles; ++tile) sums_[panel][tile] += product[tile] * unit;
      });
    }
  }

  PanelSums sums_[kPanels] = {};
  float reference_ = gpu::kNoScore;
  Vector<float, 2> exact_sums_ = {};  // over the lane's own tokens
  Floats4 rounded_sums_ = {};         // all four are the row's
};

}  // namespace lkv::hip
