// A good call through the C ABI, for tests to spoil one field at a time.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "latentkv/latentkv.hpp"

namespace lkv::test {

using latentkv::tensor;

// Two requests of 5 and 3 tokens, in pages of 4, with rows of 64 + 32.
class AbiCall : public testing::Test {
 protected:
  static constexpr uint16_t kOne = 0x3F80;  // in bfloat16
  static constexpr uint16_t kUnwritten = 0xFFFF;

  void SetUp() override {
    cache.struct_size = sizeof cache;
    cache.data = tensor(pool.data(), LKV_BFLOAT16, {4, 4, 96});
    cache.latent_dim = 64;
    args.struct_size = sizeof args;
    args.cache = &cache;
    args.q = tensor(q.data(), LKV_BFLOAT16, {2, 1, 2, 96});
    args.out = tensor(out.data(), LKV_BFLOAT16, {2, 1, 2, 64});
    args.lse = tensor(lse.data(), LKV_FLOAT32, {2, 1, 2});
    args.block_table = tensor(table.data(), LKV_INT32, {2, 2});
    args.seq_lens = tensor(lengths.data(), LKV_INT64, {2});
    args.sm_scale = 0.125F;
  }

  // Keeps the values for as long as the test runs.
  lkv_tensor integers(std::vector<int64_t> values) {
    const std::vector<int64_t>& kept = kept_.emplace_back(std::move(values));
    return tensor(kept.data(), LKV_INT64, {static_cast<int64_t>(kept.size())});
  }

  [[nodiscard]] testing::AssertionResult refused(lkv_status got, lkv_status wanted, const std::string& words) const {
    const std::string message = got == LKV_OK ? "" : lkv_last_error();
    if (got != wanted || message.find(words) == std::string::npos) {
      return testing::AssertionFailure() << "status " << got << ", \"" << message << '"';
    }
    if (out != std::vector<uint16_t>(out.size(), kUnwritten) || pool != std::vector<uint16_t>(pool.size(), kOne)) {
      return testing::AssertionFailure() << "the refused call wrote something";
    }
    return testing::AssertionSuccess();
  }

  // Decodes with one change to copies of the arguments.
  template <class Change>
  testing::AssertionResult refuses(const std::string& words, Change change, lkv_status wanted = LKV_ERROR_VALUE) {
    const lkv_decode_args good_args = args;
    const lkv_cache good_cache = cache;
    change();
    const lkv_status status = lkv_decode(&args);
    args = good_args;
    cache = good_cache;
    return refused(status, wanted, words);
  }

  testing::AssertionResult decodes() {
    if (lkv_decode(&args) != LKV_OK) return testing::AssertionFailure() << lkv_last_error();
    return testing::AssertionSuccess();
  }

  std::vector<uint16_t> pool = std::vector<uint16_t>(4 * 4 * 96, kOne);
  std::vector<uint16_t> q = std::vector<uint16_t>(2 * 2 * 96, 0);
  std::vector<uint16_t> out = std::vector<uint16_t>(2 * 2 * 64, kUnwritten);
  std::vector<float> lse = std::vector<float>(4);
  std::vector<float> floats = std::vector<float>(4 * 4 * 96);
  std::vector<int32_t> table{3, 1, 0, -7};  // the last entry is spare
  std::vector<int64_t> lengths{5, 3};
  lkv_cache cache{};
  lkv_decode_args args{};

 private:
  std::vector<std::vector<int64_t>> kept_;
};

}  // namespace lkv::test
