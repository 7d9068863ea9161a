// A lane's quarter of one row, on its way into a stage. Stored codes are copied to the first of the places that their
// values will take, and are widened there to bf16, which has the range of every block scale.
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

class RowQuarter {
 public:
  // Neighbouring quads have rows that differ in bits 0 and 2, so that no access has a bank conflict.
  __device__ explicit RowQuarter(uint32_t group, uint32_t number = lane())
      : row_(number / 8 ^ number / 4 % 2 * 5),
        quarter_(number % 4),
        first_(group + octet_offset(row_ % kGroupRows, 0)) {}

  [[nodiscard]] __device__ int row() const { return static_cast<int>(row_); }
  [[nodiscard]] __device__ uint32_t quarter() const { return quarter_; }

  // Starts copying Slabs slabs of Bits-bit codes. What is not `there` becomes zeros: it still enters the products.
  template <int Bits, int Slabs>
  __device__ void copy(int first_slab, const uint8_t* part, bool there) const {
    constexpr int kBytes = smaller(16, 2 * Slabs * Bits);
    constexpr int kOctets = kBytes / Bits;
    // Hiding where these come from leaves the copies nothing to add but constants.
    auto address = bits_as<uint2>(part + quarter() * kBytes);
    uint32_t wanted = there;
    ptx::pin(address.x), ptx::pin(address.y), ptx::pin(wanted);
    const auto* from = bits_as<const uint8_t*>(address);
#pragma unroll
    for (int i = 0; i < 2 * Slabs / kOctets; ++i) {
      ptx::copy_async<kBytes>(place<kOctets>(i) + first_slab * kAtomBytes, from + 4 * kBytes * i,
                              wanted != 0 ? kBytes : 0);
    }
  }

  // pack(slab, two codes) gives their bf16 pair.
  template <int Slabs, class Pack>
  __device__ void widen_bytes(Pack pack) const {
    auto next = ptx::load_shared<uint4>(place<2>(0));
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      const uint4 codes = next;
      const auto pack_here = [&](float2 pair) { return pack(slab, pair); };
      ptx::store_shared(place<2>(slab), widen_e4m3(codes.x, codes.y, pack_here));
      if (slab + 1 < Slabs) next = ptx::load_shared<uint4>(place<2>(slab + 1));
      ptx::store_shared(place<2>(slab, 1), widen_e4m3(codes.z, codes.w, pack_here));
    }
  }

  // The lane has blocks quarter(), quarter() + 4, and so on.
  __device__ void widen_latent_nibbles(const uint32_t* scales) const {
    const bool swapped = quarter() >= 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto codes = ptx::load_shared<uint4>(place<4>(i));
      const uint32_t octets[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        ptx::store_shared(place<4>(i, j), widen_e2m1(swapped ? octets[j ^ 2] : octets[j], scales[i]));
      }
    }
  }

  __device__ void widen_rope_nibbles(uint32_t scale) const {
    const auto codes = ptx::load_shared<uint2>(place<2>(kRopeSlab));
    ptx::store_shared(place<2>(kRopeSlab), widen_e2m1(codes.x, scale));
    ptx::store_shared(place<2>(kRopeSlab, 1), widen_e2m1(codes.y, scale));
  }

 private:
  // Of the values from the lane's copy number `i`, which has Octets octets. Where a quad covers two slabs, the lanes in
  // the second take their octets in another order, against bank conflicts.
  template <int Octets>
  [[nodiscard]] __device__ uint32_t place(int i, int octet = 0) const {
    if constexpr (Octets == 1) return (first_ ^ 16 * quarter() ^ i % 2 * 64) + i / 2 * kAtomBytes;
    if constexpr (Octets == 2) return (first_ ^ 32 * quarter() ^ 16 * octet) + i * kAtomBytes;
    return (first_ ^ (quarter() % 2 * 64 + quarter() / 2 * 32) ^ 16 * octet) + (2 * i + quarter() / 2) * kAtomBytes;
  }

  uint32_t row_;  // of its group
  uint32_t quarter_;
  uint32_t first_;  // the place of the row's first octet
};

}  // namespace lkv::cuda::wide
