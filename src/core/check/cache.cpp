// What each format asks of a cache's tensors.
#include <algorithm>
#include <string>

#include "core/check/check.hpp"
#include "core/format/codec.hpp"
#include "core/problem.hpp"

namespace lkv {
namespace {

constexpr int32_t kDefaultLatentDim = 512;

// Codes of a byte or less may also come as uint8.
DtypeSet dtypes_of(Segment segment) {
  const auto own = static_cast<lkv_dtype>(segment.codec);
  return segment.bits() < 16 ? DtypeSet{own, LKV_UINT8} : DtypeSet{own};
}

// "a, b or c".
template <class Predicate>
std::string format_names(Predicate is_listed) {
  std::string names;
  auto left = std::ranges::count_if(kFormats, is_listed);
  for (const FormatRow& row : kFormats) {
    if (!is_listed(row)) continue;
    --left;
    names += text(row.name, left > 1 ? ", " : "", left == 1 ? " or " : "");
  }
  return names;
}

// The first format whose latent codes have the dtype of `data`, or the one whose rope codes also have that of `rope`.
const FormatRow& infer_format(const lkv_cache& cache) {
  if (cache.data.dtype == LKV_ABSENT) return kFormats.front();  // refused later, as under any format
  if (cache.data.dtype == LKV_UINT8) {
    fail(LKV_ERROR_VALUE, "cache.format is missing, and uint8 data does not tell it; it must be ",
         format_names([](const FormatRow& row) { return row.is_quantized(); }));
  }
  const FormatRow* found = nullptr;
  DtypeSet allowed{LKV_UINT8};
  for (const FormatRow& row : kFormats) {
    allowed.add(static_cast<lkv_dtype>(row.latent.codec));
    if (!row.inferred || static_cast<lkv_dtype>(row.latent.codec) != cache.data.dtype) continue;
    if (found == nullptr || static_cast<lkv_dtype>(row.rope.codec) == cache.rope.dtype) found = &row;
  }
  if (found == nullptr) {
    fail(LKV_ERROR_TYPE, "cache.data has dtype ", dtype_name(cache.data.dtype), "; it must be ", allowed);
  }
  return *found;
}

const FormatRow& checked_format(const char* name, lkv_format format) {
  if (format < 1 || format > std::ssize(kFormats)) {
    fail(LKV_ERROR_VALUE, name, " is ", format, "; it must be an lkv_format, 0 to ", kFormats.size());
  }
  return format_row(static_cast<Format>(format));
}

int32_t checked_width(const char* name, int32_t width, Segment segment, const FormatRow& format) {
  if (width < 0 || width > kMaxWidth || width % segment.width_step() != 0) {
    fail(LKV_ERROR_VALUE, name, " is ", width, "; in ", format.name, " it must be a multiple of ", segment.width_step(),
         ", at most ", kMaxWidth);
  }
  return width;
}

int32_t checked_latent_dim(int32_t given, const FormatRow& format) {
  return checked_width("cache.latent_dim", given == 0 ? kDefaultLatentDim : given, format.latent, format);
}

int64_t latent_row_bytes(const FormatRow& format, int32_t latent_dim) {
  return format.latent.code_bytes(latent_dim) + format.latent.row_scale_bytes(latent_dim);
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
void place_rope(CheckedCache& cache, const FormatRow& format) {
  CacheView& view = cache.view;
  const int64_t latent_bytes = latent_row_bytes(format, view.latent_dim);
  const int64_t latent_columns = latent_bytes / cache.data.element_bytes();
  int64_t rope_bytes = cache.data.width() * cache.data.element_bytes() - latent_bytes;
  if (rope_bytes < 0 || (cache.rope && rope_bytes != 0)) {
    fail(LKV_ERROR_VALUE, "cache.data has shape ", cache.data.shape(), "; in ", format.name, " with latent_dim ",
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
  } else if (format.rope_place == RopePlace::kOwnTensor) {
    fail(LKV_ERROR_VALUE, "cache.rope is missing; ", format.name, " keeps its rope part there, in ",
         dtypes_of(format.rope));
  }

  const int64_t step_bytes = format.rope.code_bytes(kWidthStep);
  if (rope_bytes % step_bytes != 0 || rope_bytes / step_bytes * kWidthStep > kMaxWidth) {
    const Argument& holder = cache.rope ? cache.rope : cache.data;
    fail(LKV_ERROR_VALUE, holder.name(), " has shape ", holder.shape(), ", which in ", format.name, " with latent_dim ",
         view.latent_dim, " gives ", static_cast<double>(rope_bytes) * 8 / format.rope.bits(),
         " rope values; they must be a multiple of ", kWidthStep, ", at most ", kMaxWidth);
  }
  view.rope_dim = static_cast<int32_t>(rope_bytes / step_bytes * kWidthStep);
}

Plane block_scales(const Argument& scale, const CacheView& view) {
  scale.require_given();
  const PagedRows rows(scale);
  const int64_t blocks = format_row(view.format).tensor_scale_bytes(view.latent_dim, view.rope_dim);
  const bool paged_alike = rows.page_size == view.page_size && rows.pages >= view.pages;
  const bool row_a_slot = rows.page_size == 1 && rows.pages >= view.slots();
  if (scale.width() < blocks || (!paged_alike && !row_a_slot)) {
    fail(LKV_ERROR_VALUE, "cache.scale has shape ", scale.shape(), "; it must be [", view.slots(), " or more, ", blocks,
         " or more] or [", view.pages, ", ", view.page_size, ", ", blocks, " or more]");
  }
  if (paged_alike || view.pages == 0) return rows.plane;
  return {rows.plane.base, rows.plane.row_stride * view.page_size, rows.plane.row_stride};
}

void place_scales(CheckedCache& cache, const lkv_cache& given, const FormatRow& format) {
  CacheView& view = cache.view;
  const auto require_no_scale = [&] {
    if (given.scale.dtype == LKV_ABSENT && given.scale_value == 0) return;
    fail(LKV_ERROR_VALUE, "cache.scale is given, but ", format.name, " takes none; it is for ",
         format_names(
             [](const FormatRow& row) { return row.has_tensor_scale() || row.tensor_scale_bytes(kMxBlock, 0) > 0; }));
  };
  switch (format.latent.scale) {
    case ScaleKind::kNone:
      return require_no_scale();
    case ScaleKind::kPerTensor:
      cache.scale = Argument({"cache.scale"}, given.scale, kFloat32);
      view.tensor_scale = check_factor(cache.scale, given.scale_value);
      return;
    case ScaleKind::kE8m0Blocks:
      if (given.scale_value != 0) {
        fail(LKV_ERROR_VALUE, "cache.scale is ", given.scale_value, "; ", format.name,
             " takes a tensor of block scales");
      }
      cache.scale = Argument({"cache.scale"}, given.scale, {LKV_FLOAT8_E8M0, LKV_UINT8});
      view.scales = block_scales(cache.scale, view);
      return;
    case ScaleKind::kFloatBlocks:
      view.scales = shifted(view.latent, format.latent.code_bytes(view.latent_dim));
      return require_no_scale();
  }
}

}  // namespace

lkv_format_info describe_format(lkv_format number, int32_t latent_dim, int32_t rope_dim) {
  const FormatRow& format = checked_format("format", number);
  latent_dim = checked_latent_dim(latent_dim, format);
  checked_width("rope_dim", rope_dim, format.rope, format);
  lkv_format_info info{};
  info.name = format.name;
  info.data_bytes = latent_row_bytes(format, latent_dim);
  (format.rope_place == RopePlace::kOwnTensor ? info.rope_bytes : info.data_bytes) += format.rope.code_bytes(rope_dim);
  info.scale_bytes = format.tensor_scale_bytes(latent_dim, rope_dim);
  // Frameworks can do little with a dtype of packed pairs, and a row of mixed parts has no dtype.
  const bool one_dtype = format.latent.bits() >= 8 && format.latent.codec == format.rope.codec;
  info.data_dtype = one_dtype ? static_cast<lkv_dtype>(format.latent.codec) : LKV_UINT8;
  if (format.rope_place == RopePlace::kOwnTensor) info.rope_dtype = static_cast<lkv_dtype>(format.rope.codec);
  if (info.scale_bytes > 0) info.scale_dtype = LKV_UINT8;
  if (format.has_tensor_scale()) info.scale_dtype = LKV_FLOAT32;
  return info;
}

CheckedCache check_cache(const lkv_cache* given) {
  const lkv_cache& source = checked_struct("cache", given);
  const FormatRow& format =
      source.format == LKV_FORMAT_INFER ? infer_format(source) : checked_format("cache.format", source.format);

  CheckedCache cache{.view = {},
                     .data = Argument({"cache.data"}, source.data, dtypes_of(format.latent)),
                     .scale = {},
                     .rope = Argument({"cache.rope"}, source.rope, dtypes_of(format.rope))};
  cache.data.require_given();
  cache.view.format = format.format;
  cache.view.latent_dim = checked_latent_dim(source.latent_dim, format);
  place_latent(cache);
  place_rope(cache, format);
  place_scales(cache, source, format);

  cache.data.require_beside({&cache.scale, &cache.rope});
  cache.data.require_vector_alignment();
  cache.rope.require_vector_alignment();
  return cache;
}

}  // namespace lkv
