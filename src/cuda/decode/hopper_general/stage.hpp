// How a tile's rows lie in a stage of the Hopper kernel. The host works that out for each cache.
#pragma once

#include "cuda/decode/general/general.hpp"
#include "cuda/dequant/dispatch.hpp"

namespace lkv::cuda::general {

constexpr int kStageBytes = kTileTokens * 584;
constexpr int kMaxScaleWords = 9;  // of a row

// The narrow and the wide kernel have the other formats, and leave only unusual calls to the portable kernel.
constexpr bool is_staged(const FormatRow& format) { return is_readable(format) && !has_own_kernels(format); }

// A row lies as in the cache, so that one TMA copy takes a run of rows. Scales that lie apart from it follow the rows.
struct StageLayout {
  int32_t row_bytes = 0;
  int32_t rope_offset = 0;   // in a row
  int32_t scale_offset = 0;  // of the first row's scales, in the stage
  int32_t scale_stride = 0;
  int32_t scale_words = 0;  // that are copied by themselves

  explicit StageLayout(const CacheView& cache) {
    const FormatRow& format = format_row(cache.format);
    const Widths stored = format.stored(cache.widths());
    const auto scale_bytes = static_cast<int32_t>(format.scale_bytes(cache.widths()));
    rope_offset = static_cast<int32_t>(format.latent.code_bytes(stored.latent));
    row_bytes = rope_offset + static_cast<int32_t>(format.rope.code_bytes(stored.rope));
    if (cache.scales.follows(cache.latent, row_bytes) && scale_bytes % 16 == 0) {
      scale_offset = row_bytes;
      scale_stride = row_bytes += scale_bytes;
    } else {
      scale_offset = kTileTokens * row_bytes;
      scale_stride = scale_bytes;
      scale_words = scale_bytes / 4;
    }
  }
};

}  // namespace lkv::cuda::general
