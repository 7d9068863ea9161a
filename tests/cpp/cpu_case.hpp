// A decode call on the CPU back end with its own memory, and the same attention in float64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "core/backend.hpp"
#include "cpu/operations.hpp"

namespace lkv::cpu::test {

using Bytes = std::vector<uint8_t>;

constexpr uint8_t kPoison = 0xFF;  // NaN in every type but e2m1 and e4m3fnuz
inline constexpr std::array kTestedFormats = {Format::kBf16,     Format::kFp16,   Format::kFp32,
                                              Format::kFp8,      Format::kMxfp4,  Format::kMxfp4Rope16,
                                              Format::kFp8DsMla, Format::kFp8Fnuz};

// Runs a test on every instruction set of this build.
class EverySet : public testing::TestWithParam<InstructionSet> {
 protected:
  void SetUp() override {
    if (!GetParam().present) GTEST_SKIP() << "this machine lacks " << GetParam().name;
  }
  void TearDown() override { set_threads(0); }
};

inline std::string name_of_set(const testing::TestParamInfo<InstructionSet>& info) { return info.param.name; }

inline float get(Scalar type, const uint8_t* row, int64_t i) {
  uint32_t bits = 0;
  std::memcpy(&bits, row + i * bytes_of(type), bytes_of(type));
  if (type == Scalar::kFp32) return bits_as<float>(bits);
  if (type == Scalar::kE4m3) return from_e4m3(static_cast<uint8_t>(bits));
  if (type == Scalar::kFnuz) return from_fnuz(static_cast<uint8_t>(bits));
  return type == Scalar::kBf16 ? from_bf16(static_cast<uint16_t>(bits)) : from_fp16(static_cast<uint16_t>(bits));
}

inline void put(Scalar type, uint8_t* row, int64_t i, float value) {
  auto bits = bits_as<uint32_t>(value);
  if (type == Scalar::kE4m3) bits = to_e4m3(value);
  if (type == Scalar::kFnuz) bits = to_fnuz(value);
  if (type == Scalar::kBf16) bits = to_bf16(value);
  if (type == Scalar::kFp16) bits = to_fp16(value);
  std::memcpy(row + i * bytes_of(type), &bits, bytes_of(type));
}

// A poisoned cache whose planes are separate and exactly as large as they must be, so that ASan sees any stray access.
class OwnedCache {
 public:
  OwnedCache(Format format, int32_t pages, int32_t page_size, int32_t latent_dim, int32_t rope_dim) {
    view = {{}, {}, {}, {}, pages, page_size, latent_dim, rope_dim, format};
    int64_t latent_bits = 16;
    int64_t rope_bits = 16;
    int64_t scale_bytes = 0;
    if (format == Format::kFp32) latent_bits = rope_bits = 32;
    if (format == Format::kFp8 || format == Format::kFp8Fnuz)
      latent_bits = rope_bits = 8, view.tensor_scale.value = 0.037F;
    if (format == Format::kMxfp4) latent_bits = rope_bits = 4, scale_bytes = (latent_dim + rope_dim) / kMxBlock;
    if (format == Format::kMxfp4Rope16) latent_bits = 4, scale_bytes = latent_dim / kMxBlock;
    if (format == Format::kFp8DsMla) latent_bits = 8, scale_bytes = int64_t{4} * ceil_div(latent_dim, kDsBlock);
    view.latent = plane(latent, latent_dim * latent_bits / 8);
    view.rope = plane(rope, rope_dim * rope_bits / 8);
    view.scales = plane(scales, scale_bytes);
  }

  [[nodiscard]] CacheRow row(int64_t slot) const { return row_at(view, slot / view.page_size, slot % view.page_size); }

  // By the scalar codecs alone.
  [[nodiscard]] float value(int64_t slot, int32_t column) const {
    const CacheRow parts = row(slot);
    const bool in_rope = column >= view.latent_dim;
    const uint8_t* part = in_rope ? parts.rope : parts.latent;
    const int32_t i = in_rope ? column - view.latent_dim : column;
    switch (view.format) {
      case Format::kFp8:
        return from_fp8(part[i], view.tensor_scale.value);
      case Format::kFp8Fnuz:
        return from_fp8_fnuz(part[i], view.tensor_scale.value);
      case Format::kFp8DsMla:
        return in_rope ? get(Scalar::kBf16, part, i)
                       : from_fp8(part[i], get(Scalar::kFp32, parts.scales, i / kDsBlock));
      case Format::kMxfp4Rope16:
        if (in_rope) return get(Scalar::kBf16, part, i);
        [[fallthrough]];
      case Format::kMxfp4:
        return from_mxfp4(part[i / 2] >> (i % 2 * 4), parts.scales[column / kMxBlock]);
      default:
        return get(static_cast<Scalar>(view.format), part, i);
    }
  }

  CacheView view;
  Bytes latent, rope, scales;

 private:
  Plane plane(Bytes& bytes, int64_t row_bytes) const {
    bytes.assign(view.slots() * row_bytes, kPoison);
    return {bytes.data(), view.page_size * row_bytes, row_bytes};
  }
};

struct Shape {
  std::vector<int32_t> lengths = {150, 0, 1};
  Format format = Format::kBf16;
  Scalar q_type = Scalar::kBf16;
  int32_t heads = 16;
  int32_t q_len = 1;
  int32_t page_size = 16;
  int32_t latent_dim = kDsBlock;  // the least that every format takes
  int32_t rope_dim = 32;
  float score_spread = 2;  // the scores' standard deviation
  float magnitude = 1;     // of the query's and the cache's values
};

// Normal values on shuffled pages. Request i's values depend on its length alone, not on its place.
class Case {
 public:
  explicit Case(const Shape& shape)
      : lengths(shape.lengths),
        cache(shape.format, pages_a_request(shape) * static_cast<int32_t>(lengths.size()), shape.page_size,
              shape.latent_dim, shape.rope_dim),
        table(cache.view.pages),
        width_(shape.latent_dim + shape.rope_dim) {
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), std::mt19937(table.size()));
    if (format_row(shape.format).has_tensor_scale()) cache.view.tensor_scale.value *= shape.magnitude;
    problem.cache = cache.view;
    problem.map = {
        {table.data(), false, true}, {}, {lengths.data(), false, true}, pages_a_request(shape), pages_a_request(shape)};
    problem.batch = static_cast<int32_t>(lengths.size());
    problem.heads = shape.heads;
    problem.q_len = shape.q_len;
    problem.q_tokens = problem.batch * shape.q_len;
    problem.q_type = shape.q_type;
    problem.out_type = is_fp8(shape.q_type) ? Scalar::kBf16 : shape.q_type;
    problem.q_scale.value = is_fp8(shape.q_type) ? 0.3F * shape.magnitude : 1;
    problem.sm_scale = shape.score_spread / std::sqrt(static_cast<float>(width_)) / shape.magnitude / shape.magnitude;
    problem.q_latent = problem.q_rope = head_rows(q, width_ * bytes_of(shape.q_type));
    problem.q_rope.base += int64_t{shape.latent_dim} * bytes_of(shape.q_type);
    problem.out = head_rows(out, int64_t{shape.latent_dim} * bytes_of(problem.out_type));
    problem.lse = head_rows(lse, sizeof(float));
    for (int32_t request = 0; request < problem.batch; ++request) fill(request, shape.magnitude);
  }

  [[nodiscard]] int64_t slot(int32_t request, int32_t token) const {
    const int32_t page_size = cache.view.page_size;
    return int64_t{table[request * problem.map.table_stride + token / page_size]} * page_size + token % page_size;
  }

  // Decodes, and holds each request to the error bounds of its output type.
  void check(const InstructionSet& set) const {
    decode({problem}, set);
    for (int32_t request = 0; request < problem.batch; ++request) check_request(request);
  }

  void check_request(int32_t request) const {
    const bool fp32 = problem.out_type == Scalar::kFp32;
    const QuerySpan queries = problem.queries_of(request);
    double error = 0;
    double norm = 0;
    for (int32_t i = 0; i < queries.count; ++i) {
      const std::vector<double> rows = rows_seen(request, queries, i);
      for (int32_t head = 0; head < problem.heads; ++head) {
        const int32_t token = queries.first_token + i;
        const Attention wanted = attend(rows, problem.q_latent.row(request, token, head), head);
        const float found_lse = get(Scalar::kFp32, problem.lse.row(request, token, head), 0);
        if (found_lse != wanted.lse) {
          ASSERT_NEAR(found_lse, wanted.lse, fp32 ? 1e-5 : 2e-4) << "request " << request << ", head " << head;
        }
        for (int32_t j = 0; j < cache.view.latent_dim; ++j) {
          error += std::pow(get(problem.out_type, problem.out.row(request, token, head), j) - wanted.out[j], 2);
          norm += wanted.out[j] * wanted.out[j];
        }
      }
    }
    EXPECT_LE(std::sqrt(error), (fp32 ? 1e-5 : 4e-3) * std::sqrt(norm)) << "request " << request;
  }

  std::vector<int32_t> lengths;
  OwnedCache cache;
  std::vector<int32_t> table;
  Bytes q, out, lse;
  Problem problem;

 private:
  struct Attention {
    std::vector<double> out;
    double lse = -INFINITY;
  };

  static int32_t pages_a_request(const Shape& shape) { return std::ranges::max(shape.lengths) / shape.page_size + 1; }

  HeadRows head_rows(Bytes& bytes, int64_t row_bytes) const {
    bytes.assign(row_bytes * problem.heads * problem.q_tokens, kPoison);
    return {bytes.data(), row_bytes * problem.heads * problem.q_len, row_bytes * problem.heads, row_bytes};
  }

  void fill(int32_t request, float magnitude) {
    std::mt19937 random(lengths[request]);
    std::normal_distribution<float> normal(0, magnitude);
    for (int64_t i = 0; i < width_ * problem.heads * problem.q_len; ++i) {
      put(problem.q_type, problem.q_latent.row(request, 0, 0), i, normal(random) / problem.q_scale.value);
    }
    std::vector<float> values(width_);
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    for (int32_t token = 0; token < lengths[request]; ++token) {
      std::ranges::generate(values, [&] { return normal(random); });
      kPortableRoutines.rows.write(cache.view, cache.row(slot(request, token)), Scalar::kFp32, bytes,
                                   bytes + cache.view.latent_dim * sizeof(float));
    }
  }

  [[nodiscard]] std::vector<double> rows_seen(int32_t request, QuerySpan queries, int32_t i) const {
    const PageMap& map = problem.map;
    const int64_t count = problem.sparse ? map.entries : problem.seen_by(request, queries, i, lengths[request]);
    std::vector<double> rows;
    for (int32_t token = 0; token < count; ++token) {
      const int64_t place =
          problem.sparse ? map.table[request * map.table_stride + i * map.token_stride + token] : slot(request, token);
      for (int32_t j = 0; j < width_ && place >= 0; ++j) rows.push_back(cache.value(place, j));
    }
    return rows;
  }

  [[nodiscard]] Attention attend(const std::vector<double>& rows, const uint8_t* query_bytes, int32_t head) const {
    std::vector<double> query(width_);
    for (int32_t j = 0; j < width_; ++j) query[j] = double{get(problem.q_type, query_bytes, j)} * problem.q_scale.value;
    Attention result{std::vector<double>(cache.view.latent_dim)};
    double sum = problem.sink != nullptr ? std::exp(double{problem.sink[head]}) : 0;
    for (auto row = rows.begin(); row != rows.end(); row += width_) {
      const double weight = std::exp(problem.sm_scale * std::inner_product(query.begin(), query.end(), row, 0.0));
      for (int32_t j = 0; j < cache.view.latent_dim; ++j) result.out[j] += weight * row[j];
      sum += weight;
    }
    if (sum == 0) return result;
    for (double& value : result.out) value /= sum;
    result.lse = std::log(sum);
    return result;
  }

  int64_t width_;
};

}  // namespace lkv::cpu::test
