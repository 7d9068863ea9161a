// What every GPU back end asks of a decode call's shapes.
#pragma once

#include <cstdint>

#include "core/error.hpp"
#include "core/jobs.hpp"

namespace lkv::gpu {

// A row's float scales are read as one vector of four, which is 512 columns.
constexpr bool takes_256_columns(const FormatRow& format) { return format.latent.scale != ScaleKind::kFloatBlocks; }

// `back_end` is its name in the message.
inline void require_supported(const Problem& problem, const char* back_end) {
  const CacheView& cache = problem.cache;
  const FormatRow& format = format_row(cache.format);
  if (format.latent.codec == Codec::kFp32 || problem.q_type == Scalar::kFp32) {
    fail(LKV_ERROR_UNSUPPORTED, "q or the cache is float32, which only the CPU takes; ", back_end,
         " takes bfloat16 and float16");
  }
  const bool full = cache.latent_dim == 512 && (cache.rope_dim == 64 || cache.rope_dim == 0);
  const bool small = cache.latent_dim == 256 && (cache.rope_dim == 64 || cache.rope_dim == 32);
  if (!full && !(small && takes_256_columns(format))) {
    fail(LKV_ERROR_UNSUPPORTED, "the cache's rows are ", cache.latent_dim, " + ", cache.rope_dim, "; in ", format.name,
         ' ', back_end, " takes 512 + 64",
         takes_256_columns(format) ? ", 512 + 0, 256 + 64 and 256 + 32" : " and 512 + 0");
  }
}

// Whether a query that bf16 can't hold meets a cache that is dequantized to bf16, and so takes two terms.
inline bool splits_query(const DecodeJob& job) {
  const auto is_quantized = [](const Problem& problem) { return format_row(problem.cache.format).is_quantized(); };
  return job.problem.q_type == Scalar::kFp16 && (is_quantized(job.problem) || (job.extra && is_quantized(*job.extra)));
}

// The rows of one job. Under batch invariance a neighbour's query length must not matter.
inline int64_t query_rows(const Problem& problem) {
  const bool one_token = problem.sparse || problem.batch_invariant;
  return int64_t{problem.heads} * (one_token ? 1 : problem.q_len);
}

}  // namespace lkv::gpu
