// What lkv_decode refuses, with which words, and what it must not refuse.
#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <thread>

#include "abi_call.hpp"
#include "core/check/check.hpp"

namespace lkv::test {
namespace {

using AbiDecode = AbiCall;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST_F(AbiDecode, TheGoodCallAttendsEveryToken) {
  ASSERT_TRUE(decodes());
  EXPECT_EQ(out, std::vector<uint16_t>(out.size(), kOne));
  EXPECT_NEAR(lse[0], std::log(5.0), 1e-5);
  EXPECT_NEAR(lse[3], std::log(3.0), 1e-5);
}

TEST_F(AbiDecode, NullAndShortStructs) {
  EXPECT_TRUE(refused(lkv_decode(nullptr), LKV_ERROR_VALUE, "args is null"));
  EXPECT_TRUE(refuses("cache is null", [&] { args.cache = nullptr; }));
  EXPECT_TRUE(refuses("args.struct_size is 16", [&] { args.struct_size = 16; }));
  EXPECT_TRUE(refuses("cache.struct_size is 0", [&] { cache.struct_size = 0; }));
  EXPECT_TRUE(refuses("q has a null address", [&] { args.q.data = nullptr; }));
  EXPECT_TRUE(refuses("q is missing", [&] { args.q = {}; }));
  EXPECT_TRUE(refuses("out is missing", [&] { args.out = {}; }));
  EXPECT_TRUE(refuses("flags is 64", [&] { args.flags = 64; }));
}

TEST_F(AbiDecode, AStructOfALaterReleasePassesWhileItsNewFieldsAreZero) {
  struct {
    lkv_decode_args known;
    int64_t added;
  } later{args, 1};
  later.known.struct_size = sizeof later;
  EXPECT_TRUE(refused(lkv_decode(&later.known), LKV_ERROR_UNSUPPORTED, "later release"));
  later.added = 0;
  EXPECT_EQ(lkv_decode(&later.known), LKV_OK);
}

TEST_F(AbiDecode, AStructOfTheFirstReleasePassesWhateverFollowsIt) {
  args.struct_size = offsetof(lkv_decode_args, window);
  args.reserved = ~0U;
  args.window = -1;
  ASSERT_TRUE(decodes());
  EXPECT_NEAR(lse[0], std::log(5.0), 1e-5);
}

TEST_F(AbiDecode, AWindow) {
  EXPECT_TRUE(refuses("window is -1", [&] { args.window = -1; }));
  args.window = 1;
  table[0] = -1;
  ASSERT_TRUE(decodes());
  EXPECT_EQ(lse, std::vector<float>(4, 0));
}

TEST_F(AbiDecode, ASecondCache) {
  EXPECT_TRUE(refuses("extra_cache is given without indices", [&] { args.extra_cache = &cache; }));
  args.block_table = args.seq_lens = {};
  args.indices = args.extra_indices = tensor(table.data(), LKV_INT32, {2, 1, 2});
  EXPECT_TRUE(refuses("extra_indices is given without extra_cache", [] {}));
  args.extra_cache = &cache;
  const std::vector<int32_t> counts{1, 0};
  args.extra_lengths = tensor(counts.data(), LKV_INT32, {2, 1});
  ASSERT_TRUE(decodes());
  EXPECT_NEAR(lse[0], std::log(3.0), 1e-5);
  EXPECT_NEAR(lse[3], 0, 1e-5);
}

TEST_F(AbiDecode, Dtypes) {
  EXPECT_TRUE(refuses("q has dtype float64", [&] { args.q.dtype = LKV_FLOAT64; }, LKV_ERROR_TYPE));
  EXPECT_TRUE(refuses("q has dtype unknown", [&] { args.q.dtype = 99; }, LKV_ERROR_TYPE));
  EXPECT_TRUE(refuses("the cache's dtype, bfloat16", [&] { args.q.dtype = LKV_FLOAT16; }, LKV_ERROR_TYPE));
  EXPECT_TRUE(refuses("out has dtype float16", [&] { args.out.dtype = LKV_FLOAT16; }, LKV_ERROR_TYPE));
  EXPECT_TRUE(refuses("must be int32 or int64", [&] { args.seq_lens.dtype = LKV_UINT32; }, LKV_ERROR_TYPE));
  EXPECT_TRUE(refuses("lse has an address but no dtype", [&] { args.lse.dtype = LKV_ABSENT; }, LKV_ERROR_TYPE));
}

TEST_F(AbiDecode, Shapes) {
  EXPECT_TRUE(refuses("q has shape [2, 1, 2, 64]; it must be [2, 1, 2, 96]", [&] { args.q.shape[3] = 64; }));
  EXPECT_TRUE(refuses("q has 5 axes", [&] { args.q.ndim = 5; }));
  EXPECT_TRUE(refuses("out has shape [1, 1, 2, 64]", [&] { args.out.shape[0] = 1; }));
  EXPECT_TRUE(refuses("lse has shape [2, 1, 1]", [&] { args.lse.shape[2] = 1; }));
  EXPECT_TRUE(refuses("block_table has shape [1, 2]", [&] { args.block_table.shape[0] = 1; }));
  EXPECT_TRUE(refuses("seq_lens has shape [1]", [&] { args.seq_lens.shape[0] = 1; }));
  EXPECT_TRUE(refuses("sink has shape [3]", [&] { args.sink = tensor(floats.data(), LKV_FLOAT32, {3}); }));
  EXPECT_TRUE(refuses("visible has shape [3]", [&] { args.visible = integers({1, 1, 1}); }));
  EXPECT_TRUE(refuses("since qo_indptr is given", [&] { args.qo_indptr = integers({0, 1, 2}); }));
  EXPECT_TRUE(refuses("last axis must be contiguous", [&] { args.q.strides[3] = 2; }));
}

TEST_F(AbiDecode, SizesThatOverflow) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  EXPECT_TRUE(refuses("q has shape [-2,", [&] { args.q.shape[0] = -2; }));
  EXPECT_TRUE(refuses("cache.data has shape", [&] { cache.data.shape[0] = kHuge; }));
  EXPECT_TRUE(refuses("it may span at most", [&] { cache.data.strides[0] = kHuge; }));
  EXPECT_TRUE(refuses("it may span at most", [&] { args.q.strides[0] = -kHuge - 1; }));
  EXPECT_TRUE(refuses("at most 1073741824 rows", [&] {
    args.q.shape[0] = int64_t{1} << 30;
    args.q.strides[0] = 0;
  }));
}

TEST_F(AbiDecode, WaysToAddressDoNotMix) {
  EXPECT_TRUE(refuses("block_table and kv_indptr are both missing", [&] { args.block_table = {}; }));
  EXPECT_TRUE(refuses("block_table and kv_indptr are both given", [&] { args.kv_indptr = integers({0, 1, 2}); }));
  EXPECT_TRUE(refuses("indices and block_table are both given", [&] { args.indices = integers({0}); }));
  EXPECT_TRUE(refuses("seq_lens is missing", [&] { args.seq_lens = {}; }));
}

TEST_F(AbiDecode, Scales) {
  EXPECT_TRUE(refuses("sm_scale is inf", [&] { args.sm_scale = kInfinity; }));
  EXPECT_TRUE(refuses("bf16 takes none", [&] { cache.scale_value = 2; }));
  EXPECT_TRUE(refuses("only an fp8 q takes one", [&] { args.q_scale_value = 2; }));
  args.q.dtype = cache.data.dtype = LKV_FLOAT8_E4M3;
  EXPECT_TRUE(refuses("q_scale is missing", [] {}));
  args.q_scale_value = 1;
  EXPECT_TRUE(refuses("cache.scale is -inf", [&] { cache.scale_value = -kInfinity; }));
  EXPECT_TRUE(refuses("cache.scale is inf", [&] { cache.scale = tensor(&kInfinity, LKV_FLOAT32, {}); }));
  EXPECT_TRUE(refuses("must have one element", [&] { cache.scale = tensor(floats.data(), LKV_FLOAT32, {2}); }));
  EXPECT_TRUE(refuses("give one of them", [&] { args.q_scale = tensor(floats.data(), LKV_FLOAT32, {1}); }));
}

TEST_F(AbiDecode, Devices) {
  EXPECT_TRUE(refuses("seq_lens is on cuda:1 but cache.data is on cpu", [&] { args.seq_lens.device = {1, 1}; }));
  EXPECT_TRUE(refuses("q is on hip:0 but cache.data is on cpu", [&] { args.q.device = latentkv::hip(); }));
  EXPECT_TRUE(refuses("q is on a device of unknown type 7", [&] { args.q.device.type = 7; }));
}

TEST_F(AbiDecode, Alignment) {
  EXPECT_TRUE(refuses("aligned to its 2-byte elements", [&] { args.q.data = static_cast<char*>(args.q.data) + 1; }));
  for (lkv_tensor* each : {&cache.data, &args.q, &args.out, &args.lse, &args.block_table, &args.seq_lens}) {
    each->device = latentkv::cuda();
  }
  EXPECT_TRUE(refuses("on CUDA it must be aligned to 16 bytes", [&] { args.q.data = &q[1]; }));
  EXPECT_TRUE(refuses("cache.data has a stride of 196 bytes on axis 1", [&] { cache.data.strides[1] = 98; }));
  EXPECT_TRUE(refuses("out has a stride of 264 bytes on axis 0", [&] { args.out.strides[0] = 132; }));
  args.q.strides[1] = args.out.strides[1] = 3;  // of an axis of size 1
  EXPECT_NO_THROW(check_decode(args, Purpose::kRun));
}

TEST_F(AbiDecode, Overlaps) {
  EXPECT_TRUE(refuses("out overlaps q", [&] { args.out.data = q.data(); }));
  EXPECT_TRUE(refuses("out overlaps cache.data", [&] { args.out.data = &pool[800]; }));
  EXPECT_TRUE(refuses("lse overlaps out", [&] { args.lse.data = &out[64]; }));
  EXPECT_TRUE(refuses("overlaps itself", [&] { args.out.strides[2] = 32; }));
  EXPECT_TRUE(refuses("overlaps itself", [&] { args.lse.strides[0] = 0; }));
  EXPECT_TRUE(refuses("workspace overlaps out", [&] {
    args.workspace = out.data();
    args.workspace_bytes = 64;
  }));
  EXPECT_TRUE(refuses("workspace has a null address", [&] { args.workspace_bytes = 64; }));
}

TEST_F(AbiDecode, ColumnsOfOneBufferDoNotOverlap) {
  std::vector<uint16_t> both(4 * 160);
  args.q = args.out = tensor(both.data(), LKV_BFLOAT16, {2, 1, 2, 160});
  args.q.shape[3] = 96;
  args.out.shape[3] = 64;
  args.out.data = &both[95];
  EXPECT_TRUE(refuses("out overlaps q", [] {}));
  args.out.data = &both[96];
  EXPECT_TRUE(decodes());
}

TEST(Overlap, IsNeverMissed) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<uint8_t> memory(1024);
  const auto draw = [&](std::multiset<int64_t>& touched) {
    const auto up_to = [&](int most) { return static_cast<int64_t>(random() % (most + 1)); };
    const int64_t first = 500 + up_to(24);
    lkv_tensor view = tensor(&memory[first], LKV_UINT8, {1 + up_to(2), 1 + up_to(2), 1 + up_to(3)});
    view.strides[0] = 4 * (up_to(24) - 12);
    view.strides[1] = 2 * (up_to(16) - 8);
    for (int64_t i = 0; i < view.shape[0] * view.shape[1] * view.shape[2]; ++i) {
      const int64_t row = i / view.shape[2];
      touched.insert(first + row / view.shape[1] * view.strides[0] + row % view.shape[1] * view.strides[1] +
                     i % view.shape[2]);
    }
    return Argument({"view"}, view, {LKV_UINT8});
  };
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::multiset<int64_t> written_bytes;
    std::multiset<int64_t> read_bytes;
    const Argument written = draw(written_bytes);
    const Argument read = draw(read_bytes);
    try {
      written.require_sole_owner({&read});
    } catch (const Failure&) {
      continue;
    }
    ++accepted;
    for (const int64_t byte : written_bytes) ASSERT_EQ(written_bytes.count(byte) + read_bytes.count(byte), 1U);
  }
  EXPECT_GT(accepted, 500);
}

TEST_F(AbiDecode, BadTableValues) {
  EXPECT_TRUE(refuses("seq_lens[1] is 9; it must be 0 to 8", [&] { args.seq_lens = integers({5, 9}); }));
  EXPECT_TRUE(refuses("seq_lens[0] is -1", [&] { args.seq_lens = integers({-1, 3}); }));
  EXPECT_TRUE(refuses("seq_lens[0] is 4294967297", [&] { args.seq_lens = integers({(int64_t{1} << 32) + 1, 3}); }));
  EXPECT_TRUE(refuses("block_table[1, 1] is -7", [&] { args.seq_lens = integers({5, 5}); }));
  EXPECT_TRUE(refuses("visible is 4 for token 0 of request 1", [&] { args.visible = integers({5, 4}); }));
  EXPECT_TRUE(refuses("visible is -1", [&] { args.visible = integers({-1, 0}); }));
}

TEST_F(AbiDecode, BadIndptrValues) {
  args.block_table = args.seq_lens = {};
  EXPECT_TRUE(refuses("kv_indptr[2] is 1 after 2", [&] { args.kv_indptr = integers({0, 2, 1}); }));
  EXPECT_TRUE(refuses("kv_indptr[2] is 5; it must be 0 to 4", [&] { args.kv_indptr = integers({0, 2, 5}); }));
  args.kv_indptr = integers({0, 2, 3});
  EXPECT_TRUE(refuses("kv_indices[2] is 4", [&] { args.kv_indices = integers({0, 1, 4}); }));
  EXPECT_TRUE(refuses("the size of kv_indices", [&] { args.kv_indices = integers({0, 1}); }));

  args.q = tensor(q.data(), LKV_BFLOAT16, {2, 2, 96});
  args.out = tensor(out.data(), LKV_BFLOAT16, {2, 2, 64});
  args.lse = {};
  EXPECT_TRUE(refuses("qo_indptr[2] is 3", [&] { args.qo_indptr = integers({0, 1, 3}); }));
  args.qo_indptr = integers({0, 2, 2});
  args.max_q_len = 1;  // too small, and only a hint
  EXPECT_TRUE(decodes());
  EXPECT_EQ(out, std::vector<uint16_t>(out.size(), kOne));
}

TEST_F(AbiDecode, SparseSlots) {
  args.block_table = args.seq_lens = {};
  args.indices = tensor(table.data(), LKV_INT32, {2, 1, 2});
  table = {15, -1, -9, 16};
  EXPECT_TRUE(refuses("indices has 16 at entry 1 of query token 1", [] {}));
  table[3] = 0;
  EXPECT_TRUE(decodes());
}

TEST_F(AbiDecode, CopiesFromADeviceGetTheSameCheck) {
  args.visible = integers({5, 3});
  const Problem problem = check_decode(args, Purpose::kRun).job.problem;
  EXPECT_NO_THROW(check_values_on_device(DecodeJob{problem}, cpu::backend(), {}));
  table[2] = 4;
  EXPECT_THROW(check_values_on_device(DecodeJob{problem}, cpu::backend(), {}), Failure);
}

TEST_F(AbiDecode, AnEmptyBatchNeedsNoAddresses) {
  for (lkv_tensor* each : {&args.q, &args.out, &args.lse, &args.block_table, &args.seq_lens}) {
    each->shape[0] = 0;
    each->data = nullptr;
  }
  EXPECT_TRUE(decodes());
}

TEST_F(AbiDecode, QuestionsNeedNoOutputsAndReadNoValues) {
  args.out = args.lse = {};
  lengths[0] = -1;
  const latentkv::Cache view(cache);
  EXPECT_TRUE(latentkv::explain(view, args).kernel.starts_with("cpu"));
  EXPECT_NO_THROW(latentkv::workspace_size(view, args));
  EXPECT_TRUE(refused(lkv_workspace_size(&args, nullptr), LKV_ERROR_VALUE, "bytes is null"));
}

TEST_F(AbiDecode, EachThreadHasItsOwnLastError) {
  ASSERT_EQ(lkv_decode(nullptr), LKV_ERROR_VALUE);
  std::thread([] { EXPECT_EQ(lkv_set_threads(-1), LKV_ERROR_VALUE); }).join();
  EXPECT_STREQ(lkv_last_error(), "args is null; it is required");
}

}  // namespace
}  // namespace lkv::test
