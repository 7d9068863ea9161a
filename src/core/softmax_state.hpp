// A softmax over some of a row's tokens, and how two of them become one.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace lkv {

// What the two sides' unnormalized outputs are multiplied by when they merge.
struct MergeWeights {
  float mine;
  float theirs;
};

// `sum` adds exp(score - reference) over the tokens so far, and the output that goes with it adds their values under
// the same weights. The reference need only be near the largest score. The default is empty. NaN in either field
// spreads.
struct SoftmaxState {
  float reference = -INFINITY;
  float sum = 0;

  // The state of a normalized output, or of a sink.
  LKV_SHARED static SoftmaxState from_lse(float lse) { return {lse, lse == -INFINITY ? 0.0F : 1.0F}; }

  // Of a part that a caller gives to merge. FlashMLA and aiter mark an empty one with +inf.
  LKV_SHARED static SoftmaxState of_part(float lse) { return from_lse(lse == INFINITY ? -INFINITY : lse); }

  // An empty side's output may hold anything: skip it, since 0 * NaN is NaN.
  [[nodiscard]] LKV_SHARED bool empty() const { return sum == 0; }

  // exp(reference - target), but 1 where both are the same infinity.
  [[nodiscard]] LKV_SHARED float weight_at(float target) const {
    return reference == target ? 1.0F : expf(reference - target);
  }

  LKV_SHARED MergeWeights merge(SoftmaxState other) {
    const float target = larger(reference, other.reference);
    const MergeWeights weights{weight_at(target), other.weight_at(target)};
    reference = target;
    sum = fmaf(sum, weights.mine, other.sum * weights.theirs);
    return weights;
  }

  // What the output is multiplied by at the end.
  [[nodiscard]] LKV_SHARED float normalizer() const { return empty() ? 0.0F : 1.0F / sum; }

  // The share of this part's unnormalized output in the normalized output of `whole`, which it was merged into.
  [[nodiscard]] LKV_SHARED float share_of(SoftmaxState whole) const {
    return weight_at(whole.reference) * whole.normalizer();
  }

  [[nodiscard]] LKV_SHARED float lse() const { return empty() ? -INFINITY : reference + logf(sum); }
};

}  // namespace lkv
