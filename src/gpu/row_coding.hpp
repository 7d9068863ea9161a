// What the row kernels know of a format.
#pragma once

#include "core/views.hpp"

namespace lkv::gpu {

struct RowCoding {
  Segments segments;
  BlockScales blocks;
  int32_t value_tail = 0;

  static RowCoding of(const FormatRow& format) { return {format.segments(), format.blocks, format.value_tail}; }

  // How many values each segment stores.
  [[nodiscard]] LKV_SHARED int32_t latent_width(const CacheView& cache) const { return cache.latent_dim - value_tail; }
  [[nodiscard]] LKV_SHARED int32_t rope_width(const CacheView& cache) const { return cache.rope_dim + value_tail; }
};

}  // namespace lkv::gpu
