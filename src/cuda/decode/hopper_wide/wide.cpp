#include "cuda/decode/hopper_wide/wide.hpp"

namespace lkv::cuda::wide {

const char* obstacle(const Problem& problem) {
  if (problem.cache.latent_dim != kLatent) return "it takes only 512 latent values";
  if (!format_row(problem.cache.format).is_quantized()) {
    return problem.q_type == Scalar::kE4m3 ? "it converts an fp8 query only beside a quantized cache" : nullptr;
  }
  return problem.q_type == Scalar::kFp16 && format_row(problem.cache.format).latent.has_block_scales()
             ? "it dequantizes block-scaled rows to bf16, which can't hold an fp16 query"
             : nullptr;
}

}  // namespace lkv::cuda::wide
