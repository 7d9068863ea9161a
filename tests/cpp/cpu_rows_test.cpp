// The CPU's append, dequantize, fp8_scale and merge against the scalar codecs, on every instruction set.
#include <cstdlib>

#include "core/error.hpp"
#include "cpu_case.hpp"

namespace lkv::cpu::test {
namespace {

class CpuRows : public EverySet {
 protected:
  static const RowRoutines& routines() { return GetParam().routines->rows; }
};
INSTANTIATE_TEST_SUITE_P(Sets, CpuRows, testing::ValuesIn(instruction_sets()), name_of_set);

constexpr int32_t kLatent = 256;
constexpr int32_t kRope = 32;
constexpr int32_t kWidth = kLatent + kRope;
constexpr int32_t kRows = 256;  // enough for two threads

// Rows of every magnitude, with short mantissas for ties, and now and then a special value.
struct Source {
  explicit Source(Scalar type) : bytes(size_t{kRows} * kWidth * bytes_of(type)) {
    constexpr std::array kSpecial = {0.0F, -0.0F, INFINITY, -INFINITY, NAN, 0x1p-149F};
    std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the test must repeat
    for (int64_t i = 0; i < int64_t{kRows} * kWidth; ++i) {
      const int row = static_cast<int>(i / kWidth);
      const int exponent = row % 2 == 0 ? row - 140 : -static_cast<int>(random() % 12);
      const float value = std::ldexp(static_cast<float>(random() % 2049) - 1024, exponent);
      put(type, bytes.data(), i, random() % 200 == 0 ? kSpecial[random() % kSpecial.size()] : value);
    }
    const int64_t stride = int64_t{kWidth} * bytes_of(type);
    rows = {{bytes.data(), stride, stride},
            {bytes.data() + kLatent * bytes_of(type), stride, stride},
            kRows,
            1,
            kLatent,
            kRope,
            type};
  }

  [[nodiscard]] float at(int64_t row, int32_t column) const { return get(rows.type, rows.latent.row(row, 0), column); }

  // What a cache of this format should give back for a value.
  [[nodiscard]] float stored(const CacheView& cache, int64_t row, int32_t column) const {
    const float value = at(row, column);
    const auto largest = [&](int32_t block, bool finite) {
      uint32_t bits = 0;
      for (int32_t i = 0; i < block; ++i) {
        const float other = at(row, column / block * block + i);
        if (!finite || std::isfinite(other)) bits = std::max(bits, magnitude_bits(other));
      }
      return bits;
    };
    const Format format = cache.format;
    if (format == Format::kFp32) return value;
    if (format == Format::kFp16) return from_fp16(to_fp16(value));
    if (format == Format::kFp8) return from_fp8(to_fp8(value, cache.tensor_scale.value), cache.tensor_scale.value);
    if (format == Format::kFp8Fnuz) {
      return from_fp8_fnuz(to_fp8_fnuz(value, cache.tensor_scale.value), cache.tensor_scale.value);
    }
    if (format == Format::kBf16 || (column >= kLatent && format != Format::kMxfp4)) return from_bf16(to_bf16(value));
    if (format == Format::kFp8DsMla) {
      const float scale = ds_mla_scale(largest(kDsBlock, /*finite=*/true));
      return from_fp8(to_fp8(value, scale), scale);
    }
    const uint8_t scale = mxfp4_scale(largest(kMxBlock, /*finite=*/false));
    return from_mxfp4(to_mxfp4(value, scale), scale);
  }

  Bytes bytes;
  SourceRows rows;
};

bool same(float a, float b) { return std::isnan(a) ? std::isnan(b) : bits_as<uint32_t>(a) == bits_as<uint32_t>(b); }

TEST_P(CpuRows, AppendWritesWhatTheScalarCodecsDo) {
  set_threads(2);
  for (const Scalar type : {Scalar::kBf16, Scalar::kFp16, Scalar::kFp32}) {
    const Source source(type);
    for (const Format format : kTestedFormats) {
      const OwnedCache cache(format, kRows / 8, 8, kLatent, kRope);
      append({cache.view, source.rows, {}}, routines());
      for (int32_t i = 0; i < kRows * kWidth; i += 5) {
        ASSERT_PRED2(same, cache.value(i / kWidth, i % kWidth), source.stored(cache.view, i / kWidth, i % kWidth))
            << "format " << int(format) << ", type " << int(type) << ", value " << i;
      }
      const OwnedCache portable(format, kRows / 8, 8, kLatent, kRope);
      append({portable.view, source.rows, {}}, kPortableRoutines.rows);
      EXPECT_TRUE(cache.latent == portable.latent && cache.rope == portable.rope && cache.scales == portable.scales);
    }
  }
}

TEST_P(CpuRows, AppendTouchesOnlyItsSlots) {
  Source source(Scalar::kBf16);
  source.rows.count = 3;
  const std::vector<int64_t> slots = {-1, 4, 6};
  const OwnedCache cache(Format::kMxfp4, 2, 3, kLatent, kRope);
  append({cache.view, source.rows, {slots.data(), true, true}}, routines());
  for (int64_t slot = 0; slot < 6; ++slot) {
    for (int32_t i = 0; i < kWidth; ++i) {
      ASSERT_PRED2(same, cache.value(slot, i), slot == 4 ? source.stored(cache.view, 1, i) : NAN);
    }
  }
}

TEST_P(CpuRows, DequantizeReadsEveryCodeUnderEveryScale) {
  set_threads(2);
  for (const Format format : kTestedFormats) {
    OwnedCache cache(format, kRows / 8, 8, kLatent, kRope);
    for (Bytes* plane : {&cache.latent, &cache.rope}) {
      for (size_t i = 0; i < plane->size(); ++i)
        (*plane)[i] = static_cast<uint8_t>(i % 2 == 0 ? i / 2 : i / 512 + i / 2);
    }
    for (size_t i = 0; i < cache.scales.size(); ++i)
      cache.scales[i] = static_cast<uint8_t>(i * kRows / cache.scales.size());
    std::vector<float> values(size_t{kRows} * kWidth);
    constexpr int64_t kStride = kWidth * sizeof(float);
    dequantize({cache.view, {reinterpret_cast<uint8_t*>(values.data()), 8 * kStride, kStride}}, routines());
    for (int32_t i = 0; i < kRows * kWidth; ++i) {
      ASSERT_PRED2(same, values[i], cache.value(i / kWidth, i % kWidth)) << "format " << int(format) << ", value " << i;
    }
  }
}

TEST_P(CpuRows, Fp8ScalePassesOverInfinitiesAndNan) {
  set_threads(2);
  Source source(Scalar::kFp32);
  put(Scalar::kFp32, source.bytes.data(), int64_t{kRows} * kWidth - 1, -448 * 0x1p119F);
  EXPECT_EQ(fp8_scale(source.rows, Codec::kE4m3, routines()), 0x1p119F);
  source.rows.count = 0;
  EXPECT_EQ(fp8_scale(source.rows, Codec::kE4m3, routines()), 1);
}

TEST_P(CpuRows, MergeWeighsPartsAndSkipsEmptyOnes) {
  constexpr int32_t kOddWidth = 531;
  for (const Scalar type : {Scalar::kBf16, Scalar::kFp16, Scalar::kFp32}) {
    const int64_t stride = int64_t{kOddWidth} * bytes_of(type);
    std::vector<Bytes> outs(4, Bytes(2 * stride, kPoison));
    std::vector<std::array<float, 2>> lses(4, {-INFINITY, -INFINITY});
    lses[0][0] = std::log(2.0F);
    lses[2][0] = std::log(6.0F);
    for (int32_t i = 0; i < kOddWidth; ++i) {
      put(type, outs[0].data(), i, static_cast<float>(i % 32 * 4));
      put(type, outs[2].data(), i, 4);
    }
    const auto part = [&](int i) {
      return Partial{{outs[i].data(), 0, 0, stride}, {reinterpret_cast<uint8_t*>(lses[i].data()), 0, 0, sizeof(float)}};
    };
    merge({{part(0), part(1), part(2)}, part(3), 1, 1, 2, kOddWidth, type}, routines());
    EXPECT_FLOAT_EQ(lses[3][0], std::log(8.0F));
    EXPECT_EQ(lses[3][1], -INFINITY);
    for (int32_t i = 0; i < kOddWidth; ++i) {
      ASSERT_FLOAT_EQ(get(type, outs[3].data(), i), static_cast<float>(i % 32 + 3));
      ASSERT_EQ(get(type, outs[3].data(), kOddWidth + i), 0);
    }
  }
}

TEST(CpuDispatch, TheEnvironmentForcesASetOrIsRefusedByName) {
  const char* before = std::getenv("LATENTKV_CPU_ISA");
  const std::string kept = before != nullptr ? before : "";
  const auto choose = [](const char* name) -> std::string {
    setenv("LATENTKV_CPU_ISA", name, 1);
    try {
      return chosen_set().name;
    } catch (const Failure& failure) {
      return failure.what();
    }
  };
  for (const InstructionSet& set : instruction_sets()) {
    const std::string wanted =
        set.present ? set.name : text("LATENTKV_CPU_ISA is '", set.name, "', which this machine lacks");
    EXPECT_EQ(choose(set.name).substr(0, wanted.size()), wanted);
  }
  EXPECT_TRUE(choose("sse9").starts_with("LATENTKV_CPU_ISA is 'sse9', which is no instruction set"));
  EXPECT_TRUE(choose("sse9").ends_with("portable"));
  EXPECT_EQ(choose(""), std::ranges::find(instruction_sets(), true, &InstructionSet::present)->name);
  choose(kept.c_str());
}

}  // namespace
}  // namespace lkv::cpu::test
