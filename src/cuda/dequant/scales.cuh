// Reading a token's block scales, and fitting them to fp16 operands.
//
// fp16 cannot hold values from 2^-40 to 2^40. So a token's blocks are taken relative to its largest scale, and that one
// becomes a float factor of the token, applied to its scores and folded into its softmax weight.
#pragma once

#include <cstdint>

#include "core/views.hpp"

namespace lkv::cuda {

// A factor's exponent never falls below this, so that the softmax's sum, which is divided by it, stays finite.
constexpr int kLeastScaleExponent = -64;

// For a format with no scale, or with one for the whole tensor.
struct NoBlockScales {
  static constexpr int kRowBytes = 0;

  __device__ void fetch(const CacheView& /*cache*/, const uint8_t* /*row*/, const uint8_t* /*end*/) {}
};

}  // namespace lkv::cuda
