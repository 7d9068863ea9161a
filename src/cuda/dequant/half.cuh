// bf16 and fp16 codes as the operands of a matrix instruction. The other codecs in this folder have the same interface,
// and every conversion is exact.
//
// An octet is eight neighbouring values of a row, kBits / 4 words as stored. The score product sums along a row, so it
// takes an octet as four pairs of values.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/operands.cuh"

namespace lkv::cuda {

using ptx::Element;

template <Element Type>
__device__ __forceinline__ uint32_t pair_from_floats(float low, float high) {
  return Type == Element::kF16 ? ptx::f16x2_from_floats(low, high) : ptx::bf16x2_from_floats(low, high);
}

template <Element Type>
__device__ __forceinline__ float2 floats_from_pair(uint32_t pair) {
  return Type == Element::kF16 ? ptx::floats_from_f16x2(pair) : ptx::floats_from_bf16x2(pair);
}

template <Element Type>
struct HalfCodes {
  static constexpr int kBits = 16;
  static constexpr Element kOperand = Type;
  static constexpr float kLargest = Type == Element::kF16 ? 0x1.ffcp15F : 0x1.fep127F;

  // Which of an octet's values is half `side` of pair `pair`.
  __device__ static constexpr int value_in(int pair, int side) { return 2 * pair + side; }

  __device__ static void pairs_along_row(const uint32_t* octet, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = octet[i];
  }
};

using Bf16Codes = HalfCodes<Element::kBf16>;
using Fp16Codes = HalfCodes<Element::kF16>;

}  // namespace lkv::cuda
