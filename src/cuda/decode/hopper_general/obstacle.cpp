#include "cuda/decode/hopper_general/stage.hpp"

namespace lkv::cuda::general {
namespace {

bool is_aligned(const Plane& plane, const CacheView& cache, int64_t bytes) {
  const int64_t strides = (cache.pages > 1 ? plane.page_stride : 0) | (cache.page_size > 1 ? plane.row_stride : 0);
  return (reinterpret_cast<intptr_t>(plane.base) | strides) % bytes == 0;
}

const char* obstacle(const CacheView& cache) {
  const FormatRow& format = format_row(cache.format);
  if (!is_staged(format)) return "it doesn't read this format";
  if (cache.latent_dim != 512) return "it takes only 512 latent values";
  const StageLayout layout(cache);
  if (cache.rope_dim > 0 && !StageLayout::follows(cache.rope, cache.latent, layout.rope_offset)) {
    return "it takes no rope part in a tensor of its own";
  }
  const bool has_whole_words = layout.scale_stride % 4 == 0 && is_aligned(cache.scales, cache, 4);
  return is_aligned(cache.latent, cache, 16) && has_whole_words
             ? nullptr
             : "it copies only rows that are aligned to 16 bytes, and scales that are aligned to 4";
}

}  // namespace

const char* hopper_obstacle(const DecodeJob& job) {
  const char* first = obstacle(job.problem.cache);
  return first == nullptr && job.extra ? obstacle(job.extra->cache) : first;
}

}  // namespace lkv::cuda::general
