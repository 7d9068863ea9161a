// With an fp16 cache the weights are fp16 too, so small ones would underflow, and shared memory has no room for a
// second set. But weights have no use for their sign. So a small weight is stored times -2^29, in its own place, and a
// tile that has any takes two output products: one of the small weights, and one of the others.
#pragma once

#include "cuda/ptx/math.cuh"

namespace lkv::cuda::wide {

constexpr float kLeastNormalLog = -14;  // of fp16
constexpr float kSmallWeightLog = 29;
constexpr float kSmallWeightFactor = -0x1p29F;

struct Weight {
  float value;
  float stored;
};

// The weight 2^log.
template <bool TagsSmall>
__device__ __forceinline__ Weight weight_of(float log) {
  const bool is_small = TagsSmall && log < kLeastNormalLog;
  const float power = ptx::ex2(is_small ? log + kSmallWeightLog : log);
  return is_small ? Weight{power / -kSmallWeightFactor, -power} : Weight{power, power};
}

// Of a pair of stored weights, the small ones or the others, with zeros for the rest.
__device__ __forceinline__ uint32_t weights_of_kind(uint32_t pair, bool small) {
  const uint32_t signs = ptx::prmt(pair, 0, 0xbb99);
  return pair & (small ? signs : ~signs);
}

}  // namespace lkv::cuda::wide
