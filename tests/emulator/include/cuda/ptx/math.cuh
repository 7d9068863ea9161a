// Stands in for src/cuda/ptx/math.cuh.
#pragma once

#include <cmath>

#include "core/format/codec.hpp"
#include "emulator/machine.hpp"

namespace lkv::ptx {

namespace host {

inline float flushed(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

// Rounds to odd, after which rounding to 16 bits gives what rounding once would.
inline float narrowed(double x) {
  const auto near = static_cast<float>(x);
  if (near == x || std::isnan(x)) return near;
  return bits_as<float>((bits_as<uint32_t>(near) - (std::fabs(near) > std::fabs(x) ? 1 : 0)) | 1);
}

// A bf16 term can be too small to change even a double sum, and still break a tie.
inline float fma(float a, float b, float c) {
  const double product = double{a} * b;
  const double sum = product + c;
  const double lost = std::fabs(product) > std::fabs(c) ? c - (sum - product) : product - (sum - c);
  return narrowed(std::isfinite(sum) && lost != 0 ? std::nextafter(sum, std::copysign(INFINITY, lost)) : sum);
}

}  // namespace host

inline uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i;
    const uint32_t byte = (bytes >> 8 * (nibble & 7)) & 0xff;
    result |= ((nibble & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }

inline float ex2(float x) { return host::flushed(std::exp2(x)); }
inline float lg2(float x) { return std::log2(host::flushed(x)); }
inline float rcp(float x) { return host::flushed(1 / host::flushed(x)); }

#define LKV_PACKED_TYPE(NAME, ENCODE, DECODE)                                                                      \
  inline uint32_t NAME##_from_floats(float low, float high) { return ENCODE(low) | uint32_t{ENCODE(high)} << 16; } \
  inline float2 floats_from_##NAME(uint32_t x) {                                                                   \
    return {DECODE(static_cast<uint16_t>(x)), DECODE(static_cast<uint16_t>(x >> 16))};                             \
  }                                                                                                                \
  inline uint32_t fma_##NAME(uint32_t a, uint32_t b, uint32_t c) {                                                 \
    const float2 x = floats_from_##NAME(a), y = floats_from_##NAME(b), z = floats_from_##NAME(c);                  \
    return NAME##_from_floats(host::fma(x.x, y.x, z.x), host::fma(x.y, y.y, z.y));                                 \
  }                                                                                                                \
  inline uint32_t mul_##NAME(uint32_t a, uint32_t b) { return fma_##NAME(a, b, 0x80008000U); }
LKV_PACKED_TYPE(f16x2, to_fp16, from_fp16)
LKV_PACKED_TYPE(bf16x2, to_bf16, from_bf16)
inline uint32_t upper_f16(uint32_t x) { return (x >> 16 & 0x7fff) * 0x10001; }
#undef LKV_PACKED_TYPE

inline uint32_t e4m3x2_from_floats(float low, float high) { return to_e4m3(low) | uint32_t{to_e4m3(high)} << 8; }

inline bool converts_e4m3() { return emulator::capability() >= 89; }

inline uint32_t f16x2_from_e4m3x2(uint32_t x) {
  static const std::array<uint16_t, 256> table = [] {
    std::array<uint16_t, 256> halves{};
    for (int code = 0; code < 256; ++code) halves[code] = to_fp16(from_e4m3(static_cast<uint8_t>(code)));
    return halves;
  }();
  return table[x & 0xff] | uint32_t{table[(x >> 8) & 0xff]} << 16;
}
inline uint2 f16x4_from_e4m3x4(uint32_t x) { return {f16x2_from_e4m3x2(x), f16x2_from_e4m3x2(x >> 16)}; }

}  // namespace lkv::ptx
