// A group of rows on its way into a stage. Quantized codes land at the group's end, slab after slab, and are widened
// from its start to bf16, which has the range of every block scale.
#pragma once

#include "cuda/decode/hopper_wide/layout.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::wide {

__device__ __forceinline__ uint32_t round_to_bf16(float2 x) { return ptx::bf16x2_from_floats(x.x, x.y); }

// The way through fp16 and float keeps the NaN code a NaN.
template <class Pack>
__device__ __forceinline__ uint4 widen_e4m3(uint32_t first, uint32_t second, Pack pack) {
  const uint2 low = ptx::f16x4_from_e4m3x4(first);
  const uint2 high = ptx::f16x4_from_e4m3x4(second);
  return {pack(ptx::floats_from_f16x2(low.x)), pack(ptx::floats_from_f16x2(low.y)),
          pack(ptx::floats_from_f16x2(high.x)), pack(ptx::floats_from_f16x2(high.y))};
}

// Moved into a bf16's sign, lowest exponent bits and highest fraction bit, a code is 2^-126 times its value.
__device__ __forceinline__ uint4 widen_e2m1(uint32_t octet, uint32_t e8m0) {
  constexpr uint32_t kFields = 0x81c081c0U;
  constexpr uint32_t kUndo = 0x7e807e80U;  // 2^126
  const uint32_t scale = e8m0 == kE8m0Nan ? 0x7fff7fffU : e8m0 * 0x00800080U;
  const uint32_t even_codes_on_top = octet * 16;
  const auto pair = [&](uint32_t i) {
    const uint32_t sign_extended = ptx::prmt(even_codes_on_top, octet, 0xc480 + 0x1111 * i);
    return ptx::mul_bf16x2(ptx::mul_bf16x2(sign_extended * 4 & kFields, kUndo), scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Where a slab lands, in a group whose first Slabs slabs are Bits-bit codes.
template <int Bits, int Slabs>
LKV_SHARED constexpr uint32_t landing(int slab) {
  return slab < Slabs ? Slabs * kAtomBytes - (Slabs - slab) * kAtomBytes * Bits / 16 : slab * kAtomBytes;
}

// A lane's part in its warp's group: a quarter of one row.
class RowQuarter {
 public:
  __device__ explicit RowQuarter(uint32_t group) : group_(group), lane_(lane()) {}

  [[nodiscard]] __device__ int row() const { return static_cast<int>(lane_ / 4); }
  [[nodiscard]] __device__ uint32_t quarter() const { return lane_ % 4; }

  // Starts copying Count slabs of Bits-bit codes from each lane's row, to this offset in the group. What is not `there`
  // becomes zeros: it still enters the products. Eight lanes always write within one line of shared memory.
  template <int Bits, int Count>
  __device__ void copy(uint32_t offset, const uint8_t* part, bool there) const {
    if constexpr (Bits == 16) {
#pragma unroll
      for (uint32_t first = 0; first < kGroupRows; first += 4) {
        const uint32_t other = first + lane_ / 8;
        const uint64_t source = __shfl_sync(kAllLanes, there ? bits_as<uint64_t>(part) : 0, 4 * other);
        copy_slabs<Bits, Count>(offset + octet_offset(other, lane_ % 8), source + lane_ % 8 * 16, source != 0);
      }
    } else {
      copy_slabs<Bits, Count>(offset + lane_ * 2 * Bits, bits_as<uint64_t>(part) + quarter() * 2 * Bits, there);
    }
  }

  // pack(slab, two codes) gives their bf16 pair.
  template <int Slabs, class Pack>
  __device__ void widen_bytes(Pack pack) const {
    const uint32_t from = group_ + 16 * lane_;
    const uint32_t to = group_ + octet_offset(lane_ / 4, 2 * quarter());
    auto next = ptx::load_shared<uint4>(from + landing<8, Slabs>(0));
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      const uint4 codes = next;
      const auto pack_here = [&](float2 pair) { return pack(slab, pair); };
      __syncwarp();
      ptx::store_shared(to + slab * kAtomBytes, widen_e4m3(codes.x, codes.y, pack_here));
      if (slab + 1 < Slabs) next = ptx::load_shared<uint4>(from + landing<8, Slabs>(slab + 1));
      ptx::store_shared((to ^ 16) + slab * kAtomBytes, widen_e4m3(codes.z, codes.w, pack_here));
    }
  }

  // The lane has latent blocks quarter(), quarter() + 4, and so on, and half a block of the rope part. A quad covers
  // two slabs, and the lanes in the second take their octets in another order, against bank conflicts.
  template <int Slabs>
  __device__ void widen_nibbles(const uint32_t (&scales)[5]) const {
    const uint32_t second = quarter() / 2;
    const uint32_t from = group_ + lane_ / 4 * 32 + quarter() % 2 * 16 + second * (kAtomBytes / 4);
    const uint32_t to = group_ + octet_offset(lane_ / 4, quarter() % 2 * 4 + 2 * second) + second * kAtomBytes;
    auto next = ptx::load_shared<uint4>(from + landing<4, Slabs>(0));
#pragma unroll
    for (int slab = 0; slab < kRopeSlab; slab += 2) {
      const uint32_t octets[4] = {second ? next.z : next.x, second ? next.w : next.y, second ? next.x : next.z,
                                  second ? next.y : next.w};
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == 3 && slab + 2 < kRopeSlab) next = ptx::load_shared<uint4>(from + landing<4, Slabs>(slab + 2));
        ptx::store_shared((to ^ 16 * i) + slab * kAtomBytes, widen_e2m1(octets[i], scales[slab / 2]));
      }
    }
    if constexpr (Slabs > kRopeSlab) {
      const auto codes = ptx::load_shared<uint2>(group_ + 8 * lane_ + landing<4, Slabs>(kRopeSlab));
      const uint32_t rope = group_ + octet_offset(lane_ / 4, 2 * quarter()) + kRopeSlab * kAtomBytes;
      __syncwarp();
      ptx::store_shared(rope, widen_e2m1(codes.x, scales[4]));
      ptx::store_shared(rope ^ 16, widen_e2m1(codes.y, scales[4]));
    }
  }

 private:
  template <int Bits, int Count>
  __device__ void copy_slabs(uint32_t offset, uint64_t source, bool there) const {
    constexpr int kBytes = smaller(2 * Bits, 16);
    // Hiding where these come from leaves the copies nothing to add but constants.
    auto address = bits_as<uint2>(source);
    uint32_t wanted = there;
    ptx::pin(address.x), ptx::pin(address.y), ptx::pin(wanted);
#pragma unroll
    for (int slab = 0; slab < Count; ++slab) {
      ptx::copy_async<kBytes>(group_ + offset + slab * kAtomBytes * Bits / 16,
                              bits_as<const uint8_t*>(address) + slab * kSlabColumns * Bits / 8,
                              wanted != 0 ? kBytes : 0);
    }
  }

  uint32_t group_;
  uint32_t lane_;
};

}  // namespace lkv::cuda::wide
