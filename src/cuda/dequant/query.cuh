// A query row as floats, eight values at a time.
#pragma once

#include "core/views.hpp"
#include "cuda/ptx/math.cuh"

namespace lkv::cuda {

// Eight neighbouring values of a query row, as stored.
__device__ __forceinline__ uint4 load_query_octet(const uint8_t* row, int column, Scalar type) {
  if (type != Scalar::kE4m3) return *reinterpret_cast<const uint4*>(row + 2 * column);
  const uint2 bytes = *reinterpret_cast<const uint2*>(row + column);
  return {bytes.x, bytes.y, 0, 0};
}

__device__ __forceinline__ void decode_query_octet(uint4 stored, Scalar type, float (&values)[8]) {
  if (type == Scalar::kE4m3) {
    const uint2 low = ptx::f16x4_from_e4m3x4(stored.x);
    const uint2 high = ptx::f16x4_from_e4m3x4(stored.y);
    stored = {low.x, low.y, high.x, high.y};
  }
  const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = type == Scalar::kBf16 ? ptx::floats_from_bf16x2(words[i]) : ptx::floats_from_f16x2(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

}  // namespace lkv::cuda
