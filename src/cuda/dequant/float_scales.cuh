// Block scales that are floats, inside the row.
#pragma once

#include "cuda/dequant/scales.cuh"

namespace lkv::cuda {

// They need not be powers of two, so folding them into an operand rounds: harmless in the output, but not
// in a large score, where they are applied after the product.
class FloatScales {
 public:
  static constexpr int kRowBytes = 16;  // between a row's latent and rope parts

  static constexpr float kLargestRatio = 128;         // times a code stays within fp16
  static constexpr float kLeastExactRatio = 0x1p-5F;  // times the least code is a normal fp16

  FloatScales() = default;
  __device__ explicit FloatScales(float4 stored) : stored_(stored) {}

  __device__ void fetch(const CacheView& /*cache*/, const uint8_t* row, const uint8_t* /*end*/) {
    stored_ = *reinterpret_cast<const float4*>(row);
  }

  [[nodiscard]] __device__ uint32_t word(int i) const {
    const float scales[4] = {stored_.x, stored_.y, stored_.z, stored_.w};
    return __float_as_uint(scales[i]);
  }

  // A power of two. A block's ratio is its scale over this.
  [[nodiscard]] __device__ float factor() const {
    uint32_t top = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) top = max(top, magnitude_bits(__uint_as_float(word(i))));
    return factor_of(top);
  }

  // From the magnitude_bits of the largest scale.
  __device__ static float factor_of(uint32_t top) {
    const uint32_t least = magnitude_bits(power_of_two(kLeastScaleExponent));
    return __uint_as_float(max(top, least) & kInfinityBits) * (2 / kLargestRatio);
  }

 private:
  float4 stored_ = {};
};

}  // namespace lkv::cuda
