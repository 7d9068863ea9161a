// What the row kernels know of a format. A back end that takes fewer formats may pass a type with constants in its
// place.
#pragma once

#include "core/views.hpp"

namespace lkv::gpu {

struct RowCoding {
  static constexpr bool kMayBeAny = true;

  Segments segments;
  BlockScales blocks;
  int32_t value_tail = 0;

  static RowCoding of(const FormatRow& format) { return {format.segments(), format.blocks, format.value_tail}; }

  [[nodiscard]] LKV_SHARED Widths stored(const CacheView& cache) const {
    return {cache.latent_dim - value_tail, cache.rope_dim + value_tail};
  }
  [[nodiscard]] LKV_SHARED BlockScales e4m3_blocks() const { return blocks; }
  [[nodiscard]] LKV_SHARED BlockScales e2m1_blocks() const { return blocks; }
};

}  // namespace lkv::gpu
