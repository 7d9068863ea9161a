// The epilogue, which writes rows: to the caller's output, or as a partial result to the workspace.
#pragma once

#include "gpu/addressing.cuh"
#include "gpu/partial.cuh"

namespace lkv::gpu {

template <class Wave>
__device__ __forceinline__ uint4 f16_packet(const Columns& x, float factor) {
  return {Wave::f16x2_from_floats(x[0] * factor, x[1] * factor), Wave::f16x2_from_floats(x[2] * factor, x[3] * factor),
          Wave::f16x2_from_floats(x[4] * factor, x[5] * factor), Wave::f16x2_from_floats(x[6] * factor, x[7] * factor)};
}

template <class Wave>
__device__ __forceinline__ uint4 bf16_packet(const Columns& x, float factor) {
  return {
      Wave::bf16x2_from_floats(x[0] * factor, x[1] * factor), Wave::bf16x2_from_floats(x[2] * factor, x[3] * factor),
      Wave::bf16x2_from_floats(x[4] * factor, x[5] * factor), Wave::bf16x2_from_floats(x[6] * factor, x[7] * factor)};
}

template <class Wave>
__device__ __forceinline__ void write_output(Scalar type, uint8_t* row, int packet, const Columns& x, float factor) {
  reinterpret_cast<uint4*>(row)[packet] =
      type == Scalar::kBf16 ? bf16_packet<Wave>(x, factor) : f16_packet<Wave>(x, factor);
}

__device__ __forceinline__ float largest_magnitude(const Columns& x) {
  const auto top = [&](int i) {
    return fmaxf(fmaxf(fabsf(x[i]), fabsf(x[i + 1])), fmaxf(fabsf(x[i + 2]), fabsf(x[i + 3])));
  };
  // The floor keeps the factor of a packet of zeros finite. A kernel's sums may go down to 2^-56 times 2^-40.
  return fmaxf(fmaxf(top(0), top(4)), 0x1p-110F);
}

// A partial result's packet is stored over 2^(exponent - 127), which takes `largest` to the top of fp16's range.
template <class Wave>
__device__ __forceinline__ StoredPacket stored_packet(const Columns& x, float largest, float factor) {
  const uint32_t exponent = max(bits_as<uint32_t>(largest * fabsf(factor)) >> 23, 32U) - 14;
  return {f16_packet<Wave>(x, factor * bits_as<float>((254 - exponent) << 23)), exponent, 0};
}

// `packet` counts through all rows of the slot.
template <class Wave>
__device__ __forceinline__ void write_partial(uint8_t* slot, PartialLayout layout, int packet, const Columns& x,
                                              float factor) {
  const StoredPacket stored = stored_packet<Wave>(x, largest_magnitude(x), factor);
  reinterpret_cast<uint4*>(slot)[static_cast<uint32_t>(packet)] = stored.values;
  slot[layout.exponents() + packet] = static_cast<uint8_t>(stored.exponent);
}

__device__ __forceinline__ void write_lse(const Problem& problem, QueryRow row, float lse) {
  if (problem.lse.base != nullptr) *reinterpret_cast<float*>(row.in(problem.lse)) = lse;
}

// What a sink leaves of a finished row's output. `log_sum` is the tokens' alone, in base 2.
template <class Wave>
__device__ __forceinline__ float share_beside_sink(const Problem& problem, int head, float log_sum) {
  return Wave::rcp(1 + Wave::ex2(problem.sink[head] * kLog2E - fmaxf(log_sum, kNoScore)));
}

// A row's softmax over one work item, in base 2.
template <class Wave>
struct RowTotal {
  float log_sum;
  float normalizer;  // for values that were added under the same weights as the sum

  // `sum` adds 2^(score - row max).
  __device__ RowTotal(float row_max, float sum)
      : log_sum(row_max + Wave::lg2(sum)), normalizer(Wave::rcp(sum == 0 ? INFINITY : sum)) {}

  // With the sink, which only the work item that opens a pass counts. One that stays out of `lse` is left
  // to whoever finishes the row.
  __device__ RowTotal(const Problem& problem, const WorkItem& item, int head, float row_max, float sum)
      : RowTotal(row_max, sum) {
    if (problem.sink == nullptr || item.first_tile > 0 || (problem.lse_without_sink && !item.whole())) return;
    add_sink(problem, problem.sink[head]);
  }

  __device__ void add_sink(const Problem& problem, float given) {
    const float sink = given * kLog2E;
    const float top = fmaxf(fmaxf(log_sum, sink), kNoScore);
    const float tokens = Wave::ex2(log_sum - top);
    const float both = tokens + Wave::ex2(sink - top);
    normalizer *= tokens == 0 ? 0 : tokens * Wave::rcp(both);  // `both` is NaN beside an infinite sink
    if (!problem.lse_without_sink) log_sum = top + Wave::lg2(both);
  }
};

}  // namespace lkv::gpu
