// A softmax over some of a row's tokens, and how two of them become one. Split-KV and `merge` both use this, on every
// back end.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace lkv {

// The host's logarithms. Those of a GPU are in gpu/partial.cuh.
struct NaturalLog {
  static constexpr float kNoScore = -INFINITY;

  // exp(from - to), but 1 where both are the same infinity.
  LKV_SHARED static float ratio(float from, float to) { return from == to ? 1.0F : expf(from - to); }
  LKV_SHARED static float log(float value) { return logf(value); }
  LKV_SHARED static float reciprocal(float value) { return 1.0F / value; }
};

// What the two sides' unnormalized outputs are multiplied by when they merge.
struct MergeWeights {
  float mine;
  float theirs;
};

// `sum` adds exp(score - row max) over the tokens so far, and the output that goes with it adds their values under
// the same weights. `row_max` need only be near the largest score. The default is empty. NaN in either field spreads.
template <class Log>
struct BasicSoftmaxState {
  float row_max = Log::kNoScore;
  float sum = 0;

  // The state of a normalized output, or of a sink.
  LKV_SHARED static BasicSoftmaxState from_lse(float lse) { return {lse, lse == -INFINITY ? 0.0F : 1.0F}; }

  // An empty side's output may hold anything: skip it, since 0 * NaN is NaN.
  [[nodiscard]] LKV_SHARED bool empty() const { return sum == 0; }

  // Returns what the output so far must be multiplied by.
  LKV_SHARED float raise_to(float target) {
    const float rescale = Log::ratio(row_max, target);
    row_max = target;
    sum *= rescale;
    return rescale;
  }

  // Adds a normalized part whose `lse` is not far above `row_max`, and returns its weight.
  LKV_SHARED float add(float lse) {
    const float weight = Log::ratio(lse, row_max);
    sum += weight;
    return weight;
  }

  // Both of those at once, for a part that is not normalized.
  LKV_SHARED MergeWeights merge(BasicSoftmaxState other) {
    const float target = max(row_max, other.row_max);
    const MergeWeights weights{Log::ratio(row_max, target), other.raise_to(target)};
    row_max = target;
    sum = fmaf(sum, weights.mine, other.sum);
    return weights;
  }

  // What the output is multiplied by at the end.
  [[nodiscard]] LKV_SHARED float normalizer() const { return empty() ? 0.0F : Log::reciprocal(sum); }

  // The share of this part's unnormalized output in the normalized output of `whole`, which it was merged into.
  [[nodiscard]] LKV_SHARED float share_of(BasicSoftmaxState whole) const {
    return Log::ratio(row_max, whole.row_max) * whole.normalizer();
  }

  [[nodiscard]] LKV_SHARED float lse() const { return row_max + Log::log(sum); }
};

using SoftmaxState = BasicSoftmaxState<NaturalLog>;

// Of a part that a caller gives to `merge`. FlashMLA and aiter mark an empty one with +inf.
LKV_SHARED float lse_of_part(float stored) { return stored == INFINITY ? -INFINITY : stored; }

}  // namespace lkv
