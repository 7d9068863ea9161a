// Scores in plain fp32, for inputs whose range is beyond the fp16 operands that quantized formats use.
#pragma once

#include <type_traits>

#include "cuda/decode/common.cuh"
#include "cuda/dequant/formats.cuh"
#include "cuda/warp.cuh"

namespace lkv::cuda {

template <class Codes>
__device__ __forceinline__ float code_value(const uint8_t* row, int column) {
  if constexpr (Codes::kBits == 16) {
    return floats_from_pair<Codes::kOperand>(reinterpret_cast<const uint16_t*>(row)[column]).x;
  }
  if constexpr (Codes::kBits == 8) return ptx::floats_from_f16x2(ptx::f16x2_from_e4m3x2(row[column])).x;
  return from_e2m1(row[column / 2] >> column % 2 * 4);
}

__device__ __forceinline__ float query_value(const uint8_t* row, int column, Scalar type) {
  if (type == Scalar::kE4m3) return code_value<E4m3Codes>(row, column);
  return type == Scalar::kBf16 ? code_value<Bf16Codes>(row, column) : code_value<Fp16Codes>(row, column);
}

// What the latent or the rope part adds to a score, in base 2.
template <class CacheFormat, bool Rope>
__device__ __forceinline__ float exact_score_part(const Problem& problem, QueryRow row, const TokenPlace& place) {
  using Codes = std::conditional_t<Rope, typename CacheFormat::Rope, typename CacheFormat::Latent>;
  const CacheView& cache = problem.cache;
  const uint8_t* query = row.in(Rope ? problem.q_rope : problem.q_latent);
  const uint8_t* codes = (Rope ? cache.rope : cache.latent).row(place.page, place.offset);
  const uint8_t* scales = cache.scales.row(place.page, place.offset);
  float sum = 0;
  LKV_KEEP_ROLLED
  for (int column = 0; column < (Rope ? cache.rope_dim : cache.latent_dim); ++column) {
    float value = code_value<Codes>(codes, column) * cache.tensor_scale.get();
    if constexpr (CacheFormat::kMxScales && (!Rope || CacheFormat::kScalesRope))
      value *= from_e8m0(scales[((Rope ? cache.latent_dim : 0) + column) / kMxBlock]);
    if constexpr (!Rope && CacheFormat::kFloatScales) {
      value *= reinterpret_cast<const float*>(scales)[column / kDsBlock];
    }
    sum += value * query_value(query, column, problem.q_type);
  }
  return sum * (problem.sm_scale * kLog2E * problem.q_scale.get());
}

template <class CacheFormat>
__device__ __forceinline__ float exact_score(const Problem& problem, QueryRow row, const TokenPlace& place) {
  return exact_score_part<CacheFormat, false>(problem, row, place) +
         exact_score_part<CacheFormat, true>(problem, row, place);
}

}  // namespace lkv::cuda
