// Floating-point arithmetic, in IEEE mode. What a card gets to within an ulp, such as v_exp_f32, is rounded exactly
// here.
#include <cfloat>
#include <cmath>

#include "isa/vector.hpp"

namespace lkv::executor {
namespace {

u32 bits(float a) { return std::bit_cast<u32>(a); }
int exponent_field(float a) { return bits(a) >> 23 & 0xff; }
bool is_signalling(float a) { return a != a && (bits(a) & 0x400000) == 0; }
float flushed(float a) { return std::fabs(a) < FLT_MIN ? std::copysign(0.0F, a) : a; }

// A quiet NaN loses to any number, a signalling one wins, and -0 is less than +0.
float min_number(float a, float b) {
  if (is_signalling(a) || is_signalling(b)) return a + b;
  return a == b ? std::bit_cast<float>(bits(a) | bits(b)) : a < b || b != b ? a : b;
}
float max_number(float a, float b) { return -min_number(-a, -b); }

// Any NaN wins.
float minimum(float a, float b) { return a != a || b != b ? a + b : min_number(a, b); }
float maximum(float a, float b) { return -minimum(-a, -b); }

float median(float a, float b, float c) {
  if (a != a || b != b || c != c) return min_number(min_number(a, b), c);
  return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

// Division is v_div_scale of both terms, Newton's steps, v_div_fmas and v_div_fixup. The flag says that only one term
// was scaled, so that v_div_fmas must undo it.
Flagged<float> scale_for_division(float term, float denominator, float numerator) {
  if (numerator == 0 || denominator == 0) return {NAN, false};
  const auto scaled_if = [&](bool chosen, float factor) { return chosen ? term * factor : term; };
  const bool tiny_reciprocal = std::fabs(1.0 / denominator) < FLT_MIN;
  const bool tiny_quotient = std::fabs(double{numerator} / denominator) < FLT_MIN;
  if (exponent_field(numerator) - exponent_field(denominator) >= 96)
    return {scaled_if(term == denominator, 0x1p64F), true};
  if (exponent_field(denominator) == 0) return {term * 0x1p64F, false};
  if (tiny_reciprocal) return {scaled_if(!tiny_quotient || term == denominator, 0x1p-64F), tiny_quotient};
  if (tiny_quotient) return {scaled_if(term == numerator, 0x1p64F), true};
  return {scaled_if(exponent_field(numerator) <= 23, 0x1p64F), false};
}

float finish_division(float a, float b, float quotient, bool rescale) {
  if (!rescale) return std::fma(a, b, quotient);
  return std::fma(double{a}, b, quotient) * (exponent_field(quotient) > 127 ? 0x1p64 : 0x1p-64);
}

float fix_up_division(float quotient, float denominator, float numerator) {
  const auto is_special = [](float a) { return a == 0 || !std::isfinite(a); };
  const float exact = numerator / denominator;
  if (is_special(numerator) || is_special(denominator) || is_special(exact)) return exact;
  return std::copysign(quotient, exact);
}

void add_single(Table& table) {
  vector(table, "v_add_f32", [](float a, float b) { return a + b; });
  vector(table, "v_sub_f32", [](float a, float b) { return a - b; });
  vector(table, "v_subrev_f32", [](float a, float b) { return b - a; });
  vector(table, "v_mul_f32", [](float a, float b) { return a * b; });
  vector(table, "v_fma_f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  add_alias(table, "v_fmamk_f32", "v_fma_f32");
  add_alias(table, "v_fmaak_f32", "v_fma_f32");
  also_reads(add_alias(table, "v_fmac_f32", "v_fma_f32"), kReadsDestination);
  vector(table, "v_min_f32", [](float a, float b) { return min_number(a, b); });
  vector(table, "v_max_f32", [](float a, float b) { return max_number(a, b); });
  vector(table, "v_min3_f32", [](float a, float b, float c) { return min_number(min_number(a, b), c); });
  vector(table, "v_max3_f32", [](float a, float b, float c) { return max_number(max_number(a, b), c); });
  vector(table, "v_med3_f32", [](float a, float b, float c) { return median(a, b, c); });
  vector(table, "v_minimum3_f32", [](float a, float b, float c) { return minimum(minimum(a, b), c); });
  vector(table, "v_maximum3_f32", [](float a, float b, float c) { return maximum(maximum(a, b), c); });
  vector(table, "v_floor_f32", [](float a) { return std::floor(a); });
  vector(table, "v_ceil_f32", [](float a) { return std::ceil(a); });
  vector(table, "v_trunc_f32", [](float a) { return std::trunc(a); });
  vector(table, "v_rndne_f32", [](float a) { return std::nearbyint(a); });
  vector(table, "v_ldexp_f32", [](float a, i32 n) { return std::ldexp(a, n); });
  vector(table, "v_frexp_mant_f32", [](float a) {
    int exponent = 0;
    return std::frexp(a, &exponent);
  });
  vector(table, "v_frexp_exp_i32_f32", [](float a) { return std::isfinite(a) && a != 0 ? std::ilogb(a) + 1 : 0; });

  // These take subnormal sources as zero, and give no subnormal results, whatever the mode.
  vector(table, "v_exp_f32", [](float a) { return flushed(std::exp2(a)); });
  vector(table, "v_log_f32", [](float a) { return std::log2(flushed(a)); });
  vector(table, "v_sqrt_f32", [](float a) { return std::sqrt(flushed(a)); });
  vector(table, "v_rsq_f32", [](float a) -> float { return 1 / std::sqrt(double{flushed(a)}); });
  vector(table, "v_rcp_f32", [](float a) { return flushed(1 / flushed(a)); });
  add_alias(table, "v_rcp_iflag_f32", "v_rcp_f32");

  vector(table, "v_div_scale_f32", [](float a, float b, float c) { return scale_for_division(a, b, c); });
  also_reads(
      vector(table, "v_div_fmas_f32", [](float a, float b, float c, bool d) { return finish_division(a, b, c, d); }),
      kReadsVcc);
  vector(table, "v_div_fixup_f32", [](float a, float b, float c) { return fix_up_division(a, b, c); });
}

void add_half(Table& table) {
  vector(table, "v_add_f16", [](f16 a, f16 b) -> f16 { return a + b; });
  vector(table, "v_sub_f16", [](f16 a, f16 b) -> f16 { return a - b; });
  vector(table, "v_subrev_f16", [](f16 a, f16 b) -> f16 { return b - a; });
  vector(table, "v_mul_f16", [](f16 a, f16 b) -> f16 { return a * b; });
  vector(table, "v_min_f16", [](f16 a, f16 b) -> f16 { return min_number(a, b); });
  vector(table, "v_max_f16", [](f16 a, f16 b) -> f16 { return max_number(a, b); });
  picks_halves(vector(table, "v_fma_f16", [](f16 a, f16 b, f16 c) -> f16 { return __builtin_fma(a, b, c); }));
  picks_halves(vector(table, "v_pack_b32_f16",
                      [](f16 a, f16 b) { return std::bit_cast<u16>(a) | u32{std::bit_cast<u16>(b)} << 16; }));
}

void add_double(Table& table) {
  vector(table, "v_add_f64", [](double a, double b) { return a + b; });
  vector(table, "v_mul_f64", [](double a, double b) { return a * b; });
  vector(table, "v_fma_f64", [](double a, double b, double c) { return std::fma(a, b, c); });
  also_reads(add_alias(table, "v_fmac_f64", "v_fma_f64"), kReadsDestination);
  vector(table, "v_ldexp_f64", [](double a, i32 n) { return std::ldexp(a, n); });
}

}  // namespace

void add_float(Table& table) {
  add_single(table);
  add_half(table);
  add_double(table);
}

}  // namespace lkv::executor
