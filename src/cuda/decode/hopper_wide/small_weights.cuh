// With fp16 operands the weights are fp16 too, so small ones would underflow, and shared memory has no room for a
// second set. But weights have no use for their sign. So a small weight is stored times -2^29, in its own place, and a
// tile takes an output product for each kind of weight that it has.
//
// A tensor scale takes values far past fp16's range, so that weights matter which are smaller yet. Those tiny ones are
// stored times -2^58, and the last bit tells them from the small ones.
#pragma once

#include "cuda/dequant/half.cuh"

namespace lkv::cuda::wide {

// A kind's number counts the ranges that it lies below the normal weights.
enum WeightKind : uint8_t { kNormalWeight, kSmallWeight, kTinyWeight };

// A kernel that checks its range lets weights underflow, and finds out afterwards whether that mattered.
template <class T>
constexpr WeightKind kLeastKind = T::kOperand != Element::kF16 || T::kChecksRange ? kNormalWeight
                                  : T::kQuantized                                 ? kTinyWeight
                                                                                  : kSmallWeight;

constexpr float kLeastNormalLog = -14;  // of fp16
constexpr float kRangeLog = 29;
constexpr float kLeastSmallLog = kLeastNormalLog - kRangeLog;
constexpr float kRange = 0x1p29F;

// A mask of those of a pair of stored weights that are of this kind. Least is the last kind that the kernel has.
template <WeightKind Least>
__device__ __forceinline__ uint32_t mask_of_kind(uint32_t pair, int kind) {
  const uint32_t signs = ptx::prmt(pair, 0, 0xbb99);
  if (Least == kSmallWeight) return kind == kNormalWeight ? ~signs : signs;
  const uint32_t last_bits = ptx::prmt(pair << 7, 0, 0xaa88);
  return kind == kNormalWeight ? ~signs : signs & (kind == kSmallWeight ? last_bits : ~last_bits);
}

// Stores the weights 2^log, and adds them to `sum`, in which tiny ones would not show.
template <Element Operand, WeightKind Least>
__device__ __forceinline__ uint32_t stored_weights(const float (&logs)[2], float& sum) {
  float values[2];
  float stored[2];
  uint32_t tags = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool is_below_normal = Least >= kSmallWeight && logs[i] < kLeastNormalLog;
    const bool is_tiny = Least == kTinyWeight && logs[i] < kLeastSmallLog;
    const float power = ptx::ex2(is_below_normal ? logs[i] + (is_tiny ? 2 : 1) * kRangeLog : logs[i]);
    values[i] = is_below_normal ? power * (is_tiny ? 0 : 1 / kRange) : power;
    stored[i] = is_below_normal ? -power : power;
    if (is_below_normal && !is_tiny) tags |= 1U << 16 * i;
  }
  sum += values[0] + values[1];
  const uint32_t pair = pair_from_floats<Operand>(stored[0], stored[1]);
  return Least == kTinyWeight ? (pair & ~(pair >> 15 & 0x10001U)) | tags : pair;
}

}  // namespace lkv::cuda::wide
