// What each format asks of a cache's tensors.
#include <array>

#include "core/check.hpp"
#include "core/codec.hpp"
#include "core/problem.hpp"

namespace lkv {
namespace {

constexpr int32_t kDefaultLatentDim = 512;

constexpr DtypeSet kFp8Bytes{LKV_FLOAT8_E4M3, LKV_UINT8};
constexpr DtypeSet kFp4Bytes{LKV_FLOAT4_E2M1X2, LKV_UINT8};

enum class Scales : uint8_t { kNone, kOneFloat, kBlockTensor, kInRow };

struct FormatRules {
  const char* name;
  DtypeSet data;
  DtypeSet rope;
  int latent_bits;
  int rope_bits;
  Scales scales;
};

// In the order of lkv_format.
constexpr auto kFormats = std::to_array<FormatRules>({
    {"bf16", {LKV_BFLOAT16}, {LKV_BFLOAT16}, 16, 16, Scales::kNone},
    {"fp16", {LKV_FLOAT16}, {LKV_FLOAT16}, 16, 16, Scales::kNone},
    {"fp32", kFloat32, kFloat32, 32, 32, Scales::kNone},
    {"fp8", kFp8Bytes, kFp8Bytes, 8, 8, Scales::kOneFloat},
    {"mxfp4", kFp4Bytes, kFp4Bytes, 4, 4, Scales::kBlockTensor},
    {"mxfp4_rope16", kFp4Bytes, {LKV_BFLOAT16}, 4, 16, Scales::kBlockTensor},
    {"fp8_ds_mla", kFp8Bytes, {LKV_BFLOAT16}, 8, 16, Scales::kInRow},
});

lkv_format format_of(const lkv_cache& cache) {
  if (cache.format < LKV_FORMAT_INFER || cache.format > static_cast<lkv_format>(kFormats.size())) {
    fail(LKV_ERROR_VALUE, "cache.format is ", cache.format, "; it must be an lkv_format, 0 to ", kFormats.size());
  }
  if (cache.format != LKV_FORMAT_INFER) return cache.format;
  switch (cache.data.dtype) {
    case LKV_FLOAT16:
      return LKV_FORMAT_FP16;
    case LKV_FLOAT32:
      return LKV_FORMAT_FP32;
    case LKV_FLOAT8_E4M3:
      return LKV_FORMAT_FP8;
    case LKV_FLOAT4_E2M1X2:
      return cache.rope.dtype == LKV_BFLOAT16 ? LKV_FORMAT_MXFP4_ROPE16 : LKV_FORMAT_MXFP4;
    case LKV_BFLOAT16:
    case LKV_ABSENT:  // refused later, as under any format
      return LKV_FORMAT_BF16;
    case LKV_UINT8:
      fail(LKV_ERROR_VALUE, "cache.format is missing, and uint8 data does not tell it; it must be fp8, mxfp4, ",
           "mxfp4_rope16 or fp8_ds_mla");
    default:
      fail(LKV_ERROR_TYPE, "cache.data has dtype ", dtype_name(cache.data.dtype), "; it must be ",
           DtypeSet{LKV_BFLOAT16, LKV_FLOAT16, LKV_FLOAT32, LKV_FLOAT8_E4M3, LKV_FLOAT4_E2M1X2, LKV_UINT8});
  }
}

int32_t latent_dim_of(const lkv_cache& cache, const FormatRules& rules) {
  const int32_t width = cache.latent_dim == 0 ? kDefaultLatentDim : cache.latent_dim;
  const int step = rules.scales == Scales::kInRow ? kDsBlock : kWidthStep;
  if (width < 0 || width > kMaxWidth || width % step != 0) {
    fail(LKV_ERROR_VALUE, "cache.latent_dim is ", width, "; in ", rules.name, " it must be a multiple of ", step,
         ", at most ", kMaxWidth);
  }
  return width;
}

void place_latent(CheckedCache& cache) {
  const PagedRows rows(cache.data);
  if (rows.page_size < 1 || rows.page_size > kMaxLength) {
    fail(LKV_ERROR_VALUE, "cache.data has shape ", cache.data.shape(), "; its page_size must be 1 to ", kMaxLength);
  }
  cache.view.latent = rows.plane;
  cache.view.pages = rows.pages;
  cache.view.page_size = static_cast<int32_t>(rows.page_size);
}

// The rope part is what follows the latent part and its scales in a row of `data`, or else a row of `rope`.
void place_rope(CheckedCache& cache, const FormatRules& rules) {
  CacheView& view = cache.view;
  int64_t latent_bytes = int64_t{view.latent_dim} * rules.latent_bits / 8;
  if (rules.scales == Scales::kInRow) latent_bytes += view.latent_dim / kDsBlock * int64_t{sizeof(float)};
  const int64_t latent_columns = latent_bytes / cache.data.element_bytes();
  int64_t rope_bytes = cache.data.width() * cache.data.element_bytes() - latent_bytes;
  if (rope_bytes < 0 || (cache.rope && rope_bytes != 0)) {
    fail(LKV_ERROR_VALUE, "cache.data has shape ", cache.data.shape(), "; in ", rules.name, " with latent_dim ",
         view.latent_dim, " its last axis must be ", cache.rope ? "" : "at least ", latent_columns,
         cache.rope ? ", since cache.rope is given" : "");
  }

  view.rope = shifted(view.latent, latent_bytes);
  if (cache.rope) {
    const PagedRows rows(cache.rope);
    if (rows.pages != view.pages || rows.page_size != view.page_size) {
      fail(LKV_ERROR_VALUE, "cache.rope has shape ", cache.rope.shape(), "; it must have cache.data's ", view.pages,
           " pages of ", view.page_size);
    }
    view.rope = rows.plane;
    rope_bytes = cache.rope.width() * cache.rope.element_bytes();
  } else if (view.format == Format::kMxfp4Rope16) {
    fail(LKV_ERROR_VALUE, "cache.rope is missing; mxfp4_rope16 keeps its rope part there, in bfloat16");
  }

  const int64_t step_bytes = kWidthStep * rules.rope_bits / 8;
  if (rope_bytes % step_bytes != 0 || rope_bytes / step_bytes * kWidthStep > kMaxWidth) {
    const Argument& holder = cache.rope ? cache.rope : cache.data;
    fail(LKV_ERROR_VALUE, holder.name(), " has shape ", holder.shape(), ", which in ", rules.name, " with latent_dim ",
         view.latent_dim, " gives ", static_cast<double>(rope_bytes) * 8 / rules.rope_bits,
         " rope values; they must be a multiple of ", kWidthStep, ", at most ", kMaxWidth);
  }
  view.rope_dim = static_cast<int32_t>(rope_bytes / step_bytes * kWidthStep);
}

Plane block_scales(const Argument& scale, const CacheView& view) {
  scale.require_given();
  const PagedRows rows(scale);
  const int blocks = (view.latent_dim + (view.format == Format::kMxfp4 ? view.rope_dim : 0)) / kMxBlock;
  const bool paged_alike = rows.page_size == view.page_size && rows.pages >= view.pages;
  const bool row_a_slot = rows.page_size == 1 && rows.pages >= view.slots();
  if (scale.width() < blocks || (!paged_alike && !row_a_slot)) {
    fail(LKV_ERROR_VALUE, "cache.scale has shape ", scale.shape(), "; it must be [", view.slots(), " or more, ", blocks,
         " or more] or [", view.pages, ", ", view.page_size, ", ", blocks, " or more]");
  }
  if (paged_alike || view.pages == 0) return rows.plane;
  return {rows.plane.base, rows.plane.row_stride * view.page_size, rows.plane.row_stride};
}

void place_scales(CheckedCache& cache, const lkv_cache& given, const FormatRules& rules) {
  CacheView& view = cache.view;
  if (rules.scales == Scales::kOneFloat) {
    cache.scale = Argument({"cache.scale"}, given.scale, kFloat32);
    view.tensor_scale = check_factor(cache.scale, given.scale_value);
  } else if (rules.scales == Scales::kBlockTensor) {
    if (given.scale_value != 0) {
      fail(LKV_ERROR_VALUE, "cache.scale is ", given.scale_value, "; ", rules.name, " takes a tensor of block scales");
    }
    cache.scale = Argument({"cache.scale"}, given.scale, {LKV_FLOAT8_E8M0, LKV_UINT8});
    view.scales = block_scales(cache.scale, view);
  } else if (given.scale.dtype != LKV_ABSENT || given.scale_value != 0) {
    fail(LKV_ERROR_VALUE, "cache.scale is given, but ", rules.name, " takes none; fp8 and the mxfp4 formats do");
  } else if (rules.scales == Scales::kInRow) {
    view.scales = shifted(view.latent, view.latent_dim);
  }
}

}  // namespace

CheckedCache check_cache(const lkv_cache* given) {
  const lkv_cache& source = checked_struct("cache", given);
  const lkv_format format = format_of(source);
  const FormatRules& rules = kFormats[format - 1];

  CheckedCache cache{.view = {},
                     .data = Argument({"cache.data"}, source.data, rules.data),
                     .scale = {},
                     .rope = Argument({"cache.rope"}, source.rope, rules.rope)};
  cache.data.require_given();
  cache.view.format = static_cast<Format>(format);
  cache.view.latent_dim = latent_dim_of(source, rules);
  place_latent(cache);
  place_rope(cache, rules);
  place_scales(cache, source, rules);

  cache.data.require_beside({&cache.scale, &cache.rope});
  cache.data.require_vector_alignment();
  cache.rope.require_vector_alignment();
  return cache;
}

}  // namespace lkv
