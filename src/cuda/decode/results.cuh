// Writing rows: to the caller's output, or as a partial result to the workspace.
#pragma once

#include "cuda/decode/addressing.cuh"
#include "cuda/decode/lanes.cuh"

namespace lkv::cuda {

using Columns = float[kPacketColumns];

__device__ __forceinline__ uint4 f16_packet(const Columns& x, float factor) {
  return {ptx::f16x2_from_floats(x[0] * factor, x[1] * factor), ptx::f16x2_from_floats(x[2] * factor, x[3] * factor),
          ptx::f16x2_from_floats(x[4] * factor, x[5] * factor), ptx::f16x2_from_floats(x[6] * factor, x[7] * factor)};
}

__device__ __forceinline__ uint4 bf16_packet(const Columns& x, float factor) {
  return {ptx::bf16x2_from_floats(x[0] * factor, x[1] * factor), ptx::bf16x2_from_floats(x[2] * factor, x[3] * factor),
          ptx::bf16x2_from_floats(x[4] * factor, x[5] * factor), ptx::bf16x2_from_floats(x[6] * factor, x[7] * factor)};
}

__device__ __forceinline__ void write_output(Scalar type, uint8_t* row, int packet, const Columns& x, float factor) {
  reinterpret_cast<uint4*>(row)[packet] = type == Scalar::kBf16 ? bf16_packet(x, factor) : f16_packet(x, factor);
}

// `packet` counts through all rows of the slot.
__device__ __forceinline__ void write_partial(uint8_t* slot, PartialLayout layout, int packet, const Columns& x,
                                              float factor) {
  const auto top = [&](int i) {
    return fmaxf(fmaxf(fabsf(x[i]), fabsf(x[i + 1])), fmaxf(fabsf(x[i + 2]), fabsf(x[i + 3])));
  };
  // The floor keeps the factor of a packet of zeros finite. The portable kernel's sums go down to 2^-56 times 2^-40.
  const float largest = fmaxf(fmaxf(top(0), top(4)), 0x1p-110F);
  // The packet is stored over 2^(exponent - 127), which takes its largest value to the top of fp16's range.
  const uint32_t exponent = larger(__float_as_uint(largest * fabsf(factor)) >> 23, 32U) - 14;
  reinterpret_cast<uint4*>(slot)[static_cast<uint32_t>(packet)] =
      f16_packet(x, factor * __uint_as_float((254 - exponent) << 23));
  slot[layout.exponents() + packet] = static_cast<uint8_t>(exponent);
}

__device__ __forceinline__ void write_lse(const Problem& problem, QueryRow row, float lse) {
  if (problem.lse.base != nullptr) *reinterpret_cast<float*>(row.in(problem.lse)) = lse;
}

// A row's softmax over one piece, in base 2.
struct RowTotal {
  float log_sum;
  float normalizer;  // for values that were added under the same weights as the sum

  // `sum` adds 2^(score - reference). Only the piece that opens a pass counts the sink.
  __device__ RowTotal(const Problem& problem, const Piece& piece, int head, float reference, float sum)
      : log_sum(reference + ptx::lg2(sum)), normalizer(sum == 0 ? 0 : ptx::rcp(sum)) {
    if (problem.sink == nullptr || piece.first_tile > 0) return;
    const float sink = problem.sink[head] * kLog2E;
    const float top = fmaxf(fmaxf(log_sum, sink), kNoScore);
    const float tokens = ptx::ex2(log_sum - top);
    const float both = tokens + ptx::ex2(sink - top);
    normalizer *= both == 0 ? 0 : tokens * ptx::rcp(both);
    log_sum = top + ptx::lg2(both);
  }
};

// One warp writes a row that attends to nothing: zeros, or NaN for a request with bad indices.
__device__ __forceinline__ void fill_row(const Problem& problem, QueryRow row, bool valid, float lse) {
  const uint32_t word = valid ? 0 : 0x7fff7fffU;
  LKV_KEEP_ROLLED
  for (int packet = lane_index(); packet < problem.cache.latent_dim / kPacketColumns; packet += 32) {
    reinterpret_cast<uint4*>(row.in(problem.out))[packet] = {word, word, word, word};
  }
  if (lane_index() == 0) write_lse(problem, row, valid ? lse : NAN);
}

// Writes the rows that belong to no piece: those of jobs without tokens, and query tokens outside qo_indptr's range.
// One warp of every block calls it.
__device__ __forceinline__ void fill_idle_rows(const Call& call) {
  const Problem& problem = call.problem;
  const auto first = static_cast<int>(blockIdx.x);
  const auto step = static_cast<int>(gridDim.x);
  LKV_KEEP_ROLLED
  for (int index = first; index < call.schedule.jobs; index += step) {
    const Job job = call.schedule.job(problem, index);
    LKV_KEEP_ROLLED
    for (int i = 0; job.length == 0 && i < job.queries.count * problem.heads; ++i) {
      const QueryRow row(call, job, i);
      fill_row(problem, row, job.valid, problem.sink != nullptr ? problem.sink[row.head] : -INFINITY);
    }
  }
  if (!problem.qo_indptr) return;
  const auto begin = static_cast<int>(clamped<int64_t>(problem.qo_indptr[0], 0, problem.q_tokens));
  const auto end = static_cast<int>(clamped<int64_t>(problem.qo_indptr[problem.batch], begin, problem.q_tokens));
  LKV_KEEP_ROLLED
  for (int i = first; i < (problem.q_tokens - (end - begin)) * problem.heads; i += step) {
    const int token = call.by_heads(i);
    fill_row(problem, {0, token < begin ? token : token + end - begin, i - token * problem.heads}, true, -INFINITY);
  }
}

}  // namespace lkv::cuda
