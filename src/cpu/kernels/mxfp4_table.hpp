// Every MXFP4 value is exact in bf16, so a table lookup both decodes and scales.
#pragma once

#include "cpu/routines.hpp"

namespace lkv::cpu {

// The bf16 bits of code * 2^(scale - 127).
constexpr uint16_t mxfp4_as_bf16(int code, int scale) {
  if (scale == kE8m0Nan) return kNanBits >> 16;
  const int sign = (code & 8) << 12;
  const int magnitude = code & 7;
  if (magnitude == 0) return static_cast<uint16_t>(sign);
  const int exponent = scale + magnitude / 2 - 1;
  const int fraction = magnitude > 1 ? (magnitude & 1) << 6 : 0;
  if (exponent <= 0) return static_cast<uint16_t>(sign | ((0x80 | fraction) >> (1 - exponent)));
  return static_cast<uint16_t>(sign | min<int>((exponent << 7) | fraction, kInfinityBits >> 16));
}

// For each scale, the 16 values as words, and as low and high bytes.
struct alignas(kCacheLine) Mxfp4Values {
  uint16_t words[16];
  uint8_t low[16];
  uint8_t high[16];
};

struct Mxfp4Table {
  Mxfp4Values by_scale[256];
};

inline constexpr Mxfp4Table kMxfp4Table = [] {
  Mxfp4Table table{};
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const uint16_t word = mxfp4_as_bf16(code, scale);
      table.by_scale[scale].words[code] = word;
      table.by_scale[scale].low[code] = static_cast<uint8_t>(word);
      table.by_scale[scale].high[code] = static_cast<uint8_t>(word >> 8);
    }
  }
  return table;
}();

}  // namespace lkv::cpu
