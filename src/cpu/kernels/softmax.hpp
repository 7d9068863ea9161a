// The running softmax of one group of query rows. Rows lie along the lanes, so nothing is reduced across a vector.
#pragma once

#include <cfloat>

#include "cpu/kernels/vectors.hpp"

namespace lkv::cpu {

// A tile's scores are [token][kGroup] floats, and their weights take their place.
enum class ScoreKind : uint8_t {
  kPlain,
  kBf16Weights,  // weights are rounded to bf16 for the second product
  kTwoPart,      // a second array holds what rounding each score to float32 left over
};

template <class Isa, ScoreKind Kind>
struct GroupSoftmax {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  // A reference stays put until a score passes it by this much, so outputs are seldom rescaled.
  static constexpr float kSlack = 3;

  float row_max[kGroup];
  float sum[kGroup];
  float rounded_sum[kGroup];     // of the weights as the second product sees them
  float rescale[kGroup];         // what the last tile asks the outputs so far to be multiplied by
  int32_t seen[kGroup];          // a row sees the tokens before this one
  int32_t window_start[kGroup];  // and none before this one

  LKV_SHARED void reset() {
    for (int row = 0; row < kGroup; ++row) {
      row_max[row] = -FLT_MAX;  // finite, so that a masked score less this is not NaN
      sum[row] = rounded_sum[row] = 0;
      seen[row] = INT32_MAX;
      window_start[row] = 0;
    }
  }

  // Turns the scores of tokens [first, first + count) into weights.
  LKV_SHARED void weigh(float* scores, const float* leftovers, int32_t first, int count, int rows, float scale) {
    for (int lane = 0; lane < rows; lane += kLanes<Isa>) {
      const Floats top = scale_and_mask(scores + lane, count, scale, load<Ints>(window_start + lane) - first,
                                        load<Ints>(seen + lane) - first);
      const auto before = load<Floats>(row_max + lane);
      const Floats after = top > before + kSlack ? top : before;
      const Floats factor = exponential<Isa>(before - after);
      Floats added{};
      Floats rounded_added{};
      for (int token = 0; token < count; ++token) {
        const int index = token * kGroup + lane;
        Floats excess = load<Floats>(scores + index) - after;
        if constexpr (Kind == ScoreKind::kTwoPart) excess += load<Floats>(leftovers + index);
        Floats weight = exponential<Isa>(excess);
        added += weight;
        if constexpr (kRounds) {
          weight = Isa::round_to_bf16(weight);
          rounded_added += weight;
        }
        store(scores + index, weight);
      }
      store(row_max + lane, after);
      store(rescale + lane, factor);
      store(sum + lane, Isa::multiply_add(load<Floats>(sum + lane), factor, added));
      if (kRounds)
        store(rounded_sum + lane, Isa::multiply_add(load<Floats>(rounded_sum + lane), factor, rounded_added));
    }
  }

  // An output divided by the sum of its rounded weights loses most of their error, while `lse` wants the true sum. This
  // factor lets the true sum serve both.
  [[nodiscard]] LKV_SHARED float output_factor(int row) const {
    return kRounds && sum[row] != 0 ? sum[row] / rounded_sum[row] : 1;
  }

 private:
  static constexpr bool kRounds = Kind == ScoreKind::kBf16Weights;

  // Returns each row's largest score. NaN is passed over here, and spreads through its weight.
  LKV_SHARED static Floats scale_and_mask(float* scores, int count, float scale, Ints begin, Ints end) {
    const auto hidden = splat<Floats>(-INFINITY);
    Floats top = hidden;
    for (int token = 0; token < count; ++token) {
      const Floats seen = end > token ? load<Floats>(scores + token * kGroup) * scale : hidden;
      const Floats score = begin > token ? hidden : seen;
      store(scores + token * kGroup, score);
      top = score > top ? score : top;
    }
    return top;
  }
};

}  // namespace lkv::cpu
