// The limits that docs/api.md states: a call at each is taken, and one past it is refused before any tensor is read.
#include <functional>

#include "abi_call.hpp"

namespace lkv::test {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;
constexpr int64_t kMostWidth = 65536;

// Its tensors claim far more memory than they have.
class AbiLimits : public AbiCall {
 protected:
  void expect_limit(int64_t limit, int64_t step, const std::string& words, const std::function<void(int64_t)>& resize) {
    args.out = args.lse = {};
    size_t bytes = 0;
    resize(limit);
    EXPECT_EQ(lkv_workspace_size(&args, &bytes), LKV_OK) << lkv_last_error();
    resize(limit + step);
    EXPECT_TRUE(refused(lkv_decode(&args), LKV_ERROR_VALUE, words));
  }
};

TEST_F(AbiLimits, TokensOfAPage) {
  expect_limit(kMostTokens, 1, "page_size must be 1 to 1073741824", [&](int64_t size) { cache.data.shape[1] = size; });
}

TEST_F(AbiLimits, TokensOfAList) {
  args.block_table = args.seq_lens = {};
  expect_limit(kMostTokens, 1, "topk may be at most 1073741824",
               [&](int64_t size) { args.indices = tensor(table.data(), LKV_INT32, {2, 1, size}); });
}

TEST_F(AbiLimits, TokensOfARequest) {
  cache.data.shape[1] = kMostTokens;
  cache.data.strides[1] = 0;
  lengths[0] = kMostTokens + 1;
  EXPECT_TRUE(refuses("seq_lens[0] is 1073741825; it must be 0 to 1073741824", [] {}));
  args.block_table = args.seq_lens = {};
  EXPECT_TRUE(refuses("at most 1073741824 tokens", [&] { args.kv_indptr = integers({0, 2, 2}); }));
}

TEST_F(AbiLimits, QueryRows) {
  expect_limit(kMostTokens, 2, "at most 1073741824 rows", [&](int64_t rows) { args.q.shape[2] = rows / 2; });
}

TEST_F(AbiLimits, Requests) {
  args.q = tensor(q.data(), LKV_BFLOAT16, {2, 2, 96});
  expect_limit(kMostTokens, 1, "a batch of at most 1073741824", [&](int64_t batch) {
    args.qo_indptr = tensor(table.data(), LKV_INT32, {batch + 1});
    args.block_table.shape[0] = args.seq_lens.shape[0] = batch;
  });
}

TEST_F(AbiLimits, BytesOfAnArray) {
  args.q.shape[3] = 128;
  expect_limit(int64_t{1} << 48, 1024, "at most 281474976710656 bytes",
               [&](int64_t bytes) { cache.data = tensor(pool.data(), LKV_BFLOAT16, {bytes / 1024, 4, 128}); });
}

TEST_F(AbiLimits, LatentWidth) {
  expect_limit(kMostWidth, 32, "cache.latent_dim is 65568", [&](int64_t width) {
    cache.latent_dim = static_cast<int32_t>(width);
    cache.data.shape[2] = args.q.shape[3] = width;
  });
}

TEST_F(AbiLimits, RopeWidth) {
  expect_limit(kMostWidth, 32, "gives 65568 rope values",
               [&](int64_t width) { cache.data.shape[2] = args.q.shape[3] = cache.latent_dim + width; });
}

TEST_F(AbiLimits, PartsAndWidthOfAMerge) {
  constexpr int64_t kMostParts = 65536;
  const std::vector<float> ones(kMostWidth, 1);
  std::vector<float> merged(kMostWidth);
  const auto merge = [&](int64_t count, int64_t width) {
    const std::vector outs(count, tensor(ones.data(), LKV_FLOAT32, {width}));
    const std::vector lses(count, tensor(floats.data(), LKV_FLOAT32, {}));
    const lkv_tensor result = tensor(merged.data(), LKV_FLOAT32, {width});
    const lkv_merge_args call{sizeof call, outs.data(), lses.data(), count, result, {}, nullptr};
    return lkv_merge(&call);
  };
  EXPECT_TRUE(refused(merge(kMostParts + 1, 1), LKV_ERROR_VALUE, "it must be 1 to 65536"));
  EXPECT_TRUE(refused(merge(1, kMostWidth + 1), LKV_ERROR_VALUE, "its last axis must be 1 to 65536"));
  ASSERT_EQ(merge(kMostParts, 1), LKV_OK);
  EXPECT_EQ(merged[0], 1);
  ASSERT_EQ(merge(2, kMostWidth), LKV_OK);
  EXPECT_EQ(merged, ones);
}

}  // namespace
}  // namespace lkv::test
