// Reading a token's block scales, and fitting them to fp16 operands.
//
// fp16 cannot hold values from 2^-40 to 2^40. So a token's blocks are taken relative to its largest scale, and that one
// becomes a float factor of the token, applied to its scores and folded into its softmax weight.
#pragma once

#include <cstdint>

#include "core/codec.hpp"
#include "core/views.hpp"
#include "cuda/formats/codes.cuh"

namespace lkv::cuda {

// A factor's exponent never falls below this, so that the softmax's sum, which is divided by it, stays finite.
constexpr int kLeastScaleExponent = -64;

struct NoScales {
  static constexpr int kBlock = 0;
  static constexpr int kRowBytes = 0;

  __device__ void fetch(const CacheView& /*cache*/, const uint8_t* /*row*/, const uint8_t* /*end*/) {}
};

// MXFP4's. They lie at any alignment, so they come by ordinary loads rather than with the rows.
template <bool ScalesRope>
class E8m0Scales {
 public:
  static constexpr int kBlock = kMxBlock;
  static constexpr int kRowBytes = 0;

  struct Fitted {
    uint32_t exponents[4];  // a byte for each latent block: the argument of its E2m1Codes
    float factor;           // times the operands gives the latent values
    float rope_factors[2];
    bool lossy;  // a block is too far below the largest for fp16
  };

  // Only starts the loads. `end` is just past the tensor's last scale.
  __device__ void fetch(const CacheView& cache, const uint8_t* row, const uint8_t* end) {
    const int count = (cache.latent_dim + (ScalesRope ? cache.rope_dim : 0)) / kBlock;
    const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(row) % 4);
    const uint8_t* first = row - lead;
    if (first >= cache.scales.base && first + sizeof(words_) <= end) {
      shift_ = 8 * lead;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (4 * i < lead + count) words_[i] = reinterpret_cast<const uint32_t*>(first)[i];
      }
      return;
    }
    // Whole words would reach outside the tensor.
    LKV_KEEP_ROLLED
    for (int i = count - 1; i >= 0; --i) {
      const uint32_t byte = row[i];
#pragma unroll
      for (int w = kWords - 1; w > 0; --w) words_[w] = __funnelshift_l(words_[w - 1], words_[w], 8);
      words_[0] = words_[0] << 8 | byte;
    }
  }

  // Scales 4 i to 4 i + 3, as stored. Those past the row's last may hold anything.
  [[nodiscard]] __device__ uint32_t word(int i) const { return __funnelshift_r(words_[i], words_[i + 1], shift_); }

  template <int Latent>
  [[nodiscard]] __device__ Fitted fit(int rope_dim) const {
    constexpr int kLatentWords = Latent / kBlock / 4;
    uint32_t halves[2 * kLatentWords];  // the scales, two to a word
    uint32_t tops = 0;
    uint32_t bottoms = ~0U;
#pragma unroll
    for (int i = 0; i < kLatentWords; ++i) {
      halves[2 * i] = word(i) & 0x00ff00ffU;
      halves[2 * i + 1] = ptx::prmt(word(i), 0, 0x4341);
      tops = __vimax3_u16x2(tops, halves[2 * i], halves[2 * i + 1]);
      bottoms = __vimin3_u16x2(bottoms, halves[2 * i], halves[2 * i + 1]);
    }
    const int top = larger<int>(larger(tops & 0xffff, tops >> 16), 127 + kLeastScaleExponent);
    const int bottom = static_cast<int>(smaller(bottoms & 0xffff, bottoms >> 16));

    Fitted fitted{};
    const uint32_t offsets = ptx::prmt(E2m1Codes::kTopExponent - top, 0, 0x1010);
#pragma unroll
    for (int i = 0; i < kLatentWords; ++i) {
      fitted.exponents[i] =
          __viaddmax_s16x2(halves[2 * i], offsets, 0) + 256 * __viaddmax_s16x2(halves[2 * i + 1], offsets, 0);
    }
    fitted.factor = factor_of(top) * power_of_two(E2m1Codes::kUnitExponent - E2m1Codes::kTopExponent);
    fitted.lossy = top - bottom >= E2m1Codes::kTopExponent;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool scaled = ScalesRope && i * kBlock < rope_dim;
      fitted.rope_factors[i] = scaled ? factor_of(word(kLatentWords) >> 8 * i & 0xff) : 1;
    }
    return fitted;
  }

 private:
  static constexpr int kWords = 6;

  __device__ static float factor_of(uint32_t scale) { return scale == kE8m0Nan ? NAN : __uint_as_float(scale << 23); }

  uint32_t words_[kWords] = {};
  uint32_t shift_ = 0;
};

// fp8_ds_mla's. They need not be powers of two, so folding them into an operand rounds: harmless in the output, but not
// in a large score, where they are applied after the product.
class FloatScales {
 public:
  static constexpr int kBlock = kDsBlock;
  static constexpr int kRowBytes = 16;  // between a row's latent and rope parts

  struct Fitted {
    float scales[4];
    float ratios[4];  // times a code stays within fp16
    float factor;     // times a ratio gives the scale
  };

  __device__ void fetch(const CacheView& /*cache*/, const uint8_t* row, const uint8_t* /*end*/) {
    stored_ = *reinterpret_cast<const float4*>(row);
  }

  [[nodiscard]] __device__ uint32_t word(int i) const {
    const float scales[4] = {stored_.x, stored_.y, stored_.z, stored_.w};
    return __float_as_uint(scales[i]);
  }

  template <int Latent>
  [[nodiscard]] __device__ Fitted fit(int /*rope_dim*/) const {
    static_assert(Latent == 4 * kBlock);
    Fitted fitted{{stored_.x, stored_.y, stored_.z, stored_.w}, {}, 0};
    uint32_t top = magnitude_bits(power_of_two(kLeastScaleExponent));
#pragma unroll
    for (const float scale : fitted.scales) top = larger(top, magnitude_bits(scale));
    fitted.factor = __uint_as_float(top & kInfinityBits) / 64;
#pragma unroll
    for (int i = 0; i < 4; ++i) fitted.ratios[i] = fitted.scales[i] * ptx::rcp(fitted.factor);
    return fitted;
  }

 private:
  float4 stored_ = {};
};

}  // namespace lkv::cuda
