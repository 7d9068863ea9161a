// A team's online softmax, in the registers where the score product leaves its sums.
#pragma once

#include "cuda/decode/general/tiles.cuh"

namespace lkv::cuda::general {

// A weight is 2^(score - its row's offset). An offset is set so that the row's largest weight is kLift, and then stays
// until a weight is 2^16 times that, so the usual tile takes no maximum and rescales nothing.
//
// The output is divided by the sum of the weights as they were rounded to bf16, which cancels most of that error. `lse`
// comes from the sum of the exact ones.
template <class Products>
class Softmax {
 public:
  __device__ Softmax(Shared& shared, int team, int warp) : shared_(shared), team_(team), warp_(warp) {
#pragma unroll
    for (float& offset : offsets_) offset = kNoScore;
  }

  // Once this returns, the whole team's weights and values are ready for the output product.
  __device__ __forceinline__ void write_weights(const Scores& scores, Output& out) {
    constexpr float kLargestWeight = kLift * 0x1p16F;
    const auto matrices = SharedTile<WeightMatrices>(shared_.weights[team_]).from(2 * warp_, 0, 4 * lane_index());
    Scores weights;
    uint32_t pairs[kRows / 4];
    LKV_KEEP_ROLLED
    for (bool raises = is_new_;; raises = true) {
      if (raises) raise_offsets(scores, out);
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        weights[i] = ptx::ex2(scores[i] - offsets_[own_row(i)]);
        largest = fmaxf(largest, weights[i]);
      }
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 2) {
        pairs[i / 2] = ptx::bf16x2_from_floats(weights[i], weights[i + 1]);
        matrices.store(pairs[i / 2], side_of(i), i / 4, 0);
      }
      Products::publish_stores();
      if (!ptx::barrier_any(kTeamBarrier + team_, kTeamThreads, !raises && largest > kLargestWeight)) break;
    }
    is_new_ = false;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float2 rounded = ptx::floats_from_bf16x2(pairs[i / 2]);
      exact_[own_row(i)] += weights[i];
      rounded_[own_row(i)] += i % 2 == 0 ? rounded.x : rounded.y;
    }
  }

  __device__ __forceinline__ void write_totals() const {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float exact = sum_over_lanes(exact_[r], 4, 32);
      const float rounded = sum_over_lanes(rounded_[r], 4, 32);
      if (quad_index() != 0) continue;
      auto& totals = shared_.totals[team_][row_of(r)];
      reinterpret_cast<float*>(&totals.exact)[warp_] = exact;
      reinterpret_cast<float*>(&totals.rounded)[warp_] = rounded;
      if (warp_ == 0) shared_.offsets[team_][row_of(r)] = offsets_[r];
    }
  }

 private:
  static constexpr int kOwnRows = kRows / 4;

  __device__ __forceinline__ void raise_offsets(const Scores& scores, Output& out) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (side_of(i) != 0) continue;
      const float peak = max_over_lanes(fmaxf(scores[i], scores[i + 2]), 4, 32);
      if (quad_index() == 0) shared_.peaks[team_][row_of(own_row(i))][warp_] = peak;
    }
    ptx::barrier_sync(kTeamBarrier + team_, kTeamThreads);
    float rescales[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const auto peaks = ptx::load_shared<float4>(ptx::shared_address(shared_.peaks[team_][row_of(r)]));
      const float peak = fmaxf(fmaxf(peaks.x, peaks.y), fmaxf(peaks.z, peaks.w));
      const float offset = fmaxf(offsets_[r], __fadd_ru(peak, -kLiftExponent));
      rescales[r] = ptx::ex2(offsets_[r] - offset);
      offsets_[r] = offset;
      exact_[r] *= rescales[r];
      rounded_[r] *= rescales[r];
    }
    if (is_new_) return;
#pragma unroll
    for (int i = 0; i < kLatentSlabs * kRows / 2; ++i) {
      out[i / (kRows / 2)][i % (kRows / 2)] *= rescales[own_row(i % (kRows / 2))];
    }
  }

  Shared& shared_;
  int team_;
  int warp_;  // within the team
  bool is_new_ = true;
  float offsets_[kOwnRows];
  float exact_[kOwnRows] = {};
  float rounded_[kOwnRows] = {};
};

}  // namespace lkv::cuda::general
