// From a format's run-time number to the kernels that are compiled for it.
#pragma once

#include <type_traits>

#include "core/error.hpp"
#include "core/format/table.hpp"
#include "core/views.hpp"

namespace lkv::cuda {

constexpr bool is_readable(const FormatRow& format) {
  return format.latent.codec != Codec::kFp32 && format.latent.codec != Codec::kFnuz && !format.holds_index_keys;
}

// The narrow and the wide kernel know two kinds of block scales: MXFP4's, and the floats that lie between a row's
// segments.
constexpr bool has_own_kernels(const FormatRow& format) {
  const ScaleRule rule = format.blocks.rule;
  return is_readable(format) &&
         (rule == ScaleRule::kNoBlocks || rule == ScaleRule::kEven || rule == ScaleRule::kPowerOfTwo);
}

inline void refuse_fnuz(const char* holder, Codec codec) {
  if (codec != Codec::kFnuz) return;
  fail(LKV_ERROR_UNSUPPORTED, holder, " is in e4m3fnuz, which only the CPU and AMD GPUs take; NVIDIA's fp8 is e4m3fn");
}

inline void refuse_fnuz(const CacheView& cache) { refuse_fnuz("the cache", format_row(cache.format).latent.codec); }

// Calls use(std::integral_constant<Format, format>). A format whose kernels aren't instantiated fails to link.
template <size_t Index = 0, class Use>
void with_format(Format format, Use use) {
  if constexpr (Index == kFormats.size()) {
    fail(LKV_ERROR_UNSUPPORTED, "the cache's format is ", format_row(format).name, ", which has no such kernel");
  } else {
    if constexpr (has_own_kernels(kFormats[Index])) {
      constexpr Format kFormat = kFormats[Index].format;
      if (format == kFormat) return use(std::integral_constant<Format, kFormat>{});
    }
    with_format<Index + 1>(format, use);
  }
}

}  // namespace lkv::cuda
