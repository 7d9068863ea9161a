// What the host and the indexer's kernels agree on.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "gpu/call.hpp"

namespace lkv::hip {

constexpr int kScoreThreads = 256;
constexpr int kListThreads = 1024;  // of the kernels whose blocks take a query token at a time

struct IndexArguments {
  IndexJob job;       // under `select`, its scores are scratch memory, which starts with the launch's first token
  gpu::Call call;     // only what a table lookup needs
  TokenRange tokens;  // the launch's query tokens, counted through the batch

  // How a request's query tokens are counted through the batch, less how QuerySpan counts them.
  [[nodiscard]] LKV_SHARED int32_t tokens_before(int32_t request) const {
    return job.problem.qo_indptr ? 0 : request * job.problem.q_len;
  }

  [[nodiscard]] LKV_SHARED float* scores_of(int32_t request, int32_t token) const {
    const HeadRows& rows = job.scores;
    return reinterpret_cast<float*>(job.selects ? rows.row(0, tokens_before(request) + token - tokens.begin, 0)
                                                : rows.row(request, token, 0));
  }
};

}  // namespace lkv::hip
