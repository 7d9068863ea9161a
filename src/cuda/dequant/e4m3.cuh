// e4m3 codes as fp16 operands.
#pragma once

#include "cuda/dequant/half.cuh"

namespace lkv::cuda {

struct E4m3Codes {
  static constexpr int kBits = 8;
  static constexpr Element kOperand = Element::kF16;
  static constexpr float kLargest = 448;

  __device__ static constexpr int value_in(int pair, int side) { return 2 * pair + side; }

  __device__ static void pairs_along_row(const uint32_t* octet, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 four = ptx::f16x4_from_e4m3x4(octet[i]);
      pairs[2 * i] = four.x;
      pairs[2 * i + 1] = four.y;
    }
  }

  // Values 2 i and 2 i + 1 of two tokens' octets, for the output product, which sums over tokens.
  __device__ static uint2 pairs_across_tokens(const uint32_t* first, const uint32_t* second, int i) {
    return ptx::f16x4_from_e4m3x4(ptx::prmt(first[i / 2], second[i / 2], i % 2 == 0 ? 0x5140 : 0x7362));
  }
};

}  // namespace lkv::cuda
