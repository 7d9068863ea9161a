#include "cuda/decode/hopper_wide/wide.hpp"

namespace lkv::cuda::wide {

const char* obstacle(const Problem& problem) {
  if (problem.cache.latent_dim != kLatent) return "it takes only 512 latent values";
  if (!format_row(problem.cache.format).is_quantized()) {
    return problem.q_type == Scalar::kE4m3 ? "it converts an fp8 query only beside a quantized cache" : nullptr;
  }
  // One request's values would decide which kernel attends the others.
  return may_need_redo(problem) && problem.batch_invariant
             ? "it takes an fp16 query over block scales only without batch invariance"
             : nullptr;
}

}  // namespace lkv::cuda::wide
