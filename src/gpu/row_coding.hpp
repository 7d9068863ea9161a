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

  // How many values each segment stores.
  [[nodiscard]] LKV_SHARED int32_t latent_width(const CacheView& cache) const { return cache.latent_dim - value_tail; }
  [[nodiscard]] LKV_SHARED int32_t rope_width(const CacheView& cache) const { return cache.rope_dim + value_tail; }

  [[nodiscard]] LKV_SHARED BlockScales e4m3_blocks() const { return blocks; }
  [[nodiscard]] LKV_SHARED BlockScales e2m1_blocks() const { return blocks; }
  [[nodiscard]] LKV_SHARED uint8_t e2m1_code(float value, uint8_t scale) const {
    return to_block_e2m1(blocks.rule, value, scale);
  }
};

}  // namespace lkv::gpu
