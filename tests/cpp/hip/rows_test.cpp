// AMD's append, dequantize, fp8_scale and merge against the CPU's, on the same jobs.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>
#include <vector>

#include "core/check/check.hpp"
#include "latentkv/latentkv.hpp"

namespace lkv {
namespace {

using Bytes = std::vector<uint8_t>;
using latentkv::tensor;

constexpr std::array kSourceTypes = {Scalar::kBf16, Scalar::kFp16, Scalar::kFp32};
constexpr int64_t kRows = 140;  // more than the stand-in's device takes at once

lkv_dtype dtype_of(Scalar type) { return static_cast<lkv_dtype>(type); }

Bytes encode(const std::vector<float>& values, Scalar type) {
  Bytes bytes(values.size() * bytes_of(type));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t code = type == Scalar::kBf16 ? to_bf16(values[i]) : to_fp16(values[i]);
    const void* from = type == Scalar::kFp32 ? static_cast<const void*>(&values[i]) : &code;
    std::memcpy(&bytes[i * bytes_of(type)], from, bytes_of(type));
  }
  return bytes;
}

// Rows of every magnitude, with short mantissas for ties, and now and then a special value.
Bytes hard_rows(int64_t width, Scalar type) {
  constexpr std::array kSpecial = {0.0F, -0.0F, INFINITY, -INFINITY, NAN, -NAN, 0x1p-149F};
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::vector<float> values(kRows * width);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int row = static_cast<int>(i / width);
    const int exponent = row % 2 == 0 ? 2 * row - 158 : -static_cast<int>(random() % 16);
    const float value = std::ldexp(static_cast<float>(random() % 4097) - 2048, exponent);
    values[i] = row % 3 == 0 && random() % 100 == 0 ? kSpecial[random() % kSpecial.size()] : value;
  }
  return encode(values, type);
}

struct OwnCache {
  OwnCache(const FormatRow& format, int32_t latent_dim, int32_t rope_dim) {
    const lkv_format_info info =
        latentkv::describe_format(static_cast<lkv_format>(format.format), latent_dim, rope_dim);
    const auto plane = [](Bytes& bytes, lkv_dtype dtype, int64_t row_bytes) {
      bytes.assign(kRows * row_bytes, 0x5A);
      return row_bytes == 0 ? lkv_tensor{}
                            : tensor(bytes.data(), dtype, {kRows / 4, 4, row_bytes / kDtypes[dtype].bytes});
    };
    fields.struct_size = sizeof fields;
    fields.data = plane(planes[0], info.data_dtype, info.data_bytes);
    fields.rope = plane(planes[1], info.rope_dtype, info.rope_bytes);
    if (format.has_tensor_scale()) {
      fields.scale_value = 4.7F;
    } else {
      fields.scale = plane(planes[2], info.scale_dtype, info.scale_bytes);
    }
    fields.format = static_cast<lkv_format>(format.format);
    fields.latent_dim = latent_dim;
  }

  std::array<Bytes, 3> planes;
  lkv_cache fields{};
};

class HipRows : public testing::TestWithParam<FormatRow> {};
INSTANTIATE_TEST_SUITE_P(, HipRows, testing::ValuesIn(kFormats), [](const auto& each) { return each.param.name; });

TEST_P(HipRows, AppendWritesTheCpusBytes) {
  std::vector<int64_t> slots(kRows);
  for (int64_t i = 0; i < kRows; ++i) slots[i] = i % 17 == 5 ? -1 : i * 3 % kRows;
  // The last is wider than a block's waves take at once.
  for (const auto& [type, wanted] :
       {std::pair{Scalar::kBf16, Widths{512, 64}}, {Scalar::kFp16, {512, 32}}, {Scalar::kFp32, {2560, 32}}}) {
    const auto [latent_dim, rope_dim] = GetParam().has_fixed_widths() ? GetParam().fixed : wanted;
    const Bytes rows = hard_rows(latent_dim + rope_dim, type);
    const auto written_by = [&, type = type, latent_dim = latent_dim, rope_dim = rope_dim](const Backend& backend) {
      OwnCache cache(GetParam(), latent_dim, rope_dim);
      lkv_append_args args{};
      args.cache = &cache.fields;
      args.kv = tensor(rows.data(), dtype_of(type), {kRows, latent_dim + rope_dim});
      args.slots = tensor(slots.data(), LKV_INT64, {kRows});
      backend.append(check_append(args).job, {});
      return cache.planes;
    };
    EXPECT_TRUE(written_by(hip::backend()) == written_by(cpu::backend())) << "from " << dtype_name(dtype_of(type));
  }
}

TEST_P(HipRows, DequantizeReadsAnyBytesAsTheCpuDoes) {
  const Widths widths = GetParam().has_fixed_widths() ? GetParam().fixed : Widths{512, 64};
  const int64_t width = widths.latent + widths.rope;
  OwnCache cache(GetParam(), widths.latent, widths.rope);
  std::mt19937 random(4);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (Bytes& plane : cache.planes) std::ranges::generate(plane, std::ref(random));
  const auto read_by = [&](const Backend& backend) {
    std::vector<float> values(kRows * width);
    backend.dequantize(check_dequantize(&cache.fields, tensor(values.data(), LKV_FLOAT32, {kRows / 4, 4, width})).job,
                       {});
    std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, NAN);
    return encode(values, Scalar::kFp32);
  };
  EXPECT_TRUE(read_by(hip::backend()) == read_by(cpu::backend()));
}

TEST(HipScale, IsTheCpus) {
  for (const Scalar type : kSourceTypes) {
    const Bytes rows = hard_rows(576, type);
    for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{50}, int64_t{78}, kRows}) {
      const auto chosen_by = [&](const Backend& backend, Codec codec) {
        float scale = 0;
        const lkv_tensor kv = tensor(rows.data(), dtype_of(type), {count, 576});
        backend.fp8_scale(check_fp8_scale(kv, tensor(&scale, LKV_FLOAT32, {})).job, codec, &scale, {});
        return scale;
      };
      for (const Codec codec : {Codec::kE4m3, Codec::kFnuz}) {
        EXPECT_EQ(chosen_by(hip::backend(), codec), chosen_by(cpu::backend(), codec)) << count << " rows";
      }
    }
  }
}

// Each part has the value of its own number and the same weight, but every third one is empty and holds NaN.
TEST(HipMerge, GivesTheMeanOfPartsOfEqualWeight) {
  constexpr int64_t kHeads = 3;
  constexpr int64_t kWidth = 520;
  for (const Scalar type : kSourceTypes) {
    for (const int count : {2, 5, 17, 41}) {
      std::vector<Bytes> values(count);
      std::vector<std::vector<float>> weights(count);
      std::vector<lkv_tensor> outs;
      std::vector<lkv_tensor> lses;
      const lkv_device device = latentkv::hip();
      for (int i = 0; i < count; ++i) {
        values[i] = encode(std::vector<float>(kHeads * kWidth, i % 3 == 2 ? NAN : static_cast<float>(i)), type);
        weights[i].assign(kHeads, i % 3 == 2 ? -INFINITY : 3);
        outs.push_back(tensor(values[i].data(), dtype_of(type), {kHeads, kWidth}, device));
        lses.push_back(tensor(weights[i].data(), LKV_FLOAT32, {kHeads}, device));
      }
      Bytes out(values[0].size());
      std::array<float, kHeads> lse{};
      latentkv::merge(outs, lses, tensor(out.data(), dtype_of(type), {kHeads, kWidth}, device),
                      tensor(lse.data(), LKV_FLOAT32, {kHeads}, device));

      const float mean = static_cast<float>(count - 1) / 2;
      const int full_parts = count - count / 3;
      for (const float got : lse) EXPECT_NEAR(got, 3 + std::log(full_parts), 1e-5) << count << " parts";
      if (type != Scalar::kFp32) {
        EXPECT_TRUE(out == encode(std::vector<float>(kHeads * kWidth, mean), type)) << count << " parts";
        continue;
      }
      std::vector<float> floats(kHeads * kWidth);
      std::memcpy(floats.data(), out.data(), out.size());
      for (const float got : floats) ASSERT_NEAR(got, mean, 1e-5) << count << " parts";
    }
  }
}

}  // namespace
}  // namespace lkv
