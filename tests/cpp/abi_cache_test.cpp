// How the C ABI reads a cache's tensors, and what append, dequantize and merge refuse.
#include <array>
#include <cmath>

#include "abi_call.hpp"

namespace lkv::test {
namespace {

using AbiCache = AbiCall;
using Info = std::array<int64_t, 4>;  // pages, page size, format, rope_dim

Info describe(const lkv_cache& fields) {
  const lkv_cache_info info = latentkv::Cache(fields).info();
  return {info.pages, info.page_size, info.format, info.rope_dim};
}

TEST_F(AbiCache, ShapesOfData) {
  EXPECT_EQ(describe(cache), (Info{4, 4, LKV_FORMAT_BF16, 32}));
  cache.data = tensor(pool.data(), LKV_FLOAT16, {16, 96});
  EXPECT_EQ(describe(cache), (Info{16, 1, LKV_FORMAT_FP16, 32}));
  cache.data = tensor(pool.data(), LKV_FLOAT8_E4M3, {2, 8, 1, 64});
  EXPECT_EQ(describe(cache), (Info{2, 8, LKV_FORMAT_FP8, 0}));
  cache.data = tensor(pool.data(), LKV_FLOAT32, {2, 1, 3, 128});
  EXPECT_EQ(describe(cache), (Info{2, 3, LKV_FORMAT_FP32, 64}));
  EXPECT_TRUE(refuses("one more axis, of size 1", [&] { cache.data.shape[1] = 2; }));
  EXPECT_TRUE(refuses("page_size must be 1 to", [&] { cache.data.shape[2] = 0; }));
}

TEST_F(AbiCache, Widths) {
  EXPECT_TRUE(refuses("cache.latent_dim is 48", [&] { cache.latent_dim = 48; }));
  EXPECT_TRUE(refuses("last axis must be at least 512", [&] { cache.latent_dim = 0; }));
  EXPECT_TRUE(refuses("gives 16 rope values", [&] { cache.data.shape[2] = 80; }));
  cache.rope = tensor(&pool[64], LKV_BFLOAT16, {4, 4, 96});
  cache.rope.shape[2] = 32;
  EXPECT_TRUE(refuses("must be 64, since cache.rope is given", [] {}));
  cache.data.shape[2] = 64;
  EXPECT_TRUE(refuses("cache.rope has shape [3, 4, 32]", [&] { cache.rope.shape[0] = 3; }));
  EXPECT_TRUE(decodes());
}

TEST_F(AbiCache, Formats) {
  EXPECT_TRUE(refuses("cache.format is 99", [&] { cache.format = 99; }));
  EXPECT_TRUE(refuses("cache.format is missing", [&] { cache.data.dtype = LKV_UINT8; }));
  EXPECT_TRUE(refuses("cache.data has dtype bfloat16", [&] { cache.format = LKV_FORMAT_FP8; }, LKV_ERROR_TYPE));
  cache.data = tensor(pool.data(), LKV_UINT8, {2, 2, 656});
  cache.format = LKV_FORMAT_FP8_DS_MLA;
  EXPECT_TRUE(refuses("multiple of 128", [] {}));
  cache.latent_dim = 0;
  EXPECT_EQ(describe(cache), (Info{2, 2, LKV_FORMAT_FP8_DS_MLA, 64}));
}

TEST_F(AbiCache, BlockScales) {
  cache.data = tensor(pool.data(), LKV_FLOAT4_E2M1X2, {4, 4, 48});
  EXPECT_TRUE(refuses("cache.scale is missing", [] {}));
  cache.scale = tensor(floats.data(), LKV_FLOAT8_E8M0, {20, 8});
  EXPECT_EQ(describe(cache), (Info{4, 4, LKV_FORMAT_MXFP4, 32}));
  EXPECT_TRUE(refuses("[16 or more, 3 or more] or [4, 4, 3 or more]", [&] { cache.scale.shape[0] = 15; }));
  EXPECT_TRUE(refuses("cache.scale has shape [20, 2]", [&] { cache.scale.shape[1] = 2; }));
  EXPECT_TRUE(refuses("cache.rope is missing", [&] { cache.format = LKV_FORMAT_MXFP4_ROPE16; }));

  cache.data.shape[2] = 32;
  cache.scale = tensor(floats.data(), LKV_UINT8, {4, 4, 2});
  cache.rope = tensor(pool.data(), LKV_BFLOAT16, {4, 4, 32});
  EXPECT_EQ(describe(cache), (Info{4, 4, LKV_FORMAT_MXFP4_ROPE16, 32}));
}

TEST_F(AbiCache, AppendChecksEverySlotBeforeItWrites) {
  lkv_append_args append{sizeof append, &cache, tensor(floats.data(), LKV_FLOAT32, {2, 96}), {}, {}, nullptr, 0};
  append.slots = integers({0, 16});
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "slots[1] is 16"));
  append.slots = integers({0});
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "slots has shape [1]; it must be [2]"));
  append.slots = integers({-1, 15});
  ASSERT_EQ(lkv_append(&append), LKV_OK);
  EXPECT_EQ(pool[15 * 96 - 1], kOne);
  EXPECT_EQ(pool[15 * 96], 0);
}

TEST_F(AbiCache, AppendTakesTheStructOfTheFirstRelease) {
  lkv_append_args append{
      offsetof(lkv_append_args, flags), &cache, tensor(floats.data(), LKV_FLOAT32, {1, 96}), {}, {}, nullptr, 0};
  append.flags = ~append.flags;  // beyond that struct, so it must not be read
  ASSERT_EQ(lkv_append(&append), LKV_OK) << lkv_last_error();
  EXPECT_EQ(pool[95], 0);
  append.struct_size = sizeof append;
  EXPECT_EQ(lkv_append(&append), LKV_ERROR_VALUE);
}

TEST_F(AbiCache, FormatsDescribeTheirRows) {
  std::string rows;
  lkv_format_info info{};
  info.struct_size = sizeof info;
  for (lkv_format format = 1; format <= lkv_format_count(); ++format) {
    ASSERT_EQ(lkv_format_describe(format, 0, 64, &info), LKV_OK);
    rows += info.name;
    for (const int64_t bytes : {info.data_bytes, info.scale_bytes, info.rope_bytes})
      rows += ' ' + std::to_string(bytes);
    rows += "; ";
  }
  EXPECT_EQ(rows,
            "bf16 1152 0 0; fp16 1152 0 0; fp32 2304 0 0; fp8 576 0 0; mxfp4 288 18 0; mxfp4_rope16 256 16 128; "
            "fp8_ds_mla 656 0 0; fp8_fnuz 576 0 0; fp8_ds_v4 584 0 0; fp8_ds_v41 528 0 0; nvfp4_ds_v41 288 0 0; "
            "nvfp4_ds_mla 352 0 0; mxfp4_block16 288 36 0; fp8_index 132 0 0; mxfp4_index 68 0 0; ");
  EXPECT_TRUE(refused(lkv_format_describe(LKV_FORMAT_FP8_DS_V4, 512, 64, &info), LKV_ERROR_VALUE, "it must be 0"));
  EXPECT_TRUE(refused(lkv_format_describe(0, 512, 64, &info), LKV_ERROR_VALUE, "format is 0"));
  EXPECT_TRUE(refused(lkv_format_describe(LKV_FORMAT_MXFP4, 512, 48, &info), LKV_ERROR_VALUE, "rope_dim is 48"));
}

TEST_F(AbiCache, AppendNeedsMemoryOfItsOwn) {
  lkv_append_args append{sizeof append, &cache, tensor(pool.data(), LKV_BFLOAT16, {2, 96}), {}, {}, nullptr, 0};
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "cache.data overlaps kv"));
  append.kv = tensor(floats.data(), LKV_BFLOAT16, {17, 96});
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "kv has 17 rows"));
  append.kv.shape[0] = 2;
  cache.data.strides[0] = 0;
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "overlaps itself"));
}

TEST_F(AbiCache, DequantizeAndFp8Scale) {
  lkv_tensor values = tensor(floats.data(), LKV_FLOAT32, {4, 4, 64});
  EXPECT_TRUE(refused(lkv_dequantize(&cache, &values, nullptr), LKV_ERROR_VALUE, "it must be [4, 4, 96]"));
  EXPECT_TRUE(refused(lkv_dequantize(&cache, nullptr, nullptr), LKV_ERROR_VALUE, "out is null"));
  values = tensor(floats.data(), LKV_FLOAT32, {4, 4, 96});
  latentkv::dequantize(latentkv::Cache(cache), values);
  EXPECT_EQ(floats, std::vector<float>(floats.size(), 1));

  const lkv_tensor scale = tensor(lse.data(), LKV_FLOAT32, {1});
  EXPECT_TRUE(refused(lkv_fp8_scale(&values, &args.lse, nullptr), LKV_ERROR_VALUE, "scale has shape [2, 1, 2]"));
  latentkv::fp8_scale(values, scale);
  EXPECT_FLOAT_EQ(lse[0], 16.0F / 448);
}

TEST_F(AbiCache, Gather) {
  lkv_gather_args call{};
  call.slots = integers({-1, 15});
  call.out = tensor(floats.data(), LKV_FLOAT32, {2, 96});
  latentkv::gather(latentkv::Cache(cache), call);
  EXPECT_EQ(std::vector<float>(floats.begin() + 95, floats.begin() + 97), (std::vector<float>{0, 1}));
}

// Key i is all 2^i, and the one head's query all 1.
TEST_F(AbiCache, TheIndexer) {
  std::vector<uint8_t> bytes(4 * latentkv::describe_format(LKV_FORMAT_FP8_INDEX).data_bytes);
  lkv_cache fields{};
  fields.data = tensor(bytes.data(), LKV_UINT8, {1, 4, 132});
  fields.format = LKV_FORMAT_FP8_INDEX;
  const latentkv::Cache keys(fields);
  for (int i = 0; i < 4 * 128; ++i) floats[i] = static_cast<float>(1 << i / 128);
  lkv_append_args rows{};
  rows.kv = tensor(floats.data(), LKV_FLOAT32, {4, 128});
  latentkv::append(keys, rows);

  const float weight = 0.5F;
  lkv_index_args call{};
  call.q = tensor(pool.data(), LKV_BFLOAT16, {1, 1, 128});
  call.weights = tensor(&weight, LKV_FLOAT32, {1, 1});
  call.kv_indptr = integers({0, 1});
  call.scores = tensor(lse.data(), LKV_FLOAT32, {1, 4});
  latentkv::index_scores(keys, call);
  EXPECT_EQ(lse, (std::vector<float>{64, 128, 256, 512}));

  std::vector<int32_t> chosen(2);
  call.scores = {};
  call.chosen = tensor(chosen.data(), LKV_INT32, {1, 2});
  EXPECT_EQ(latentkv::index_workspace_size(keys, call), 0);
  latentkv::select(keys, call);
  EXPECT_EQ(chosen, (std::vector<int32_t>{2, 3}));
}

TEST_F(AbiCache, Merge) {
  std::array outs{tensor(pool.data(), LKV_BFLOAT16, {2, 1, 2, 64}), tensor(&pool[256], LKV_BFLOAT16, {2, 1, 2, 64})};
  const std::array lses{tensor(floats.data(), LKV_FLOAT32, {2, 1, 2}), tensor(&floats[4], LKV_FLOAT32, {2, 1, 2})};
  lkv_merge_args merge{sizeof merge, outs.data(), lses.data(), 0, args.out, args.lse, nullptr};
  EXPECT_TRUE(refused(lkv_merge(&merge), LKV_ERROR_VALUE, "count, the number of outs, is 0"));
  merge.count = 2;
  merge.out = outs[1];
  EXPECT_TRUE(refused(lkv_merge(&merge), LKV_ERROR_VALUE, "out overlaps outs[1]"));
  merge.out = args.out;
  outs[1].shape[0] = 1;
  EXPECT_TRUE(refused(lkv_merge(&merge), LKV_ERROR_VALUE, "outs[1] has shape [1, 1, 2, 64]"));

  outs[1].shape[0] = 2;
  latentkv::merge(outs, lses, args.out, args.lse);
  EXPECT_EQ(out, std::vector<uint16_t>(out.size(), kOne));
  EXPECT_NEAR(lse[3], std::log(2.0), 1e-6);
}

TEST_F(AbiCache, EveryCallRefusesMixedDevices) {
  const lkv_tensor host = tensor(floats.data(), LKV_FLOAT32, {4, 4, 96});
  const lkv_tensor gpu = tensor(floats.data(), LKV_FLOAT32, {4, 4, 96}, latentkv::cuda());
  const lkv_append_args append{sizeof append, &cache, gpu, {}, {}, nullptr, 0};
  EXPECT_TRUE(refused(lkv_append(&append), LKV_ERROR_VALUE, "kv is on cuda:0 but cache.data is on cpu"));
  EXPECT_TRUE(refused(lkv_dequantize(&cache, &gpu, nullptr), LKV_ERROR_VALUE, "out is on cuda:0 but cache.data"));
  const lkv_tensor scale = tensor(lse.data(), LKV_FLOAT32, {1});
  EXPECT_TRUE(refused(lkv_fp8_scale(&gpu, &scale, nullptr), LKV_ERROR_VALUE, "scale is on cpu but kv is on cuda:0"));
  const lkv_merge_args merge{sizeof merge, &host, &scale, 1, gpu, {}, nullptr};
  EXPECT_TRUE(refused(lkv_merge(&merge), LKV_ERROR_VALUE, "out is on cuda:0 but outs[0] is on cpu"));
}

TEST_F(AbiCache, TheCppHeaderThrowsTheStatusAndMessage) {
  cache.data.dtype = LKV_INT8;
  try {
    describe(cache);
    FAIL() << "int8 is no format";
  } catch (const latentkv::Error& error) {
    EXPECT_EQ(error.status(), LKV_ERROR_TYPE);
    EXPECT_TRUE(std::string(error.what()).starts_with("cache.data has dtype int8"));
  }
}

}  // namespace
}  // namespace lkv::test
