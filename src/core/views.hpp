// Checked views of the caller's memory. They are plain data, so a kernel takes them as arguments.
#pragma once

#include <cstdint>

#include "core/format/table.hpp"
#include "core/portable.hpp"
#include "latentkv/latentkv.h"

namespace lkv {

// The element type of a query, an output, or rows to append.
enum class Scalar : uint8_t {
  kBf16 = LKV_BFLOAT16,
  kFp16 = LKV_FLOAT16,
  kFp32 = LKV_FLOAT32,
  kE4m3 = LKV_FLOAT8_E4M3,
  kFnuz = LKV_FLOAT8_E4M3_FNUZ,
};

LKV_SHARED constexpr bool is_fp8(Scalar type) {
  return type == Scalar::kE4m3 || (kMayMeetFnuz && type == Scalar::kFnuz);
}

LKV_SHARED constexpr int bytes_of(Scalar type) {
  if (type == Scalar::kFp32) return 4;
  return is_fp8(type) ? 1 : 2;
}

// For a codec of 8 bits or more.
LKV_SHARED constexpr Scalar scalar_of(Codec codec) { return static_cast<Scalar>(codec); }

// An int32 or int64 array, which may be absent.
struct Indices {
  const void* data = nullptr;
  bool wide = false;
  bool given = false;  // an empty tensor may have no address

  LKV_SHARED explicit operator bool() const { return given; }
  LKV_SHARED int64_t operator[](int64_t i) const { return at<true>(i); }

  template <bool MayBeWide>
  [[nodiscard]] LKV_SHARED int64_t at(int64_t i) const {
    return MayBeWide && wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// A scale given by value, or one to be read where the call runs. A GPU can't refuse a scale of 0, so that reads as NaN.
struct Factor {
  const float* address = nullptr;
  float value = 1;

  [[nodiscard]] LKV_SHARED float stored() const { return address != nullptr ? *address : value; }
  [[nodiscard]] LKV_SHARED float get() const {
    if (address == nullptr) return value;
    return *address == 0 ? __builtin_nanf("") : *address;
  }
  LKV_SHARED static float checked(float stored) { return stored == 0 ? __builtin_nanf("") : stored; }
};

// One part of every row of a paged array. Strides count bytes.
struct Plane {
  uint8_t* base = nullptr;
  int64_t page_stride = 0;
  int64_t row_stride = 0;

  [[nodiscard]] LKV_SHARED uint8_t* row(int64_t page, int64_t offset) const {
    return base + page * page_stride + offset * row_stride;
  }

  // Whether each of its rows starts so many bytes into the other's.
  [[nodiscard]] LKV_HOST bool follows(const Plane& other, int64_t bytes) const {
    return base == other.base + bytes && page_stride == other.page_stride && row_stride == other.row_stride;
  }
};

// Every format is three planes: its two segments and its scales. Where they share a tensor, they point into it.
struct CacheView {
  Plane latent;
  Plane rope;           // unused where that segment is empty
  Plane scales;         // block scales, of any kind
  Factor tensor_scale;  // 1 in a format that has none
  int64_t pages = 0;
  int32_t page_size = 1;
  int32_t latent_dim = 0;
  int32_t rope_dim = 0;
  Format format = Format::kBf16;

  [[nodiscard]] LKV_SHARED int64_t slots() const { return pages * page_size; }
  [[nodiscard]] LKV_SHARED Widths widths() const { return {latent_dim, rope_dim}; }

  // Whether every row of one of its planes starts at a multiple of `bytes`.
  [[nodiscard]] LKV_HOST bool is_aligned(const Plane& plane, int64_t bytes) const {
    const int64_t strides = (pages > 1 ? plane.page_stride : 0) | (page_size > 1 ? plane.row_stride : 0);
    return (reinterpret_cast<intptr_t>(plane.base) | strides) % bytes == 0;
  }
};

// An array with a vector for each query token and head. Strides count bytes.
// Under qo_indptr, request_stride is 0 and `token` counts from the start of the batch; otherwise it counts within the
// request. QuerySpan gives the right one.
struct HeadRows {
  uint8_t* base = nullptr;
  int64_t request_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] LKV_SHARED uint8_t* row(int64_t request, int64_t token, int64_t head) const {
    return base + request * request_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace lkv
