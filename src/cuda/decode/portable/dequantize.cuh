// The portable kernel's operands, which cuda/dequant/bf16_operands.cuh explains. An operand is kUnit times the true
// value, and the other side of its product is multiplied by kLift.
#pragma once

#include "cuda/dequant/bf16_operands.cuh"
#include "cuda/dequant/formats.cuh"

namespace lkv::cuda::portable {

// Turns the codes of one codec into pairs of 16-bit operands.
// - `along_row` is for the score product. It turns an octet into four pairs, and `value_in` says which of the octet's
//   values is in half `side` of pair `pair`. Only e2m1 uses the multiplier, which carries its block's scale.
// - `across_tokens` is for the output product. It pairs up two tokens' octets, from value 4 * `half` to 4 * `half` + 3.
//   e2m1 needs none, since a transposing ldmatrix already leaves its codes in that order.
template <class Codes>
struct Dequantizer;

template <Element Type>
struct Dequantizer<HalfCodes<Type>> : HalfCodes<Type> {
  static constexpr Codec kCodec = Type == Element::kF16 ? Codec::kFp16 : Codec::kBf16;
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
struct Dequantizer<E4m3Codes> {
  static constexpr Codec kCodec = Codec::kE4m3;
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

  __device__ static uint32_t nan_marks(uint32_t codes) { return Bf16Operands<kCodec>::nan_marks(codes); }
  static constexpr uint32_t kNanMarks = Bf16Operands<kCodec>::kNanMarks;

 private:
  __device__ static uint32_t place(uint32_t extended) { return Bf16Operands<kCodec>::place(extended); }
};

// e4m3 converted to fp16, for the scores of a query that fits fp16. From sm_89 the hardware converts, which takes a
// quarter of the instructions. NaN stays NaN.
struct E4m3AsF16 : E4m3Codes {
  static constexpr Codec kCodec = Codec::kE4m3;
  static constexpr float kUnit = 1;

  __device__ static void along_row(const uint32_t* octet, uint32_t /*multiplier*/, Pairs& pairs) {
    pairs_along_row(octet, pairs);
  }
};

template <>
struct Dequantizer<E2m1Codes> {
  static constexpr Codec kCodec = Codec::kE2m1;
  static constexpr int kBits = 4;
  static constexpr Element kOperand = Element::kBf16;
  static constexpr float kLift = 0x1p64F;
  static constexpr float kUnit = 0x1p-64F;

  __device__ static constexpr int value_in(int pair, int side) { return pair + 4 * side; }

  // Turns two e8m0 scales, one in each half of a word, into the bf16 multipliers that along_row takes.
  __device__ static uint32_t multipliers(uint32_t scales) {
    constexpr uint32_t kOffset = 126 - kLiftExponent;
    // Scales from here on become infinity. That makes the results NaN, as e8m0's own NaN must.
    constexpr uint32_t kInfinite = 255 - kOffset;
    return (__vminu2(scales, kInfinite * 0x10001) + kOffset * 0x10001) << 7;
  }

  __device__ static void along_row(const uint32_t* octet, uint32_t multiplier, Pairs& pairs) {
    Bf16Operands<kCodec>::pairs(octet, pairs);
#pragma unroll
    for (uint32_t& pair : pairs) pair = ptx::mul_bf16x2(pair, multiplier);
  }
};

}  // namespace lkv::cuda::portable
