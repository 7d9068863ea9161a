// Widening a group's quantized codes, in place, to bf16, which has the range of every block scale.
#pragma once

#include "cuda/decode/hopper_wide/group.cuh"

namespace lkv::cuda::wide {

__device__ __forceinline__ uint32_t round_to_bf16(float2 x) { return ptx::bf16x2_from_floats(x.x, x.y); }
__device__ __forceinline__ float2 scaled(float2 x, uint32_t scale) {
  return {x.x * __uint_as_float(scale), x.y * __uint_as_float(scale)};
}

// The way through fp16 and float keeps the NaN code a NaN. Moving bits, and looking for that code apart, is no shorter.
template <class Pack>
__device__ __forceinline__ uint4 widen_e4m3(uint32_t first, uint32_t second, Pack pack) {
  const uint2 low = ptx::f16x4_from_e4m3x4(first);
  const uint2 high = ptx::f16x4_from_e4m3x4(second);
  return {pack(ptx::floats_from_f16x2(low.x)), pack(ptx::floats_from_f16x2(low.y)),
          pack(ptx::floats_from_f16x2(high.x)), pack(ptx::floats_from_f16x2(high.y))};
}

// Moved into a bf16's sign, lowest exponent bits and highest fraction bit, a code is 2^-126 times its value. Up to this
// scale, one factor can both undo that and apply the scale.
constexpr uint32_t kLargestFoldedScale = 128;

template <bool Folded>
__device__ __forceinline__ uint4 widen_e2m1(uint32_t octet, uint32_t e8m0) {
  constexpr uint32_t kFields = 0x81c081c0U;
  constexpr uint32_t kExponents = 0x00800080U;
  const uint32_t even_codes_on_top = octet * 16;
  const auto pair = [&](uint32_t i) {
    const uint32_t tiny = ptx::prmt(even_codes_on_top, octet, 0xc480 + 0x1111 * i) * 4 & kFields;
    if constexpr (Folded) return ptx::mul_bf16x2(tiny, (e8m0 + 126) * kExponents);
    const uint32_t value = ptx::mul_bf16x2(tiny, (127 + 126) * kExponents);
    return ptx::mul_bf16x2(value, e8m0 == kE8m0Nan ? 0x7fff7fffU : e8m0 * kExponents);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// The scales of a lane's MXFP4 codes: latent blocks quarter(), quarter() + 4, and so on, and half a block of the rope
// part. They lie at any alignment, so each takes a load.
struct MxScales {
  uint32_t latent[4] = {};
  uint32_t rope = 0;

  // Without a rope part, any of the row's scales will do for the zeros in its place.
  template <bool ScalesRope>
  __device__ void fetch(const uint8_t* row, bool has_rope) {
    __builtin_assume(__isGlobal(row));
    const uint8_t* first = row + quarter();
#pragma unroll
    for (int i = 0; i < 4; ++i) latent[i] = first[4 * i];
    if constexpr (ScalesRope) rope = row[(has_rope ? kLatent / kMxBlock : 0) + quarter() / 2];
  }
};

// A lane's part in widening its warp's group. It calls land(), which waits for the codes, only once it has done all
// that needs none.
template <class Land>
class Widener {
 public:
  __device__ Widener(uint32_t group, Land land) : group_(group), land_(land) {}

  __device__ void fp8() const {
    bytes<kSlabs>([](int /*block*/) { return 0U; },
                  [](float2 codes, uint32_t /*scale*/) { return round_to_bf16(codes); });
  }

  // These three are fp8_ds_mla's. Each lane has its row's scale of block quarter(), which in the first must be a bf16.
  __device__ void exact_products(uint32_t scale) const {
    blocks(ptx::prmt(scale, 0, 0x3232),
           [](float2 codes, uint32_t twice) { return ptx::mul_bf16x2(round_to_bf16(codes), twice); });
  }
  __device__ void rounded_products(uint32_t scale) const {
    blocks(scale, [](float2 codes, uint32_t factor) { return round_to_bf16(scaled(codes, factor)); });
  }
  __device__ void residuals(uint32_t scale) const {
    blocks(scale, [](float2 codes, uint32_t factor) {
      const float2 exact = scaled(codes, factor);
      const float2 rounded = ptx::floats_from_bf16x2(round_to_bf16(exact));
      return round_to_bf16({exact.x - rounded.x, exact.y - rounded.y});
    });
  }

  template <bool WithRope>
  __device__ void mxfp4(const MxScales& scales) const {
    uint32_t largest = scales.rope;
    uint32_t four = 0;  // in one register
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = max(largest, scales.latent[i]), four += scales.latent[i] << 8 * i;
    if (__all_sync(kAllLanes, largest <= kLargestFoldedScale)) {
      nibbles<WithRope, true>(four, scales.rope);
    } else {
      nibbles<WithRope, false>(four, scales.rope);
    }
  }

 private:
  // Where the swizzle puts this byte of the lane's row.
  __device__ static uint32_t place(uint32_t byte) { return group_row() * (kLineBytes + 16) ^ byte; }

  // In a step, a row's four lanes take half of a line.
  template <int Bits>
  [[nodiscard]] __device__ uint4 load(int step) const {
    return ptx::load_shared<uint4>(group_ + kLatentLanding<Bits> + step / 2 * kAtomBytes +
                                   (place(16 * quarter()) ^ step % 2 * 64));
  }

  // The lane's octets start at this byte of the slab, and `i` counts them.
  __device__ void store(int slab, uint32_t byte, int i, uint4 octet) const {
    ptx::store_shared(group_ + slab * kAtomBytes + (place(byte) ^ 16 * i), octet);
  }

  template <class Pack>
  __device__ void blocks(uint32_t scale, Pack pack) const {
    bytes<kRopeSlab>([&](int block) { return __shfl_sync(kAllLanes, scale, group_row() + kGroupRows * block); }, pack);
  }

  // scale_of(block) gives the scale of kDsBlock values, and pack(two codes, their scale) their bf16 pair.
  template <int Slabs, class ScaleOf, class Pack>
  __device__ void bytes(ScaleOf scale_of, Pack pack) const {
    constexpr int kBlockSlabs = kDsBlock / kSlabColumns;
    uint32_t scale = scale_of(0);
    land_();
    uint4 next = load<8>(0);
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      const uint4 codes = next;
      const auto pack_here = [&pack, scale](float2 pair) { return pack(pair, scale); };
      __syncwarp();
      if (slab + 1 < Slabs) next = load<8>(slab + 1);
      if (slab + 1 < Slabs && (slab + 1) % kBlockSlabs == 0) scale = scale_of((slab + 1) / kBlockSlabs);
      store(slab, 32 * quarter(), 0, widen_e4m3(codes.x, codes.y, pack_here));
      store(slab, 32 * quarter(), 1, widen_e4m3(codes.z, codes.w, pack_here));
    }
  }

  // A step makes two slabs, with a byte of `scales`.
  template <bool WithRope, bool Folded>
  __device__ void nibbles(uint32_t scales, uint32_t rope_scale) const {
    constexpr int kSteps = kRopeSlab / 2;
    land_();
    const uint2 rope = WithRope ? ptx::load_shared<uint2>(group_ + kRopeLanding + place(8 * quarter())) : uint2{};
    uint4 next = load<4>(0);
    if constexpr (WithRope) {
      __syncwarp();
      store(kRopeSlab, 32 * quarter(), 0, widen_e2m1<Folded>(rope.x, rope_scale));
      store(kRopeSlab, 32 * quarter(), 1, widen_e2m1<Folded>(rope.y, rope_scale));
    }
    const uint32_t byte = quarter() / 2 * kAtomBytes | quarter() % 2 * 64;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t octets[4] = {next.x, next.y, next.z, next.w};
      const uint32_t scale = ptx::prmt(scales, 0, 0x4440 + step);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == 1 && step + 1 < kSteps) next = load<4>(step + 1);
        store(2 * step, byte, i, widen_e2m1<Folded>(octets[i], scale));
      }
    }
  }

  uint32_t group_;
  Land land_;
};

}  // namespace lkv::cuda::wide
