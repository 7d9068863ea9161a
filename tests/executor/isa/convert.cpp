// Conversions. They share no code with the library's codecs, which they help to check.
#include <cmath>
#include <limits>

#include "isa/vector.hpp"

namespace lkv::executor {
namespace {

float from_bits(u32 bits) { return std::bit_cast<float>(bits); }

template <class Integer>
Integer truncate_and_saturate(double a) {
  using Limits = std::numeric_limits<Integer>;
  return a != a ? 0 : a <= Limits::min() ? Limits::min() : a >= Limits::max() ? Limits::max() : static_cast<Integer>(a);
}

u32 to_bf16(float a) {
  const u32 bits = std::bit_cast<u32>(a);
  return a != a ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
u32 to_f16(float a) { return std::bit_cast<u16>(static_cast<f16>(a)); }
u32 to_f16_toward_zero(float a) {
  const u32 nearest = to_f16(a);
  return nearest - (std::fabs(static_cast<float>(static_cast<f16>(a))) > std::fabs(a));
}

u32 bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
u32 f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
u64 f32_pair(float low, float high) { return std::bit_cast<u32>(low) | u64{std::bit_cast<u32>(high)} << 32; }

template <int ExponentBits, int MantissaBits, int Bias>
float small_float(u32 code) {
  constexpr int kMagnitudeBits = ExponentBits + MantissaBits;
  const u32 magnitude = code % (1 << kMagnitudeBits);
  const float normal = from_bits((magnitude << (23 - MantissaBits)) + ((127 - Bias) << 23));
  const float subnormal = static_cast<i32>(magnitude) * from_bits((128 - Bias - MantissaBits) << 23);
  const u32 sign = code >> kMagnitudeBits << 31;
  return from_bits(sign | std::bit_cast<u32>(magnitude >> MantissaBits == 0 ? subnormal : normal));
}

// Each reads the code in the lowest bits.
float from_e2m1(u32 code) { return small_float<2, 1, 1>(code); }
float from_e4m3fn(u32 code) { return (code & 0x7f) == 0x7f ? NAN : small_float<4, 3, 7>(code); }
float from_e4m3fnuz(u32 code) { return (code & 0xff) == 0x80 ? NAN : small_float<4, 3, 8>(code); }

// Only a scale's exponent counts. Nothing confirms what a card makes of the fields 0 and 255, so they are taken as
// e8m0 defines them.
float power_of(float scale) {
  const u32 exponent = std::bit_cast<u32>(scale) & 0x7f800000;
  return exponent == 0x7f800000 ? NAN : exponent == 0 ? 0x1p-127F : from_bits(exponent);
}

// op_sel picks a half or a byte of `codes`, whose two values are scaled and joined.
template <auto Join>
void add_scaled_pairs(Table& table, const char* type) {
  const auto fp8 = [](u32 codes, float scale, u32 half) {
    codes >>= half % 2 * 16;
    return Join(from_e4m3fn(codes) * power_of(scale), from_e4m3fn(codes >> 8) * power_of(scale));
  };
  const auto fp4 = [](u32 codes, float scale, u32 byte) {
    codes >>= byte % 4 * 8;
    return Join(from_e2m1(codes) * power_of(scale), from_e2m1(codes >> 4) * power_of(scale));
  };
  also_reads(vector(table, format("v_cvt_scalef32_pk_%s_fp8", type), fp8), kReadsOpSel);
  also_reads(vector(table, format("v_cvt_scalef32_pk_%s_fp4", type), fp4), kReadsOpSel);
}

// SDWA picks the byte or the half.
template <auto Widen>
void add_fp8(Table& table) {
  vector(table, "v_cvt_f32_fp8", [](u32 code) { return Widen(code); });
  vector(table, "v_cvt_pk_f32_fp8", [](u32 codes) { return f32_pair(Widen(codes), Widen(codes >> 8)); });
}

}  // namespace

void add_conversions(Table& table, Target target) {
  vector(table, "v_cvt_f32_i32", [](i32 a) -> float { return a; });
  vector(table, "v_cvt_f32_u32", [](u32 a) -> float { return a; });
  vector(table, "v_cvt_i32_f32", [](float a) { return truncate_and_saturate<i32>(a); });
  vector(table, "v_cvt_u32_f32", [](float a) { return truncate_and_saturate<u32>(a); });
  vector(table, "v_cvt_f32_ubyte0", [](u32 a) -> float { return a & 0xff; });
  vector(table, "v_cvt_f32_ubyte1", [](u32 a) -> float { return a >> 8 & 0xff; });
  vector(table, "v_cvt_f32_ubyte2", [](u32 a) -> float { return a >> 16 & 0xff; });
  vector(table, "v_cvt_f32_ubyte3", [](u32 a) -> float { return a >> 24; });
  vector(table, "v_cvt_f64_f32", [](float a) -> double { return a; });
  vector(table, "v_cvt_f32_f64", [](double a) -> float { return a; });
  vector(table, "v_cvt_f64_i32", [](i32 a) -> double { return a; });
  vector(table, "v_cvt_f64_u32", [](u32 a) -> double { return a; });
  vector(table, "v_cvt_f32_f16", [](f16 a) -> float { return a; });
  vector(table, "v_cvt_f16_f32", [](float a) -> f16 { return a; });
  vector(table, "v_cvt_f16_u16", [](u16 a) -> f16 { return a; });
  vector(table, "v_cvt_f16_i16", [](i16 a) -> f16 { return a; });
  vector(table, "v_cvt_f32_bf16", [](u16 a) { return from_bits(u32{a} << 16); });
  vector(table, "v_cvt_pk_bf16_f32", [](float a, float b) { return bf16_pair(a, b); });
  vector(table, "v_cvt_pk_f16_f32", [](float a, float b) { return f16_pair(a, b); });
  vector(table, "v_cvt_pkrtz_f16_f32",
         [](float a, float b) { return to_f16_toward_zero(a) | to_f16_toward_zero(b) << 16; });
  if (target == Target::kGfx950) {
    add_fp8<from_e4m3fn>(table);
  } else {
    add_fp8<from_e4m3fnuz>(table);
  }
  add_scaled_pairs<bf16_pair>(table, "bf16");
  add_scaled_pairs<f16_pair>(table, "f16");
  add_scaled_pairs<f32_pair>(table, "f32");
}

}  // namespace lkv::executor
