// The scalar codecs, against the formats' definitions written out in float64.
#include "core/format/codec.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "cpu/kernels/mxfp4_table.hpp"

namespace lkv {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <auto To>
uint32_t encode(float value) {
  return To(value);
}

template <auto From>
float decode(uint32_t code) {
  return From(code);
}

struct SmallFloat {
  const char* name;
  int mantissa_bits;
  int bias;
  uint32_t largest;  // the code of the largest finite value
  uint32_t sign;
  uint32_t (*encode)(float);
  float (*decode)(uint32_t);

  [[nodiscard]] double value(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }
};

class Codec : public testing::TestWithParam<SmallFloat> {};
INSTANTIATE_TEST_SUITE_P(Types, Codec,
                         testing::Values(SmallFloat{"bf16", 7, 127, 0x7F7F, 0x8000, encode<to_bf16>, decode<from_bf16>},
                                         SmallFloat{"fp16", 10, 15, 0x7BFF, 0x8000, encode<to_fp16>, decode<from_fp16>},
                                         SmallFloat{"e4m3", 3, 7, 0x7E, 0x80, encode<to_e4m3>, decode<from_e4m3>},
                                         SmallFloat{"e2m1", 1, 1, 7, 8, encode<to_e2m1>, decode<from_e2m1>}),
                         [](const auto& type) { return type.param.name; });

TEST_P(Codec, EveryFiniteCodeMakesTheRoundTrip) {
  const SmallFloat& type = GetParam();
  for (uint32_t code = 0; code <= type.largest; ++code) {
    ASSERT_EQ(type.decode(code), type.value(code)) << code;
    ASSERT_EQ(type.decode(code | type.sign), -type.value(code)) << code;
    ASSERT_EQ(type.encode(type.decode(code)), code);
    ASSERT_EQ(type.encode(type.decode(code | type.sign)), code | type.sign);
  }
}

TEST_P(Codec, RoundsToNearestAndTiesToEven) {
  const SmallFloat& type = GetParam();
  for (uint32_t code = 0; code < type.largest; ++code) {
    const auto tie = static_cast<float>((type.value(code) + type.value(code + 1)) / 2);
    ASSERT_EQ(type.encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(type.encode(tie), code + code % 2);
    ASSERT_EQ(type.encode(-tie), (code + code % 2) | type.sign);
    ASSERT_EQ(type.encode(std::nextafter(tie, kInfinity)), code + 1);
  }
}

// It has no -0, so it doesn't fit the tests above.
TEST(Fnuz, EveryCodeAndTieFollowsTheDefinition) {
  const SmallFloat type{"fnuz", 3, 8, 0x7F, 0x80, encode<to_fnuz>, decode<from_fnuz>};
  const auto negated = [](uint32_t code) { return code == 0 ? 0 : code | 0x80; };
  for (uint32_t code = 0; code <= type.largest; ++code) {
    ASSERT_EQ(type.decode(code), type.value(code)) << code;
    ASSERT_EQ(type.decode(negated(code)), -type.value(code)) << code;
    const auto tie = static_cast<float>((type.value(code) + type.value(code + 1)) / 2);
    const uint32_t even = min(code + code % 2, type.largest);
    ASSERT_EQ(type.encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(type.encode(tie), even);
    ASSERT_EQ(type.encode(-tie), negated(even));
    ASSERT_EQ(type.encode(std::nextafter(tie, kInfinity)), min(code + 1, type.largest));
  }
  EXPECT_EQ(to_fnuz(-kInfinity), 0xFF);
  EXPECT_EQ(to_fnuz(kNan), 0x80);
  EXPECT_TRUE(std::isnan(from_fnuz(0x80)));
}

TEST(CodecLimits, SixteenBitTypesOverflowAndSmallerOnesSaturate) {
  EXPECT_EQ(to_fp16(65519.996F), 0x7BFF);
  EXPECT_EQ(to_fp16(65520), 0x7C00);
  EXPECT_EQ(from_fp16(to_fp16(-kInfinity)), -kInfinity);
  EXPECT_EQ(from_bf16(to_bf16(std::numeric_limits<float>::max())), kInfinity);
  EXPECT_EQ(to_e4m3(465), 0x7E);
  EXPECT_EQ(to_e4m3(-kInfinity), 0xFE);
  EXPECT_EQ(to_e2m1(7), 7);
  EXPECT_EQ(to_e2m1(-kInfinity), 15);
}

TEST(CodecLimits, NanStaysNan) {
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    const auto nan = bits_as<float>(bits);
    EXPECT_EQ(to_bf16(nan), kNan16);
    EXPECT_EQ(to_fp16(nan), kNan16);
    EXPECT_EQ(to_e4m3(nan), kE4m3Nan);
    EXPECT_EQ(mxfp4_scale(magnitude_bits(nan)), kE8m0Nan);
  }
  EXPECT_EQ(to_mxfp4(3, kE8m0Nan), 0);
  for (const float value :
       {from_bf16(kNan16), from_fp16(0xFC01), from_e4m3(0x7F), from_e4m3(0xFF), from_mxfp4(0, 255)}) {
    EXPECT_TRUE(std::isnan(value));
  }
}

TEST(Scales, Mxfp4StepsUpAtOneAndThreeQuarters) {
  const auto scale_of = [](float largest) { return int{mxfp4_scale(magnitude_bits(largest))}; };
  for (int exponent = -125; exponent <= 127; ++exponent) {
    const float step = std::ldexp(1.75F, exponent);
    ASSERT_EQ(scale_of(std::ldexp(1.0F, exponent)), exponent + 125);
    ASSERT_EQ(scale_of(std::nextafter(step, 0.0F)), exponent + 125);
    ASSERT_EQ(scale_of(-step), exponent + 126);
  }
  EXPECT_EQ(scale_of(0), 0);
  EXPECT_EQ(scale_of(0x1p-127F), 0);
  EXPECT_EQ(from_mxfp4(to_mxfp4(0x1p-128F, 0), 0), 0x1p-128F);
  EXPECT_EQ(scale_of(kInfinity), 253);
  EXPECT_EQ(from_mxfp4(to_mxfp4(-kInfinity, 253), 253), -kInfinity);
}

TEST(Scales, DsMlaTakesTheLeastPowerOfTwoThatFits) {
  const auto scale_of = [](float largest) { return ds_mla_scale(finite_magnitude_bits(largest)); };
  for (int exponent = -126; exponent <= 119; ++exponent) {
    const float fits = std::ldexp(kE4m3Max, exponent);
    ASSERT_EQ(scale_of(fits), std::ldexp(1.0F, exponent));
    ASSERT_EQ(scale_of(std::nextafter(fits, kInfinity)), std::ldexp(2.0F, exponent));
  }
  for (const float nothing : {0.0F, 0x1p-140F, kInfinity, kNan}) EXPECT_EQ(scale_of(nothing), 0x1p-126F);
}

TEST(Scales, AnFp8TensorScaleIsNeverZeroOrSubnormal) {
  const uint32_t highest = magnitude_bits(-896);
  EXPECT_EQ(fp8_tensor_scale(highest, highest), 32);
  EXPECT_EQ(fp8_tensor_scale(highest, magnitude_bits(0.5F)), 8);
  EXPECT_EQ(fp8_tensor_scale(highest, 1), 2);
  EXPECT_EQ(fp8_tensor_scale(0, kInfinityBits), 1);
  EXPECT_EQ(fp8_tensor_scale(1, 1), 0x1p-126F);
}

TEST(Mxfp4, EveryCodeAndScaleDecodesExactly) {
  constexpr double kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int scale = 0; scale < 255; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const double exact = std::ldexp(kValues[code % 8], scale - 127);
      const float wanted = (exact >= 0x1p128 ? kInfinity : static_cast<float>(exact)) * (code < 8 ? 1.0F : -1.0F);
      ASSERT_EQ(bits_as<uint32_t>(from_mxfp4(code, scale)), bits_as<uint32_t>(wanted)) << code << ", " << scale;
      ASSERT_EQ(uint32_t{cpu::mxfp4_as_bf16(code, scale)} << 16, bits_as<uint32_t>(wanted)) << code << ", " << scale;
    }
  }
}

}  // namespace
}  // namespace lkv
