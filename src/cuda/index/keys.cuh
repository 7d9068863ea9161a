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
  float signs[kLaneRows];  // of each row's scale
  float factor;            // the magnitude of the scale of the lane's own key

  // The operands are this much larger than the values under that scale.
  static constexpr float kGain = T::kIsMxfp4 ? 1 << (E2m1Codes::kTopExponent - E2m1Codes::kUnitExponent) : 1;

  // Columns 4 i to 4 i + 3 are quartet x of the lanes whose number is y modulo 4.
  __device__ static uint2 holder_of(uint32_t i) { return T::kIsMxfp4 ? uint2{i % 8, i / 8} : uint2{i / 4, i % 4}; }

  __device__ explicit Keys(uint32_t stage) {
    if constexpr (T::kIsMxfp4) {
      read_mxfp4(stage);
    } else {
      read_fp8(stage);
    }
  }

 private:
  __device__ void set_quartet(int row, int quartet, uint32_t bytes) {
    if constexpr (T::kFp8) {
      operands[row / 2][quartet / 2][quartet % 2 * 2 + row % 2] = bytes;
    } else {
      // An e5m2 byte is the upper half of an fp16.
      const uint2 pairs =
          T::kIsMxfp4 ? uint2{ptx::prmt(bytes, 0, 0x1404), ptx::prmt(bytes, 0, 0x3424)} : ptx::f16x4_from_e4m3x4(bytes);
      operands[row / 2][quartet][row % 2] = pairs.x;
      operands[row / 2][quartet][2 + row % 2] = pairs.y;
    }
  }

  __device__ void read_fp8(uint32_t stage) {
    const uint32_t lane = lane_index();
    const uint32_t first = swizzled_codes<T>((lane % 8 * kLaneRows + lane / 8 % 2) * T::kKeyBytes + lane / 16 * 16);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t words[4];
        ptx::ldmatrix(words, stage + (first ^ 32 * step) + 2 * tile * T::kKeyBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) set_quartet(2 * tile + i % 2, 2 * step + i / 2, words[i]);
      }
    }
    const auto scales = ptx::load_shared<float4>(stage + T::kCodeBytes + lane / 4 * 16);
    signs[0] = copysignf(1, scales.x);
    signs[1] = copysignf(1, scales.y);
    signs[2] = copysignf(1, scales.z);
    signs[3] = copysignf(1, scales.w);
    factor = fabsf(ptx::load_shared<float>(stage + T::kCodeBytes + 4 * lane));
  }

  // A lane has one block of each row. Its codes become e5m2 values relative to the key's largest scale.
  __device__ void read_mxfp4(uint32_t stage) {
    const uint32_t lane = lane_index();
    uint32_t scales = ptx::load_shared<uint32_t>(stage + T::kCodeBytes + 4 * lane);
    uint32_t top = largest_byte(scales);
    if (__any_sync(kAllLanes, ((top * kEachByte - scales) & 0xf0f0f0f0U) != 0)) {
      scales = bring_together(stage, scales);
      top = largest_byte(scales);
      __syncwarp();
    }
    factor = from_e8m0(static_cast<uint8_t>(top));
    const uint32_t drops = top * kEachByte - scales;
    const uint32_t first = swizzled_codes<T>(lane / 4 * kLaneRows * T::kKeyBytes + lane % 4 * 16);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto block = ptx::load_shared<uint4>(stage + (first ^ row % 2 * 64) + row / 2 * 128);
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
      signs[row] = 1;
    }
  }

  static constexpr uint32_t kEachByte = 0x01010101U;

  __device__ static uint32_t largest_byte(uint32_t bytes) {
    const uint32_t halves = __vmaxu2(bytes, bytes << 8);  // right in their upper bytes
    return max(halves, halves << 16) >> 24;
  }

  // Returns scales for the lane's key that are all within e5m2's range of each other. A writer may give a block of
  // zeros any scale, so that doesn't count. A block more than 2^26 below another becomes one of zeros.
  __device__ static uint32_t bring_together(uint32_t stage, uint32_t scales) {
    const uint32_t codes = stage + swizzled_codes<T>(lane_index() * T::kKeyBytes);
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
