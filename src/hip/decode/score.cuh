// The first product, K Q^T. Its result has the layout of the second one's operand.
#pragma once

#include "hip/decode/query.cuh"
#include "hip/decode/tiles.cuh"

namespace lkv::hip {

// The tokens that a wave multiplies at a time.
template <class T>
struct Step {
  const TokenRow* rows;
  StepFloats biases;
  StepFloats float_scales[kPanels];

  // `first` counts from the round's first token.
  __device__ Step(SharedStorage& shared, int round, uint32_t first) : rows(shared.rows + first) {
    __builtin_assume(first % kStepTokens == 0);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const uint32_t token = first + step_token(i / 4 * 4);
      const float* four = shared.biases[token / kWaveTokens].of + TokenBiases::first_of(round) + token % kWaveTokens;
      biases[i] = (*reinterpret_cast<const Floats4*>(four))[i % 4];
      if constexpr (T::kFloatScales) {
        const Floats4 scales = shared.float_scales.of(token + i % 4);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) float_scales[panel][i] = scales[panel];
      }
    }
  }
};

// Some fragments of the step's keys.
class KeyPanel {
 public:
  static constexpr int kLatent = kPanelPackets / kFragmentPackets;
  static constexpr int kRope = kRopePackets / kFragmentPackets;

  // The panel after the last is the rope part.
  __device__ void load(const TokenRow* step, int panel) {
#pragma unroll
    for (int i = 0; i < count(panel); ++i) {
#pragma unroll
      for (int tile = 0; tile < kStepTiles; ++tile) {
        const TokenRow& row = step[tile * kMfmaSide];
        const Packet* first = panel < kPanels ? row.latent + panel * kPanelPackets : row.rope;
        keys_[i][tile] = read_keys(first + i * kFragmentPackets);
      }
    }
  }

  template <Codec Operand>
  __device__ void multiply(const Packet* query, int panel, Floats4 (&sums)[kStepTiles]) const {
    wait_for(keys_[count(panel) - 1][kStepTiles - 1]);
#pragma unroll
    for (int i = 0; i < count(panel); ++i) {
#pragma unroll
      for (int tile = 0; tile < kStepTiles; ++tile) {
        sums[tile] = mfma<Operand>(keys_[i][tile], query[panel * kLatent + i], sums[tile]);
      }
    }
  }

 private:
  __device__ static constexpr int count(int panel) { return panel < kPanels ? kLatent : kRope; }

  Packet keys_[kLatent][kStepTiles];
};

// Each of the lane's tokens times its query row. Meanwhile the first panel of values is asked for.
template <class T>
__device__ __forceinline__ StepFloats multiply_keys(const Step<T>& step, const Query<T>& query, ValuePanel& values) {
  constexpr int kKeyPanels = kPanels + (T::kHasRope ? 1 : 0);
  KeyPanel keys[2];
  Floats4 sums[kStepTiles] = {};
  StepFloats scaled = {};
  keys[0].load(step.rows, 0);
#pragma unroll
  for (int panel = 0; panel < kKeyPanels; ++panel) {
    keep_order();
    if (panel + 1 < kKeyPanels) keys[(panel + 1) % 2].load(step.rows, panel + 1);
    keep_order();
    keys[panel % 2].multiply<T::kOperand>(query.fragments(), panel, sums);
    if (T::kFloatScales && panel < kPanels) {
      scaled += bits_as<StepFloats>(sums) * step.float_scales[panel];
#pragma unroll
      for (Floats4& sum : sums) sum = 0;
    }
  }
  keep_order();
  values.load(step.rows, 0);
  keep_order();
  return T::kFloatScales ? scaled + bits_as<StepFloats>(sums) : bits_as<StepFloats>(sums);
}

__device__ __forceinline__ StepFloats add_query_terms(StepFloats products) {
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) products[i] += Wave::shuffle_xor<float>(products[i], kTermLanes);
  return products;
}

// The lane's row sees `seen` of the step's tokens, and attends the last `window` of them, or all if that is 0. Adding
// the mask keeps the NaN of a bad index.
__device__ __forceinline__ StepFloats mask_biases(int seen, int window) {
  const uint32_t reach = window == 0 ? kMaxLength : window;
  const uint32_t age = fresh(seen - 1 - step_token(0));  // of the lane's first token, in rows before the last one seen
  StepFloats biases;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) biases[i] = age - (step_token(i) - step_token(0)) < reach ? 0 : -INFINITY;
  return biases;
}

}  // namespace lkv::hip
