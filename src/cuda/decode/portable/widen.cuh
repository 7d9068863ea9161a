// Quantized codes as bf16 operands, by moving their fields into a bf16's. That is exact, it needs no instruction that
// Ampere lacks, and bf16 has the range for any cache. A code's exponent keeps its own small bias, so an operand is only
// kUnit times its value; queries and weights are lifted by kLift, which keeps their products within fp32.
#pragma once

#include "cuda/dequant/formats.cuh"

namespace lkv::cuda::portable {

constexpr int kLiftExponent = 64;

using Pairs = uint32_t[4];

// `along_row` turns an octet into four pairs, and value_in says which of its values is half `side` of pair `pair`.
// `across_tokens` pairs values 4 `half` to 4 `half` + 3 of two tokens' octets. Only e2m1 takes a multiplier, and
// it needs no `across_tokens`, since ldmatrix leaves its codes in that order.
template <class Codes>
struct Widen;

template <Element Type>
struct Widen<HalfCodes<Type>> : HalfCodes<Type> {
  static constexpr float kLift = 1;
  static constexpr float kUnit = 1;

  __device__ static void along_row(const uint32_t* octet, uint32_t /*multiplier*/, Pairs& pairs) {
    HalfCodes<Type>::pairs_along_row(octet, pairs);
  }

  __device__ static void across_tokens(const uint32_t* first, const uint32_t* second, int half, Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = ptx::prmt(first[2 * half + i / 2], second[2 * half + i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
};

template <>
struct Widen<E4m3Codes> {
  static constexpr int kBits = 8;
  static constexpr Element kOperand = Element::kBf16;
  static constexpr float kLift = 0x1p64F;
  static constexpr float kUnit = 0x1p-120F;

  __device__ static constexpr int value_in(int pair, int side) { return 2 * pair + side; }

  __device__ static void along_row(const uint32_t* octet, uint32_t /*multiplier*/, Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = place(ptx::prmt(octet[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xb3a2));
  }

  __device__ static void across_tokens(const uint32_t* first, const uint32_t* second, int half, Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = place(ptx::prmt(first[half], second[half], 0xc480 + 0x1111 * i));
  }

  // NaN widens to a number, so it is looked for apart: it is the one code whose successor has another sign.
  __device__ static uint32_t nan_marks(uint32_t codes) { return (codes + 0x01010101U) ^ codes; }
  static constexpr uint32_t kNanMarks = 0x80808080U;

 private:
  // Extending a code's sign through 16 bits has carried it to a bf16's.
  __device__ static uint32_t place(uint32_t extended) { return extended * 16 & 0x87f087f0U; }
};

// For scores, where the query fits fp16. From sm_89 this takes a quarter of the instructions, and NaN stays NaN.
struct E4m3AsF16 : E4m3Codes {
  static constexpr float kUnit = 1;

  __device__ static void along_row(const uint32_t* octet, uint32_t /*multiplier*/, Pairs& pairs) {
    pairs_along_row(octet, pairs);
  }
};

template <>
struct Widen<E2m1Codes> {
  static constexpr int kBits = 4;
  static constexpr Element kOperand = Element::kBf16;
  static constexpr float kLift = 0x1p64F;
  static constexpr float kUnit = 0x1p-64F;

  __device__ static constexpr int value_in(int pair, int side) { return pair + 4 * side; }

  // From two scales, in the halves of a word.
  __device__ static uint32_t multipliers(uint32_t scales) {
    constexpr uint32_t kOffset = 126 - kLiftExponent;
    constexpr uint32_t kInfinite = 255 - kOffset;  // it makes NaN, as e8m0's own NaN should
    return (__vminu2(scales, kInfinite * 0x10001) + kOffset * 0x10001) << 7;
  }

  // A sign lies six bits further from its magnitude in a bf16 than in a code.
  __device__ static void along_row(const uint32_t* octet, uint32_t multiplier, Pairs& pairs) {
    const uint32_t low = ptx::select_bits(0x00770077U, *octet, *octet * 64);
    const uint32_t high = ptx::select_bits(0x88008800U, *octet, *octet >> 6);
    const uint32_t placed[4] = {low * 64, low * 4, high * 16, high};
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = ptx::mul_bf16x2(placed[i] & 0x81c081c0U, multiplier);
  }
};

// What rounding two floats to `rounded` left out, as a second term.
__device__ __forceinline__ uint32_t bf16_remainders(float low, float high, uint32_t rounded) {
  const float2 first = ptx::floats_from_bf16x2(rounded);
  return ptx::bf16x2_from_floats(low - first.x, high - first.y);
}

}  // namespace lkv::cuda::portable
