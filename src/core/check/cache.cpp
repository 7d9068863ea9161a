// What each format asks of a cache's tensors.
#include <algorithm>
#include <numeric>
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
const FormatRow& infer_format(const lkv_cache& cache, const CacheNames& names) {
  if (cache.data.dtype == LKV_ABSENT) return kFormats.front();  // refused later, as under any format
  if (cache.data.dtype == LKV_UINT8) {
    fail(LKV_ERROR_VALUE, names.format, " is missing, and uint8 data does not tell it; it must be ",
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
    fail(LKV_ERROR_TYPE, names.data, " has dtype ", dtype_name(cache.data.dtype), "; it must be ", allowed);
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
  const int step = format.width_step(segment);
  if (width < 0 || width > kMaxWidth || width % step != 0) {
    fail(LKV_ERROR_VALUE, name, " is ", width, "; in ", format.name, " it must be a multiple of ", step, ", at most ",
         kMaxWidth);
  }
  return width;
}

void require_own_width(const char* name, int32_t given, int32_t own, const FormatRow& format) {
  if (given == own) return;
  fail(LKV_ERROR_VALUE, name, " is ", given, "; in ", format.name, " it must be ", own, ", since its rows are ",
       format.fixed.latent, " + ", format.fixed.rope);
}

int32_t checked_latent_dim(const char* name, int32_t given, const FormatRow& format) {
  if (!format.has_fixed_widths())
    return checked_width(name, given == 0 ? kDefaultLatentDim : given, format.latent, format);
  if (given != 0) require_own_width(name, given, format.fixed.latent, format);
  return format.fixed.latent;
}

int64_t code_bytes(const FormatRow& format, Widths widths) {
  const Widths stored = format.stored(widths);
  return format.latent.code_bytes(stored.latent) + format.rope.code_bytes(stored.rope);
}

bool takes_scale_tensor(const FormatRow& format) {
  const ScalePlace place = format.blocks.place;
  return format.latent.has_block_scales() &&
         (place == ScalePlace::kOwnTensor || place == ScalePlace::kAfterRowOrOwnTensor);
}

class CacheCheck {
 public:
  CacheCheck(const lkv_cache& given, const FormatRow& format, const CacheNames& names, CheckedCache& cache)
      : given_(given), format_(format), names_(names), cache_(cache), view_(cache.view) {}

  void run() {
    cache_.data.require_given();
    view_.format = format_.format;
    view_.latent_dim = checked_latent_dim(names_.latent_dim, given_.latent_dim, format_);
    place_latent();
    if (format_.has_fixed_widths()) {
      place_fixed_row();
    } else {
      place_rope();
    }
    place_scales();

    cache_.data.require_beside({&cache_.scale, &cache_.rope});
    // An odd number of such tokens makes a page that is no whole number of vectors.
    const bool is_split = format_.blocks.place == ScalePlace::kAfterPage;
    cache_.data.require_vector_alignment(is_split ? std::gcd(cache_.data.width(), kVectorBytes) : kVectorBytes);
    cache_.rope.require_vector_alignment();
  }

 private:
  [[nodiscard]] bool has_scale() const { return given_.scale.dtype != LKV_ABSENT || given_.scale_value != 0; }

  void place_latent() {
    const PagedRows rows(cache_.data);
    if (rows.page_size < 1 || rows.page_size > kMaxLength) {
      fail(LKV_ERROR_VALUE, names_.data, " has shape ", cache_.data.shape(), "; its page_size must be 1 to ",
           kMaxLength);
    }
    view_.latent = rows.plane;
    view_.pages = rows.pages;
    view_.page_size = static_cast<int32_t>(rows.page_size);
  }

  // The rope part is what follows the latent part and its scales in a row of `data`, or else a row of `rope`.
  void place_rope() {
    const Argument& data = cache_.data;
    const Argument& rope = cache_.rope;
    int64_t latent_bytes = format_.latent.code_bytes(view_.latent_dim);
    if (format_.blocks.place == ScalePlace::kAfterLatent) {
      view_.scales = shifted(view_.latent, latent_bytes);
      latent_bytes += format_.scale_bytes({view_.latent_dim, 0});
    }
    int64_t rope_bytes = data.width() * data.element_bytes() - latent_bytes;
    if (rope_bytes < 0 || (rope && rope_bytes != 0)) {
      fail(LKV_ERROR_VALUE, names_.data, " has shape ", data.shape(), "; in ", format_.name, " with latent_dim ",
           view_.latent_dim, " its last axis must be ", rope ? "" : "at least ", latent_bytes / data.element_bytes(),
           rope ? text(", since ", names_.rope, " is given") : "");
    }

    view_.rope = shifted(view_.latent, latent_bytes);
    if (rope) {
      const PagedRows rows(rope);
      if (rows.pages != view_.pages || rows.page_size != view_.page_size) {
        fail(LKV_ERROR_VALUE, names_.rope, " has shape ", rope.shape(), "; it must have ", names_.data, "'s ",
             view_.pages, " pages of ", view_.page_size);
      }
      view_.rope = rows.plane;
      rope_bytes = rope.width() * rope.element_bytes();
    } else if (format_.rope_place == RopePlace::kOwnTensor) {
      fail(LKV_ERROR_VALUE, names_.rope, " is missing; ", format_.name, " keeps its rope part there, in ",
           dtypes_of(format_.rope));
    }

    const int64_t step_bytes = format_.rope.code_bytes(kWidthStep);
    if (rope_bytes % step_bytes != 0 || rope_bytes / step_bytes * kWidthStep > kMaxWidth) {
      const Argument& holder = rope ? rope : data;
      fail(LKV_ERROR_VALUE, holder.name(), " has shape ", holder.shape(), ", which in ", format_.name,
           " with latent_dim ", view_.latent_dim, " gives ", static_cast<double>(rope_bytes) * 8 / format_.rope.bits(),
           " rope values; they must be a multiple of ", kWidthStep, ", at most ", kMaxWidth);
    }
    view_.rope_dim = static_cast<int32_t>(rope_bytes / step_bytes * kWidthStep);
  }

  // A format of fixed widths has one size of row, or two where its scales may be a tensor of their own.
  void place_fixed_row() {
    if (cache_.rope)
      fail(LKV_ERROR_VALUE, names_.rope, " is given, but ", format_.name, " has all of a row in its data");
    view_.rope_dim = format_.fixed.rope;
    const int64_t codes = code_bytes(format_, format_.fixed);
    const int64_t scales = format_.scale_bytes(format_.fixed);
    const bool may_be_apart = takes_scale_tensor(format_);
    if (cache_.data.width() != (may_be_apart && has_scale() ? codes : codes + scales)) {
      fail(LKV_ERROR_VALUE, names_.data, " has shape ", cache_.data.shape(), "; in ", format_.name,
           " its last axis must be ", codes + scales,
           may_be_apart ? text(" without ", names_.scale, ", or ", codes, " with it") : "");
    }
    view_.scales = shifted(view_.latent, codes);
    if (format_.blocks.place == ScalePlace::kAfterPage) split_pages(codes, scales);
    view_.rope = shifted(view_.latent, format_.latent.code_bytes(format_.stored(format_.fixed).latent));
  }

  // A row of `data` is then no token's: only whole pages mean anything.
  void split_pages(int64_t codes, int64_t scales) {
    if (view_.page_size > 1 && view_.pages > 0 && view_.latent.row_stride != codes + scales) {
      fail(LKV_ERROR_VALUE, names_.data, " has a stride of ", view_.latent.row_stride, " bytes within a page; in ",
           format_.name, " it must be ", codes + scales, ", since a page holds all its codes and then all its scales");
    }
    view_.scales = shifted(view_.latent, codes * view_.page_size);
    view_.scales.row_stride = scales;
    view_.latent.row_stride = codes;
  }

  void place_scales() {
    if (format_.has_tensor_scale()) {
      cache_.scale = Argument({names_.scale}, given_.scale, kFloat32);
      view_.tensor_scale = check_factor(cache_.scale, given_.scale_value);
    } else if (!takes_scale_tensor(format_)) {
      if (!has_scale()) return;
      fail(LKV_ERROR_VALUE, names_.scale, " is given, but ", format_.name, " takes none; it is for ",
           format_names([](const FormatRow& row) { return row.has_tensor_scale() || takes_scale_tensor(row); }));
    } else if (has_scale() || format_.blocks.place == ScalePlace::kOwnTensor) {
      place_scale_tensor();
    }
  }

  void place_scale_tensor() {
    if (given_.scale_value != 0) {
      fail(LKV_ERROR_VALUE, names_.scale, " is ", given_.scale_value, "; ", format_.name,
           " takes a tensor of block scales");
    }
    const lkv_dtype own = format_.latent.scale == ScaleKind::kE4m3Blocks ? LKV_FLOAT8_E4M3 : LKV_FLOAT8_E8M0;
    const Argument& scale = cache_.scale = Argument({names_.scale}, given_.scale, {own, LKV_UINT8});
    scale.require_given();
    const PagedRows rows(scale);
    const int64_t blocks = format_.scale_bytes(view_.widths());
    const bool paged_alike = rows.page_size == view_.page_size && rows.pages >= view_.pages;
    const bool row_a_slot = rows.page_size == 1 && rows.pages >= view_.slots();
    if (scale.width() < blocks || (!paged_alike && !row_a_slot)) {
      fail(LKV_ERROR_VALUE, names_.scale, " has shape ", scale.shape(), "; it must be [", view_.slots(), " or more, ",
           blocks, " or more] or [", view_.pages, ", ", view_.page_size, ", ", blocks, " or more]");
    }
    view_.scales = rows.plane;
    if (!paged_alike && view_.pages != 0) view_.scales.page_stride = rows.plane.row_stride * view_.page_size;
  }

  const lkv_cache& given_;
  const FormatRow& format_;
  const CacheNames& names_;
  CheckedCache& cache_;
  CacheView& view_;
};

}  // namespace

lkv_format_info describe_format(lkv_format number, int32_t latent_dim, int32_t rope_dim) {
  const FormatRow& format = checked_format("format", number);
  if (format.has_fixed_widths() && latent_dim == 0) rope_dim = format.fixed.rope;
  const Widths widths{checked_latent_dim("latent_dim", latent_dim, format), rope_dim};
  if (format.has_fixed_widths()) require_own_width("rope_dim", rope_dim, format.fixed.rope, format);
  checked_width("rope_dim", rope_dim, format.rope, format);
  lkv_format_info info{};
  info.name = format.name;
  info.scale_bytes = format.tensor_scale_bytes(widths.latent, widths.rope);
  if (format.rope_place == RopePlace::kOwnTensor) {
    info.rope_bytes = format.rope.code_bytes(rope_dim);
    info.rope_dtype = static_cast<lkv_dtype>(format.rope.codec);
  }
  info.data_bytes = code_bytes(format, widths) + format.scale_bytes(widths) - info.scale_bytes - info.rope_bytes;
  // Frameworks can do little with a dtype of packed pairs, and a row of mixed parts has no dtype.
  info.data_dtype = format.latent.has_block_scales() ? LKV_UINT8 : static_cast<lkv_dtype>(format.latent.codec);
  if (info.scale_bytes > 0) info.scale_dtype = LKV_UINT8;
  if (format.has_tensor_scale()) info.scale_dtype = LKV_FLOAT32;
  info.latent_dim = widths.latent;
  info.rope_dim = widths.rope;
  info.has_fixed_widths = format.has_fixed_widths() ? 1 : 0;
  info.holds_index_keys = format.holds_index_keys ? 1 : 0;
  return info;
}

CheckedCache check_cache(const lkv_cache* given, const CacheNames& names) {
  const lkv_cache& source = checked_struct(names.cache, given);
  const FormatRow& format =
      source.format == LKV_FORMAT_INFER ? infer_format(source, names) : checked_format(names.format, source.format);
  CheckedCache cache{.view = {},
                     .data = Argument({names.data}, source.data, dtypes_of(format.latent)),
                     .scale = {},
                     .rope = Argument({names.rope}, source.rope, dtypes_of(format.rope))};
  CacheCheck(source, format, names, cache).run();
  return cache;
}

void require_contents(const CheckedCache& cache, bool index_keys) {
  const FormatRow& format = format_row(cache.view.format);
  if (format.holds_index_keys == index_keys) return;
  fail(LKV_ERROR_VALUE, cache.data.name(), " is in ", format.name, ", which holds ",
       index_keys ? "rows to attend" : "index keys", "; this call takes ",
       format_names([&](const FormatRow& row) { return row.holds_index_keys == index_keys; }));
}

}  // namespace lkv
