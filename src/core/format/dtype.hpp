// Element types: their names and sizes, and the sets of them that arguments take.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "latentkv/latentkv.h"

namespace lkv {

struct DtypeFacts {
  const char* name;
  int bytes;
};

// In the order of lkv_dtype.
inline constexpr auto kDtypes = std::to_array<DtypeFacts>({
    {"none", 0},           {"bfloat16", 2},         {"float16", 2},         {"float32", 4}, {"float8_e4m3fn", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1}, {"uint8", 1},           {"int32", 4},   {"int64", 8},
    {"float64", 8},        {"float8_e5m2", 1},      {"float8_e4m3fnuz", 1}, {"bool", 1},    {"int8", 1},
    {"int16", 2},          {"uint16", 2},           {"uint32", 4},          {"uint64", 8},
});
static_assert(kDtypes.size() == LKV_UINT64 + 1);

constexpr bool is_dtype(lkv_dtype dtype) { return dtype > LKV_ABSENT && dtype <= LKV_UINT64; }
constexpr const char* dtype_name(lkv_dtype dtype) { return is_dtype(dtype) ? kDtypes[dtype].name : "unknown"; }

class DtypeSet {
 public:
  constexpr DtypeSet(std::initializer_list<lkv_dtype> dtypes) {
    for (const lkv_dtype dtype : dtypes) add(dtype);
  }

  constexpr void add(lkv_dtype dtype) { bits_ |= 1U << dtype; }

  [[nodiscard]] constexpr bool has(lkv_dtype dtype) const { return is_dtype(dtype) && (bits_ >> dtype & 1U) != 0; }

  friend std::ostream& operator<<(std::ostream& stream, DtypeSet set) {
    const char* separator = "";
    for (lkv_dtype dtype = LKV_BFLOAT16; is_dtype(dtype); ++dtype) {
      if (!set.has(dtype)) continue;
      stream << separator << dtype_name(dtype);
      separator = " or ";
    }
    return stream;
  }

 private:
  uint32_t bits_ = 0;
};

inline constexpr DtypeSet kFloats{LKV_BFLOAT16, LKV_FLOAT16, LKV_FLOAT32};
inline constexpr DtypeSet kFloat32{LKV_FLOAT32};
inline constexpr DtypeSet kIntegers{LKV_INT32, LKV_INT64};

}  // namespace lkv
