// fp16 values as the sum of two bf16 terms, exactly.
#pragma once

#include "hip/isa/convert.cuh"

namespace lkv::hip {

// The first term has a value's first eight bits, and the second its last three.
__device__ __forceinline__ uint32_t bf16_term(uint32_t fp16_pair, bool is_second) {
  using Halves = Vector<_Float16, 2>;
  const uint32_t first = fp16_pair & 0xFFF8FFF8U;
  const auto second = bits_as<uint32_t>(bits_as<Halves>(fp16_pair) - bits_as<Halves>(first));
  const float2 values = Wave::floats_from_f16x2(is_second ? second : first);
  return truncated_bf16_pair(values.x, values.y);
}

}  // namespace lkv::hip
