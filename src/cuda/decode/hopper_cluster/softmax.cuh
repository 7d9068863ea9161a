// A team's online softmax. A warp takes two query rows, and each lane one token of the step.
#pragma once

#include "cuda/decode/hopper_cluster/layout.cuh"

namespace lkv::cuda::cluster {

template <class T>
class Softmax {
 public:
  // With 8 rows it runs in the last four warps, since the others have the rope part to multiply.
  __device__ Softmax(const Problem& problem, bool is_valid, typename T::Shared& shared, Place place)
      : problem_(problem),
        queries_(shared.queries),
        exchange_(shared.teams[place.team]),
        place_(place),
        pair_(place.slab - (kSlabs - T::kRows / 2)) {
    totals_[0] = totals_[1] = {kNoScore, is_valid ? 0 : NAN};
  }

  // The stage is loaded anew while the weights are worked out, so this comes before.
  [[nodiscard]] __device__ static float read_bias(uint32_t stage) {
    return ptx::load_shared<float>(stage + token() * sizeof(float));
  }

  __device__ void write_weights(int step, float bias) {
    if (pair_ < 0) return;
    float2 shares[kSlabs + 1] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs + 1; ++slab) {
      if (slab == kSlabs && !(T::kMayHaveRope && problem_.cache.rope_dim > 0)) break;
      shares[slab] = reinterpret_cast<const float2*>(exchange_.scores[slab][pair_].sums)[lane_index()];
    }
#pragma unroll
    for (int i = kSlabs - !T::kMayHaveRope; i > 0; --i) {
      shares[(i - 1) / 2].x += shares[i].x;
      shares[(i - 1) / 2].y += shares[i].y;
    }

    const int place = token() % kGroup / 2 * 8 + token() / kGroup * 2 + token() % 2;
    float rescales[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const bool is_seen = step * kStepTokens + token() < queries_.seen[place_.swapped(2 * pair_ + side)];
      const float score = (is_seen ? (side == 0 ? shares[0].x : shares[0].y) * queries_.score_scale : -INFINITY) + bias;
      TeamTotal& total = totals_[side];
      const float row_max = largest_of_warp(fmaxf(score, total.row_max));
      const float weight = ptx::ex2(score - row_max);
      rescales[side] = ptx::ex2(total.row_max - row_max);
      total = {row_max, total.sum * rescales[side] + weight};
      exchange_.weights[2 * pair_ + side][place] = static_cast<uint16_t>(ptx::bf16x2_from_floats(weight * kLift, 0));
    }
    if (lane_index() == 0) reinterpret_cast<float2*>(exchange_.rescales)[pair_] = {rescales[0], rescales[1]};
  }

  __device__ void write_totals() const {
    if (pair_ < 0) return;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = sum_over_lanes(totals_[side].sum, 1, 32);
      if (lane_index() == 0) exchange_.totals[place_.swapped(2 * pair_ + side)] = {totals_[side].row_max, sum};
    }
  }

 private:
  // Lanes follow the order of the score fragments.
  __device__ static int token() { return lane_index() / 16 * 16 + lane_index() % 2 * kGroup + lane_index() % 16 / 2; }

  // Flipping the other bits of a negative float makes floats compare as integers do.
  __device__ static float largest_of_warp(float value) {
    const auto flipped = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return bits_as<float>(flipped(__reduce_max_sync(kAllLanes, flipped(bits_as<int>(value)))));
  }

  const Problem& problem_;
  const Queries<T::kRows>& queries_;
  TeamExchange<T::kRows>& exchange_;
  Place place_;
  int pair_;             // of rows. Negative: this warp has none
  TeamTotal totals_[2];  // the sums are of this lane's tokens
};

}  // namespace lkv::cuda::cluster
