// A slab of keys in a warp's registers, as the left operand of the products.
//
// A product sums over columns in any order, as long as the query has the same. So a lane takes the 32 columns of each
// of its rows that are cheapest to read, in eight quartets of neighbours.
#pragma once

#include "cuda/dequant/e2m1.cuh"
#include "cuda/index/key_stream.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/shared.cuh"

namespace lkv::cuda::indexer {

template <class T>
struct Keys {
  uint32_t operands[kTiles][T::kDepthSteps][4];
  float factor;  // times a product with the operands of the lane's own key gives that with its values. Not negative

  // Columns 4 i to 4 i + 3 are quartet x of the lanes whose number is y modulo 4.
  __device__ static uint2 holder_of(uint32_t i) { return T::kIsMxfp4 ? uint2{i % 8, i / 8} : uint2{i / 4, i % 4}; }

  // Of a quartet of 8-bit operands. An e5m2 byte is the upper half of an fp16.
  __device__ static uint2 as_fp16(uint32_t bytes) {
    return T::kIsMxfp4 ? uint2{ptx::prmt(bytes, 0, 0x1404), ptx::prmt(bytes, 0, 0x3424)}
                       : ptx::f16x4_from_e4m3x4(bytes);
  }

  // Where the lane starts reading a slab's codes.
  __device__ static uint32_t first_read() {
    const uint32_t lane = lane_index();
    return swizzled_codes<T>(T::kIsMxfp4 ? lane / 4 * kLaneRows * T::kKeyBytes + lane % 4 * 16
                                         : (lane % 8 * kLaneRows + lane / 8 % 2) * T::kKeyBytes + lane / 16 * 16);
  }

  // These are shared addresses. A slab starts at a multiple of 128.
  __device__ Keys(uint32_t slab, uint32_t first, uint32_t own_scales) {
    if constexpr (T::kIsMxfp4) {
      read_mxfp4(slab, first, own_scales);
    } else {
      read_fp8(slab, first, own_scales);
    }
  }

 private:
  __device__ void set_quartet(int row, int quartet, uint32_t bytes) {
    if constexpr (T::kFp8) {
      operands[row / 2][quartet / 2][quartet % 2 * 2 + row % 2] = bytes;
    } else {
      const uint2 pairs = as_fp16(bytes);
      operands[row / 2][quartet][row % 2] = pairs.x;
      operands[row / 2][quartet][2 + row % 2] = pairs.y;
    }
  }

  __device__ void read_fp8(uint32_t slab, uint32_t first, uint32_t own_scales) {
    const auto scale = ptx::load_shared<float>(own_scales);
    factor = fabsf(scale);
    if (__any_sync(kAllLanes, scale < 0)) {
      if (scale < 0) negate_own_codes(slab);
      __syncwarp();
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t words[4];
        ptx::ldmatrix(words, (first ^ 32 * step) + 2 * tile * T::kKeyBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) set_quartet(2 * tile + i % 2, 2 * step + i / 2, words[i]);
      }
    }
  }

  // A scale comes after the rectifier, so its sign must go into the codes.
  __device__ static void negate_own_codes(uint32_t slab) {
    LKV_KEEP_ROLLED
    for (int i = 0; i < T::kKeyBytes; i += 4) {
      const uint32_t word = slab + lane_index() * T::kKeyBytes + i;
      ptx::store_shared(word, ptx::load_shared<uint32_t>(word) ^ 0x80808080U);
    }
  }

  // A lane has one block of each row. Its codes become e5m2 values relative to the key's largest scale.
  __device__ void read_mxfp4(uint32_t slab, uint32_t first, uint32_t own_scales) {
    const uint32_t lane = lane_index();
    uint32_t scales = ptx::load_shared<uint32_t>(own_scales);
    uint32_t top = largest_byte(scales);
    if (__any_sync(kAllLanes, ((top * kEachByte - scales) & 0xf0f0f0f0U) != 0)) {
      scales = bring_together(slab, scales);
      top = largest_byte(scales);
      __syncwarp();
    }
    // As a float's exponent the code of NaN gives infinity, and that times 0 is NaN. The code 0 is a subnormal.
    const float scale = __uint_as_float(max(top << 23, 1U << 22));
    factor = fmaf(scale, 0, scale * power_of_two(E2m1Codes::kUnitExponent - E2m1Codes::kTopExponent));
    const uint32_t drops = top * kEachByte - scales;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto block = ptx::load_shared<uint4>((first ^ row % 2 * 64) + row / 2 * 128);
      const uint32_t drop = ptx::prmt(__shfl_sync(kAllLanes, drops, row, kLaneRows), 0, 0x4440 + lane % 4);
      const E2m1Codes table = E2m1Codes::below_top(drop);
      const uint32_t octets[4] = {block.x, block.y, block.z, block.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t low = 0;
        uint32_t high = 0;
        table.bytes(octets[i], low, high);
        set_quartet(row, 2 * i, low);
        set_quartet(row, 2 * i + 1, high);
      }
    }
  }

  static constexpr uint32_t kEachByte = 0x01010101U;

  __device__ static uint32_t largest_byte(uint32_t bytes) {
    const uint32_t halves = __vmaxu2(bytes, bytes << 8);  // right in their upper bytes
    return max(halves, halves << 16) >> 24;
  }

  // Returns scales for the lane's key that are all within e5m2's range of each other. A writer may give a block of
  // zeros any scale, so that doesn't count. A block more than 2^26 below another becomes one of zeros.
  __device__ static uint32_t bring_together(uint32_t slab, uint32_t scales) {
    const uint32_t codes = slab + swizzled_codes<T>(lane_index() * T::kKeyBytes);
    uint32_t top = 0;
    LKV_KEEP_ROLLED
    for (int i = 0; i < 4; ++i) {
      const auto block = ptx::load_shared<uint4>(codes + 16 * i);
      const uint32_t scale = scales >> 8 * i & 0xff;
      if (((block.x | block.y | block.z | block.w) & 0x77777777U) != 0 || scale == kE8m0Nan) top = max(top, scale);
    }
    uint32_t near = 0;
    LKV_KEEP_ROLLED
    for (int i = 0; i < 4; ++i) {
      const uint32_t scale = scales >> 8 * i & 0xff;
      const bool fits = top - scale < E2m1Codes::kTopExponent;
      if (!fits) ptx::store_shared(codes + 16 * i, uint4{});
      near |= (fits ? scale : top) << 8 * i;
    }
    return near;
  }
};

}  // namespace lkv::cuda::indexer
