// Dequantizing a group's codes in place, to 16-bit operands.
#pragma once

#include "cuda/decode/hopper_wide/tiles.cuh"

namespace lkv::cuda::wide {

constexpr uint32_t kBf16Exponents = 0x00800080U;  // the unit of both exponents of a pair

template <Element Operand>
__device__ __forceinline__ uint32_t round_to(float2 x) {
  return pair_from_floats<Operand>(x.x, x.y);
}
__device__ __forceinline__ float2 scaled(uint32_t f16_pair, uint32_t scale) {
  const float2 x = ptx::floats_from_f16x2(f16_pair);
  return {x.x * __uint_as_float(scale), x.y * __uint_as_float(scale)};
}

// pack(two codes, as an fp16 pair) gives their operands.
template <class Pack>
__device__ __forceinline__ uint4 dequantize_e4m3(uint32_t first, uint32_t second, Pack pack) {
  const uint2 low = ptx::f16x4_from_e4m3x4(first);
  const uint2 high = ptx::f16x4_from_e4m3x4(second);
  return {pack(low.x), pack(low.y), pack(high.x), pack(high.y)};
}

// Converting through fp16 and float keeps the NaN code a NaN. Moving the bits into place would need a separate test for
// that code, and then takes no fewer instructions.
__device__ __forceinline__ uint32_t bf16_from_f16(uint32_t pair) {
  return round_to<Element::kBf16>(ptx::floats_from_f16x2(pair));
}

// With its bits moved into an operand's sign, two lowest exponent bits and highest fraction bit, an e2m1 code reads as
// 2^-126 times its value in bf16, and 2^-14 times in fp16. scale(two of those) gives their operands.
template <Element Operand, class Scale>
__device__ __forceinline__ uint4 dequantize_e2m1(uint32_t octet, Scale scale) {
  constexpr uint32_t kShift = Operand == Element::kF16 ? 32 : 4;
  constexpr uint32_t kFields = 0x80008000U | 0x00700070U * kShift;
  const uint32_t even_codes_on_top = octet * 16;
  const auto pair = [&](uint32_t i) {
    return scale(ptx::prmt(even_codes_on_top, octet, 0xc480 + 0x1111 * i) * kShift & kFields);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Up to this E8M0 scale, which is 2, one factor can both undo that bias and apply the scale. Larger scales take two
// multiplications.
constexpr uint32_t kLargestFoldedScale = 128;

template <bool Folded>
__device__ __forceinline__ uint32_t scale_bf16(uint32_t tiny, uint32_t e8m0) {
  if constexpr (Folded) return ptx::mul_bf16x2(tiny, (e8m0 + 126) * kBf16Exponents);
  const uint32_t value = ptx::mul_bf16x2(tiny, (127 + 126) * kBf16Exponents);
  return ptx::mul_bf16x2(value, e8m0 == kE8m0Nan ? 0x7fff7fffU : e8m0 * kBf16Exponents);
}

// A scale below fp16's range gives zeros, and one above it infinity or NaN.
template <bool Folded>
__device__ __forceinline__ uint32_t scale_f16(uint32_t tiny, uint32_t e8m0) {
  constexpr uint32_t kExponents = 0x04000400U;
  const int exponent = static_cast<int>(e8m0) - 127 + 15;
  if constexpr (Folded) return ptx::mul_f16x2(tiny, max(exponent + 14, 0) * kExponents);
  const uint32_t value = ptx::mul_f16x2(tiny, clamp(exponent + 14, 0, 15 + 14) * kExponents);
  return ptx::mul_f16x2(value, clamp(exponent, 15, 31) * kExponents);
}

// Whether every e4m3 code times this float32 scale fits an operand. A code has four significant bits and a bf16 eight,
// so the scale may have four. In fp16, the scale itself must not be rounded, unless all its products round to zero.
template <Element Operand>
__device__ __forceinline__ bool has_exact_products(uint32_t scale) {
  constexpr uint32_t kBitsPastTheFourth = 0x000fffffU;
  const float size = fabsf(__uint_as_float(scale));
  return (scale & kBitsPastTheFourth) == 0 && (Operand == Element::kBf16 || size >= 0x1p-21F || size < 0x1p-34F);
}

// The E8M0 scales of a lane's codes: those of latent blocks quarter(), quarter() + 4 and so on, and that of its half of
// a rope block. A row of scales may have any alignment, so each byte takes a load of its own.
struct MxScales {
  uint32_t latent[4] = {};
  uint32_t rope = 0;

  // Without a rope part, the rope slab holds zeros. Any of the row's scales will do for those, so read a latent one.
  template <bool ScalesRope>
  __device__ void fetch(const uint8_t* row, bool has_rope) {
    __builtin_assume(__isGlobal(row));
    const uint8_t* first = row + quarter();
#pragma unroll
    for (int i = 0; i < 4; ++i) latent[i] = first[4 * i];
    if constexpr (ScalesRope) rope = row[(has_rope ? kLatent / kMxBlock : 0) + quarter() / 2];
  }

  [[nodiscard]] __device__ uint32_t largest() const {
    uint32_t largest = rope;
#pragma unroll
    for (const uint32_t scale : latent) largest = max(largest, scale);
    return largest;
  }
};

// A lane's share of dequantizing its warp's group. `wait` blocks until the codes have landed, and is called as late as
// possible, so that the work on the scales overlaps the copies.
template <Element Operand, class Wait>
class Dequantizer {
 public:
  __device__ Dequantizer(StageTile group, Wait wait) : group_(group), wait_(wait) {}

  // e4m3 codes without block scales, in the latent and the rope part.
  __device__ void e4m3() const {
    bytes<kSlabs, Operand == Element::kF16>(
        [](int /*block*/) { return 0U; },
        [](uint32_t codes, uint32_t /*scale*/) { return Operand == Element::kF16 ? codes : bf16_from_f16(codes); });
  }

  // The next three take e4m3 codes with float32 block scales. Each lane passes its row's scale of block quarter().
  // Tiles without has_exact_products() take both rounded_products() and residuals(), which gives what that rounding
  // loses.
  __device__ void exact_products(uint32_t scale) const {
    if constexpr (Operand == Element::kF16) {
      blocks(ptx::f16x2_from_floats(__uint_as_float(scale), __uint_as_float(scale)),
             [](uint32_t codes, uint32_t twice) { return ptx::mul_f16x2(codes, twice); });
    } else {
      blocks(ptx::prmt(scale, 0, 0x3232),
             [](uint32_t codes, uint32_t twice) { return ptx::mul_bf16x2(bf16_from_f16(codes), twice); });
    }
  }
  __device__ void rounded_products(uint32_t scale) const {
    blocks(scale, [](uint32_t codes, uint32_t factor) { return round_to<Operand>(scaled(codes, factor)); });
  }
  __device__ void residuals(uint32_t scale) const {
    blocks(scale, [](uint32_t codes, uint32_t factor) {
      const float2 exact = scaled(codes, factor);
      const float2 rounded = floats_from_pair<Operand>(round_to<Operand>(exact));
      return round_to<Operand>({exact.x - rounded.x, exact.y - rounded.y});
    });
  }

  // A bf16 rope part as fp16, after the latent part. A value past that range becomes NaN: an infinite key could give a
  // score of -inf, and the token would be dropped unnoticed.
  __device__ void narrow_rope() const {
    const auto narrowed = [](uint32_t pair) {
      const uint32_t rounded = round_to<Element::kF16>(ptx::floats_from_bf16x2(pair));
      return ptx::fma_f16x2(rounded, 0, rounded);
    };
    const StageTile rope = group_.from(Slab{kRopeSlab});
#pragma unroll
    for (int i = 0; i < Sweep::kPerAtom; ++i) {
      const Sweep sweep(i, static_cast<int>(lane()));
      const auto stored = rope.load<uint4>(sweep);
      rope.store(uint4{narrowed(stored.x), narrowed(stored.y), narrowed(stored.z), narrowed(stored.w)}, sweep);
    }
  }

  // e2m1 codes with E8M0 block scales.
  template <bool WithRope>
  __device__ void e2m1(const MxScales& scales) const {
    uint32_t four = 0;  // the latent scales, packed to save three registers
#pragma unroll
    for (int i = 0; i < 4; ++i) four += scales.latent[i] << 8 * i;
    if (__all_sync(kAllLanes, scales.largest() <= kLargestFoldedScale)) {
      nibbles<WithRope, true>(four, scales.rope);
    } else {
      nibbles<WithRope, false>(four, scales.rope);
    }
  }

 private:
  template <int Bits>
  [[nodiscard]] __device__ uint4 load(int step) const {
    return view_as(Landing<Bits>::latent(group_), LandedCodes{}).template load<uint4>(step);
  }

  [[nodiscard]] __device__ uint2 load_rope_nibbles() const {
    return view_as(Landing<4>::rope(group_), LandedRopeNibbles{}).template load<uint2>();
  }

  __device__ void store(int slab, DequantizedOctets mine, int octet, uint4 values) const {
    view_as(group_.from(Slab{slab}), mine).store(values, octet);
  }

  template <class Pack>
  __device__ void blocks(uint32_t scale, Pack pack) const {
    bytes<kRopeSlab, Operand == Element::kF16>(
        [&](int block) { return __shfl_sync(kAllLanes, scale, group_row() + kGroupRows * block); }, pack);
  }

  // A step makes one slab. scale_of(block) gives the scale of kDsBlock values, and pack(two codes, their scale) their
  // operands. The __syncwarp() keeps a lane from overwriting codes that another has yet to load. Loading the next
  // step's codes late saves four registers.
  template <int Slabs, bool LoadsLate, class ScaleOf, class Pack>
  __device__ void bytes(ScaleOf scale_of, Pack pack) const {
    constexpr int kBlockSlabs = kDsBlock / kSlabColumns;
    uint32_t scale = scale_of(0);
    wait_();
    uint4 next = load<8>(0);
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      const uint4 codes = next;
      const auto pack_here = [&pack, scale](uint32_t pair) { return pack(pair, scale); };
      __syncwarp();
      if (slab + 1 < Slabs && !LoadsLate) next = load<8>(slab + 1);
      if (slab + 1 < Slabs && (slab + 1) % kBlockSlabs == 0) scale = scale_of((slab + 1) / kBlockSlabs);
      store(slab, DequantizedOctets::of_one_slab(), 0, dequantize_e4m3(codes.x, codes.y, pack_here));
      if (slab + 1 < Slabs && LoadsLate) next = load<8>(slab + 1);
      store(slab, DequantizedOctets::of_one_slab(), 1, dequantize_e4m3(codes.z, codes.w, pack_here));
    }
  }

  template <bool Folded>
  __device__ static uint4 widen(uint32_t octet, uint32_t e8m0) {
    return dequantize_e2m1<Operand>(octet, [=](uint32_t tiny) {
      return Operand == Element::kF16 ? scale_f16<Folded>(tiny, e8m0) : scale_bf16<Folded>(tiny, e8m0);
    });
  }

  // A step makes two slabs, and takes its scale from the next byte of `scales`.
  template <bool WithRope, bool Folded>
  __device__ void nibbles(uint32_t scales, uint32_t rope_scale) const {
    constexpr int kSteps = kRopeSlab / 2;
    constexpr int kLoadsBefore = Operand == Element::kF16 ? 3 : 1;  // this octet. fp16 has no registers for sooner
    wait_();
    const uint2 rope = WithRope ? load_rope_nibbles() : uint2{};
    uint4 next = load<4>(0);
    if constexpr (WithRope) {
      __syncwarp();
      store(kRopeSlab, DequantizedOctets::of_one_slab(), 0, widen<Folded>(rope.x, rope_scale));
      store(kRopeSlab, DequantizedOctets::of_one_slab(), 1, widen<Folded>(rope.y, rope_scale));
    }
    const auto mine = DequantizedOctets::of_two_slabs();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t octets[4] = {next.x, next.y, next.z, next.w};
      const uint32_t scale = ptx::prmt(scales, 0, 0x4440 + step);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == kLoadsBefore && step + 1 < kSteps) next = load<4>(step + 1);
        store(2 * step, mine, i, widen<Folded>(octets[i], scale));
      }
    }
  }

  StageTile group_;
  Wait wait_;
};

}  // namespace lkv::cuda::wide
