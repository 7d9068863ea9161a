#include "cuda/decode/hopper_general/stage.hpp"

namespace lkv::cuda::general {
namespace {

const char* obstacle(const CacheView& cache) {
  const FormatRow& format = format_row(cache.format);
  if (!is_staged(format)) return "it doesn't read this format";
  if (cache.latent_dim != 512) return "it takes only 512 latent values";
  const StageLayout layout(cache);
  if (cache.rope_dim > 0 && !cache.rope.follows(cache.latent, layout.rope_offset)) {
    return "it takes no rope part in a tensor of its own";
  }
  const bool has_whole_words = layout.scale_stride % 4 == 0 && cache.is_aligned(cache.scales, 4);
  return cache.is_aligned(cache.latent, 16) && has_whole_words
             ? nullptr
             : "it copies only rows that are aligned to 16 bytes, and scales that are aligned to 4";
}

}  // namespace

const char* hopper_obstacle(const DecodeJob& job) {
  const char* first = obstacle(job.problem.cache);
  return first == nullptr && job.extra ? obstacle(job.extra->cache) : first;
}

}  // namespace lkv::cuda::general
