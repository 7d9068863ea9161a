// Bit operations that the scalar and the vector units share.
#pragma once

#include <bit>

#include "machine/basics.hpp"

namespace lkv::executor {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// `width` bits from `offset` on, extended as T is. A field may reach past the top.
template <class T>
T bit_field(T value, u32 offset, u32 width) {
  const T shifted = value >> offset % kBits<T>;
  if (width == 0 || width >= kBits<T>) return width == 0 ? 0 : shifted;
  return static_cast<T>(shifted << (kBits<T> - width)) >> (kBits<T> - width);
}

template <class T>
T bit_mask(u32 width, u32 offset) {
  return ((T{1} << width % kBits<T>)-1) << offset % kBits<T>;
}

template <class T>
T reverse_bits(T value) {
  T reversed = 0;
  for (u32 i = 0; i < kBits<T>; ++i) reversed = reversed << 1 | (value >> i & 1);
  return reversed;
}

// These give -1 where there is no such bit.
template <class T>
i32 lowest_one(T value) {
  return value == 0 ? -1 : std::countr_zero(value);
}
template <class T>
i32 zeros_above_highest_one(T value) {
  return value == 0 ? -1 : std::countl_zero(value);
}
inline i32 leading_sign_bits(i32 value) { return zeros_above_highest_one<u32>(value ^ value >> 31); }

}  // namespace lkv::executor
