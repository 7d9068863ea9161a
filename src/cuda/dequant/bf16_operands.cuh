// Any format's values as bf16 operands, which have the range for every block scale.
//
// A code becomes an operand by moving its sign, exponent and mantissa bits into a bf16's fields, and one multiplication
// applies its scale. That is exact, and needs no instruction that Ampere lacks. The multiplier would overflow if it
// also had to undo all of the difference between the exponents' biases, so an operand is its value over kLift. The
// other side of a product, a query or a weight, is multiplied by kLift ("lifted").
#pragma once

#include "core/format/table.hpp"
#include "cuda/dequant/half.cuh"
#include "cuda/dequant/query.cuh"

namespace lkv::cuda {

constexpr int kLiftExponent = 64;
constexpr float kLift = 0x1p64F;

// An octet is eight neighbouring values of a row. Its operands are four pairs, of values p and p + 4, since that is the
// order in which e2m1 codes come apart in the fewest instructions.
using Pairs = uint32_t[4];

// For an octet of 16-bit values.
__device__ __forceinline__ uint32_t pair_of_halves(const uint32_t* octet, int p) {
  return ptx::prmt(octet[p / 2], octet[p / 2 + 2], p % 2 == 0 ? 0x5410 : 0x7632);
}

// pairs() gives operands that are 2^-kRebias times the codes' values.
template <Codec>
struct Bf16Operands;

template <>
struct Bf16Operands<Codec::kBf16> {
  static constexpr int kRebias = 0;

  __device__ static void pairs(const uint32_t* octet, Pairs& pairs) {
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs[p] = pair_of_halves(octet, p);
  }
};

// These stay fp16, since a bf16 can't hold them.
template <>
struct Bf16Operands<Codec::kFp16> : Bf16Operands<Codec::kBf16> {};

template <>
struct Bf16Operands<Codec::kE4m3> {
  static constexpr int kRebias = 120;

  // Takes two codes that are sign-extended to 16 bits each. The shift puts their exponents and mantissas in place, and
  // the mask clears all copies of a sign but the top one.
  __device__ static uint32_t place(uint32_t extended) { return extended * 16 & 0x87f087f0U; }

  __device__ static void pairs(const uint32_t* octet, Pairs& pairs) {
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs[p] = place(ptx::prmt(octet[0], octet[1], 0xc480 + 0x1111 * p));
  }

  // That turns a NaN code into a number, so NaN needs a test of its own. Its magnitude is all ones, so it is the only
  // code whose sign bit flips when 1 is added. kNanMarks selects those bits of the result.
  __device__ static uint32_t nan_marks(uint32_t codes) { return (codes + 0x01010101U) ^ codes; }
  static constexpr uint32_t kNanMarks = 0x80808080U;
};

template <>
struct Bf16Operands<Codec::kE2m1> {
  static constexpr int kRebias = 126;

  // In a bf16, the sign is six bits further from the magnitude than in a code. So `low` and `high` first spread the two
  // apart, for two codes of each half word, and a shift and a mask then finish each pair.
  __device__ static void pairs(const uint32_t* octet, Pairs& pairs) {
    const uint32_t low = ptx::select_bits(0x00770077U, *octet, *octet * 64);
    const uint32_t high = ptx::select_bits(0x88008800U, *octet, *octet >> 6);
    const uint32_t placed[4] = {low * 64, low * 4, high * 16, high};
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs[p] = placed[p] & 0x81c081c0U;
  }
};

// A bf16 pair that takes such operands to their values over kLift. `stored` is a block scale of 8 bits. A scale from
// 2^66 on gives infinity or NaN.
template <Codec Codes, ScaleKind Kind>
__device__ __forceinline__ uint32_t multiplier_of(uint32_t stored) {
  constexpr int kExponent = Bf16Operands<Codes>::kRebias - kLiftExponent;
  constexpr uint32_t kExponentUnits = 0x00800080U;
  if constexpr (Kind == ScaleKind::kE8m0Blocks) {
    return __vminu2((stored + kExponent) * kExponentUnits, kNan16 * 0x10001U);
  } else if constexpr (Kind == ScaleKind::kE4m3Blocks) {
    const float scale = ptx::floats_from_f16x2(ptx::f16x2_from_e4m3x2(stored)).x * power_of_two(kExponent);
    return ptx::bf16x2_from_floats(scale, scale);
  } else {
    return (127 + kExponent) * kExponentUnits;
  }
}

// The same for one of a word's four e4m3 scales. Two neighbours share all of the work.
template <Codec Codes>
__device__ __forceinline__ uint32_t multiplier_of_one(uint32_t scales, int which) {
  const uint2 halves = ptx::f16x4_from_e4m3x4(scales);
  const float2 two = ptx::floats_from_f16x2(which < 2 ? halves.x : halves.y);
  const uint32_t both =
      ptx::mul_bf16x2(ptx::bf16x2_from_floats(two.x, two.y), multiplier_of<Codes, ScaleKind::kNone>(0));
  return ptx::prmt(both, 0, which % 2 == 0 ? 0x1010 : 0x3232);
}

// The error of rounding two floats to the bf16 pair `rounded`, as a second bf16 pair.
__device__ __forceinline__ uint32_t bf16_remainders(float2 exact, uint32_t rounded) {
  const float2 first = ptx::floats_from_bf16x2(rounded);
  return ptx::bf16x2_from_floats(exact.x - first.x, exact.y - first.y);
}

// An octet of a query, lifted. The second term of an fp16 query is what rounding the first to bf16 lost.
__device__ __forceinline__ void lifted_query_pairs(uint4 stored, Scalar type, bool second_term, Pairs& pairs) {
  if (type == Scalar::kBf16) {
    const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
    for (int p = 0; p < 4; ++p)
      pairs[p] = ptx::mul_bf16x2(pair_of_halves(words, p), ptx::bf16x2_from_floats(kLift, kLift));
    return;
  }
  float values[8];
  decode_query_octet(stored, type, values);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const float2 lifted = {values[p] * kLift, values[p + 4] * kLift};
    const uint32_t rounded = ptx::bf16x2_from_floats(lifted.x, lifted.y);
    pairs[p] = second_term ? bf16_remainders(lifted, rounded) : rounded;
  }
}

}  // namespace lkv::cuda
