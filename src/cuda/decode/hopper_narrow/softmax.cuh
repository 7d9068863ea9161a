// The running softmax, in the registers where the score product leaves its sums.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// A thread has two tokens of T::kScoreRows rows. These say which of them sum i belongs to.
__device__ constexpr int token_of_sum(int i) { return i / 2 % 2; }
__device__ constexpr int row_of_sum(int i) { return i / 8 * 4 + i % 2 * 2 + i / 4 % 2; }

// A score, in base 2, is a sum times its row's factor. A token's magnitude is the factor that its operands lack.
template <class T>
struct Scores {
  float sums[T::kSums];
  float factors[T::kScoreRows];
  float magnitudes[2] = {1, 1};

  __device__ void apply_factors() {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) sums[i] *= factors[row_of_sum(i)];
#pragma unroll
    for (float& factor : factors) factor = 1;
  }
};

// All score warpgroups weigh against the same row maxima, which pass from each tile's handoff to the next.
template <class T>
class Softmax {
 public:
  using Handoff = typename T::Handoff;
  using Rows = float[T::kScoreRows];

  __device__ Softmax(typename T::Shared& shared, int group, int warp) : shared_(shared), group_(group), warp_(warp) {
#pragma unroll
    for (float& row_max : row_maxes_) row_max = kNoScore;
  }

  // What the tile before left in its handoff.
  struct Previous {
    Rows row_maxes;
    bool watched;

    __device__ Previous(const Handoff& handoff, int warp)
        : watched(!kWatchesOnDemand ||
                  ptx::load_shared<Loss>(ptx::shared_address(&handoff.losses[warp])) != kUnwatched) {
      load_rows(row_maxes, handoff.row_maxes);
    }
  };

  // `previous` means nothing if this tile `opens` its work item. may_be_faint() tells whether the operands of one of
  // the thread's tokens may be far smaller than its magnitude says.
  template <class MayBeFaint>
  __device__ void weigh(Scores<T>& scores, const Previous& previous, bool opens, MayBeFaint may_be_faint,
                        Handoff& handoff) {
    Weights weights;
    bool fits = false;
    bool watched = previous.watched;
    if (!opens) {
      move_to(previous.row_maxes);
      if constexpr (kLags) {
        find_weights(scores, weights);
        fits = !ptx::barrier_any(kGroupBarrier + group_, kGroupThreads, overflows(weights));
      }
    }
    if (!fits) {
      const bool alarmed = update_row_max(scores, kWatchesOnDemand && may_be_faint());
      if (kWatchesOnDemand) watched = alarmed || (watched && !opens);
      find_weights(scores, weights);
    }
    if constexpr (T::kResiduals) {
      const Loss loss = watched ? hand_over_residuals(weights, fits, handoff) : kUnwatched;
      if (lane_index() == 0) ptx::store_shared(ptx::shared_address(&handoff.losses[warp_]), loss);
    }
#pragma unroll
    for (int i = 0; i < T::kRows / 16; ++i) {
      ptx::stmatrix_transposed(ptx::shared_address(&handoff.weights[warp_][i][lane_index()]), weights.pairs[i]);
    }
    if (threadIdx.x % kGroupThreads < 4) store_rows(handoff.row_maxes, row_maxes_);
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) totals_[r] += weights.totals[r];
  }

  __device__ void hand_over_totals(Handoff& handoff) const {
    Rows totals;
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) totals[r] = sum_over_lanes(totals_[r], 4, 32);
    if (quad_index() != 0) return;
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) handoff.totals[r / 4 * 16 + 4 * quad_lane() + r % 4][warp_] = totals[r];
  }

 private:
  static constexpr Element kOperand = T::Latent::kOperand;
  // fp16 weights sit near the top of their range, and may grow until they overflow before the row maxima have to move.
  // bf16 has range to spare but few bits, so its heaviest weight is exactly 1.
  static constexpr bool kLags = kOperand == Element::kF16;
  static constexpr float kHeaviest = kLags ? 10 : 0;  // in powers of two

  // Block scales take each token's largest operand to the top of fp16's range. A weight that underflows can then matter
  // only if the token that set the row max is mostly zeros, which is seldom. So MXFP4, which has no instruction to
  // spare, looks for underflows only from there on.
  static constexpr bool kWatchesOnDemand = T::kMxScales;
  // Beside such a score, float32 has no bits left for a token's magnitude.
  static constexpr float kHugeScore = 0x1p22F;

  struct Weights {
    uint32_t pairs[T::kRows / 16][4];
    float2 unrounded[T::kRows / 16][4];
    Rows totals;
  };

  __device__ void move_to(const Rows& row_maxes) {
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) {
      totals_[r] *= ptx::ex2(row_maxes_[r] - row_maxes[r]);
      row_maxes_[r] = row_maxes[r];
    }
  }

  __device__ void find_weights(const Scores<T>& scores, Weights& weights) const {
#pragma unroll
    for (int i = 0; i < T::kSums; i += 2) {
      const int token = token_of_sum(i);
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int r = row_of_sum(i + j);
        pair[j] = ptx::ex2(fmaf(scores.sums[i + j], scores.factors[r], -row_maxes_[r]));
        weights.totals[r] = token == 0 ? pair[j] : weights.totals[r] + pair[j];
        pair[j] *= scores.magnitudes[token];
      }
      weights.unrounded[i / 8][2 * token + i / 4 % 2] = {pair[0], pair[1]};
      weights.pairs[i / 8][2 * token + i / 4 % 2] = pair_from_floats<kOperand>(pair[0], pair[1]);
    }
  }

  // Weights are positive, so their bits are in order. Only infinity and NaN carry into the sign.
  __device__ static bool overflows(const Weights& weights) {
    uint32_t heaviest = 0;
#pragma unroll
    for (const auto& pairs : weights.pairs) {
      heaviest = __vimax3_u16x2(__vimax3_u16x2(pairs[0], pairs[1], pairs[2]), pairs[3], heaviest);
    }
    return ((heaviest + 0x04000400U) & 0x80008000U) != 0;
  }

  // For the whole warp.
  __device__ static bool underflows(const Weights& weights) {
    uint32_t lightest = weights.pairs[0][0];
#pragma unroll
    for (const auto& pairs : weights.pairs) {
      lightest = __vimin3_u16x2(__vimin3_u16x2(pairs[0], pairs[1], pairs[2]), pairs[3], lightest);
    }
    return __any_sync(kAllLanes, has_underflow(lightest));
  }

  __device__ Loss hand_over_residuals(Weights& weights, bool fits, Handoff& handoff) const {
    Loss loss = underflows(weights) ? kUnderflow : kNoLoss;
    // Only a huge score's weight can overflow after `update_row_max`. Its residual then takes all of it.
    if (T::kBlockScales && !fits && __any_sync(kAllLanes, overflows(weights))) {
      bool overflowed = false;
#pragma unroll
      for (int i = 0; i < T::kSums / 2; ++i) {
        const float2 pair = weights.unrounded[i / 4][i % 4];
        if (fmaxf(pair.x, pair.y) > Fp16Codes::kLargest) weights.pairs[i / 4][i % 4] = 0, overflowed = true;
      }
      if (__any_sync(kAllLanes, overflowed)) loss = kOverflow;
    }
    if (loss == kNoLoss) return loss;
#pragma unroll
    for (int block = 0; block < T::kRows / 16; ++block) {
      uint32_t residuals[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) residuals[i] = weight_residuals(weights.unrounded[block][i], weights.pairs[block][i]);
      ptx::stmatrix_transposed(ptx::shared_address(&handoff.residuals[warp_][block][lane_index()]), residuals);
    }
    return loss;
  }

  // The log of a weight times its magnitude.
  __device__ static float lifted(float score, float magnitude) {
    return T::kBlockScales && fabsf(score) < kHugeScore ? __fadd_ru(score, ptx::lg2(magnitude)) : score;
  }

  // Raises the row maxima to the tile's largest weights times magnitudes. Returns whether any thread of the group
  // raised the `alarm`, or met a huge score.
  __device__ bool update_row_max(Scores<T>& scores, bool alarm) {
    scores.apply_factors();
    Rows peaks;
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      const int token = token_of_sum(i);
      const float peak = lifted(scores.sums[i], scores.magnitudes[token]);
      peaks[row_of_sum(i)] = token == 0 ? peak : fmaxf(peaks[row_of_sum(i)], peak);
    }
#pragma unroll
    for (float& peak : peaks) peak = max_over_lanes(peak, 4, 32);
    if (quad_index() == 0) store_rows(shared_.peaks[warp_], peaks);
    if constexpr (kWatchesOnDemand) {
#pragma unroll
      for (const float peak : peaks) alarm |= fabsf(peak) >= kHugeScore / 2 && peak != -INFINITY;
      alarm = ptx::barrier_any(kGroupBarrier + group_, kGroupThreads, alarm);
    } else {
      ptx::barrier_sync(kGroupBarrier + group_, kGroupThreads);
    }
#pragma unroll
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      Rows theirs;
      load_rows(theirs, shared_.peaks[warp]);
#pragma unroll
      for (int r = 0; r < T::kScoreRows; ++r) peaks[r] = warp == 0 ? theirs[r] : fmaxf(peaks[r], theirs[r]);
    }
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) peaks[r] = fmaxf(row_maxes_[r], __fadd_ru(peaks[r], -kHeaviest));
    move_to(peaks);
    return alarm;
  }

  typename T::Shared& shared_;
  int group_;
  int warp_;  // within the group
  Rows row_maxes_;
  Rows totals_ = {};  // of this thread's tokens
};

}  // namespace lkv::cuda::narrow
