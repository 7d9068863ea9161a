// The online softmax, in the registers where the score product leaves its sums.
#pragma once

#include "cuda/decode/hopper_narrow/tiles.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// A thread's accumulators cover two tokens and T::kScoreRows query rows. These give the token and the row of sum i.
__device__ constexpr int token_of_sum(int i) { return i / 2 % 2; }
__device__ constexpr int row_of_sum(int i) { return i / 8 * 4 + i % 2 * 2 + i / 4 % 2; }

// A score, in base 2, is a sum times its row's factor. A token's values are its fp16 operands times its magnitude, so
// the magnitude is folded into the token's weight for the value product.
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

// All score warpgroups use the same row maxima, which pass from each tile's handoff to the next.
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
    bool checks_underflow;

    Previous() = default;
    __device__ Previous(const Handoff& handoff, int warp)
        : checks_underflow(!T::kChecksOnDemand ||
                           ptx::load_shared<Loss>(ptx::shared_address(&handoff.losses[warp])) != kUnchecked) {
      load_rows(row_maxes, handoff.row_maxes);
    }
  };

  // Turns a tile's scores into weights, and writes them and the row maxima to the handoff. `previous` is ignored for
  // the first tile of a work item. One quad of the warpgroup `stores_row_maxes`. may_be_mostly_zeros() tells whether
  // the operands of one of the thread's tokens may be far smaller than its magnitude suggests.
  template <class MayBeMostlyZeros>
  __device__ void write_weights(Scores<T>& scores, const Previous& previous, bool is_first, bool stores_row_maxes,
                                MayBeMostlyZeros may_be_mostly_zeros, Handoff& handoff) {
    Weights weights;
    bool fits = false;
    bool overflowed = false;
    bool checks_underflow = previous.checks_underflow;
    if (!is_first) {
      rescale_to(previous.row_maxes);
      if constexpr (kLazyRescale) {
        find_weights(scores, weights);
        fits = !ptx::barrier_any(kGroupBarrier + group_, kGroupThreads, overflows(weights));
      }
    }
    if (!fits) {
      const bool needs_checks = update_row_max(scores, T::kChecksOnDemand && may_be_mostly_zeros());
      if (T::kChecksOnDemand) checks_underflow = needs_checks || (checks_underflow && !is_first);
      find_weights(scores, weights);
      overflowed = T::kBlockScales && checks_underflow && clear_overflows(weights);
    }
    if constexpr (T::kResiduals) {
      const Loss loss = checks_underflow ? write_residuals(weights, overflowed, handoff) : kUnchecked;
      if (lane_index() == 0) ptx::store_shared(ptx::shared_address(&handoff.losses[warp_]), loss);
    }
#pragma unroll
    for (int i = 0; i < T::kRows / 16; ++i) {
      ptx::stmatrix_transposed(ptx::shared_address(&handoff.weights[warp_][i][lane_index()]), weights.pairs[i]);
    }
    if (stores_row_maxes) store_rows(handoff.row_maxes, row_maxes_);
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) totals_[r] += weights.totals[r];
  }

  __device__ void write_totals(Handoff& handoff) const {
    Rows totals;
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) totals[r] = sum_over_lanes(totals_[r], 4, 32);
    if (quad_index() != 0) return;
#pragma unroll
    for (int r = 0; r < T::kScoreRows; ++r) handoff.totals[place_of_score_row(r, quad_lane())][warp_] = totals[r];
  }

 private:
  static constexpr Element kOperand = T::Latent::kOperand;
  // With fp16 weights, the row maxima are updated lazily: the largest weight starts at 2^10, and they stay as they are
  // until a weight would overflow. bf16 has range to spare but few bits, so there they are updated for every tile,
  // which makes the largest weight exactly 1.
  static constexpr bool kLazyRescale = kOperand == Element::kF16;
  static constexpr float kLogMaxWeight = kLazyRescale ? 10 : 0;  // in powers of two

  // From this size on, float32 has too few bits to add the log of a token's magnitude to a score.
  static constexpr float kHugeScore = 0x1p22F;

  struct Weights {
    uint32_t pairs[T::kRows / 16][4];
    float2 unrounded[T::kRows / 16][4];
    Rows totals;
  };

  __device__ void rescale_to(const Rows& row_maxes) {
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

  // Weights are not negative, so they compare as integers. Adding 1 to the exponent carries into the sign bit only for
  // infinity and NaN.
  __device__ static bool overflows(const Weights& weights) {
    uint32_t heaviest = 0;
#pragma unroll
    for (const auto& pairs : weights.pairs) {
      heaviest = __vimax3_u16x2(__vimax3_u16x2(pairs[0], pairs[1], pairs[2]), pairs[3], heaviest);
    }
    return ((heaviest + 0x04000400U) & 0x80008000U) != 0;
  }

  // Whether any weight of the whole warp is subnormal or zero.
  __device__ static bool underflows(const Weights& weights) {
    uint32_t lightest = weights.pairs[0][0];
#pragma unroll
    for (const auto& pairs : weights.pairs) {
      lightest = __vimin3_u16x2(__vimin3_u16x2(pairs[0], pairs[1], pairs[2]), pairs[3], lightest);
    }
    return __any_sync(kAllLanes, has_underflow(lightest));
  }

  // Only a huge score's weight can overflow after `update_row_max`. It is set to 0, so its residual takes all of it.
  // Returns whether the warp had such a weight.
  __device__ static bool clear_overflows(Weights& weights) {
    if (!__any_sync(kAllLanes, overflows(weights))) return false;
    bool overflowed = false;
#pragma unroll
    for (int i = 0; i < T::kSums / 2; ++i) {
      const float2 pair = weights.unrounded[i / 4][i % 4];
      if (fmaxf(pair.x, pair.y) > Fp16Codes::kLargest) weights.pairs[i / 4][i % 4] = 0, overflowed = true;
    }
    return __any_sync(kAllLanes, overflowed);
  }

  __device__ Loss write_residuals(const Weights& weights, bool overflowed, Handoff& handoff) const {
    Loss loss = underflows(weights) ? kUnderflow : kNoLoss;
    if (overflowed) loss = kOverflow;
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

  // log2(2^score * magnitude), rounded up.
  __device__ static float log_scaled_weight(float score, float magnitude) {
    return T::kBlockScales && fabsf(score) < kHugeScore ? __fadd_ru(score, ptx::lg2(magnitude)) : score;
  }

  // Raises the row maxima to cover the tile's largest weights times magnitudes. With kChecksOnDemand, returns whether
  // any thread of the warpgroup passed `needs_checks`, or met a huge score.
  __device__ bool update_row_max(Scores<T>& scores, bool needs_checks) {
    scores.apply_factors();
    Rows peaks;
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      const int token = token_of_sum(i);
      const float peak = log_scaled_weight(scores.sums[i], scores.magnitudes[token]);
      peaks[row_of_sum(i)] = token == 0 ? peak : fmaxf(peaks[row_of_sum(i)], peak);
    }
#pragma unroll
    for (float& peak : peaks) peak = max_over_lanes(peak, 4, 32);
    if (quad_index() == 0) store_rows(shared_.peaks[warp_], peaks);
    if constexpr (T::kChecksOnDemand) {
#pragma unroll
      for (const float peak : peaks) needs_checks |= fabsf(peak) >= kHugeScore / 2 && peak != -INFINITY;
      needs_checks = ptx::barrier_any(kGroupBarrier + group_, kGroupThreads, needs_checks);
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
    for (int r = 0; r < T::kScoreRows; ++r) peaks[r] = fmaxf(row_maxes_[r], __fadd_ru(peaks[r], -kLogMaxWeight));
    rescale_to(peaks);
    return needs_checks;
  }

  typename T::Shared& shared_;
  int group_;
  int warp_;  // within the group
  Rows row_maxes_;
  Rows totals_ = {};  // of this thread's tokens
};

}  // namespace lkv::cuda::narrow
