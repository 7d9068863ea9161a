// Programs built against an earlier release rely on these numbers. Add to them; never change one.
#include <gtest/gtest.h>

#include <cstddef>
#include <vector>

#include "latentkv/latentkv.h"

namespace {

using Numbers = std::vector<size_t>;

TEST(AbiLayout, Tensor) {
  using T = lkv_tensor;
  EXPECT_EQ((Numbers{offsetof(lkv_device, type), offsetof(lkv_device, index), sizeof(lkv_device)}), (Numbers{0, 4, 8}));
  EXPECT_EQ((Numbers{offsetof(T, data), offsetof(T, device), offsetof(T, dtype), offsetof(T, ndim), offsetof(T, shape),
                     offsetof(T, strides), sizeof(T)}),
            (Numbers{0, 8, 16, 20, 24, 56, 88}));
}

TEST(AbiLayout, Cache) {
  using T = lkv_cache;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, data), offsetof(T, scale), offsetof(T, rope),
                     offsetof(T, format), offsetof(T, latent_dim), offsetof(T, scale_value), sizeof(T)}),
            (Numbers{0, 8, 96, 184, 272, 276, 280, 288}));
}

TEST(AbiLayout, CacheInfo) {
  using T = lkv_cache_info;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, pages), offsetof(T, page_size), offsetof(T, format),
                     offsetof(T, latent_dim), offsetof(T, rope_dim), sizeof(T)}),
            (Numbers{0, 8, 16, 24, 28, 32, 40}));
}

TEST(AbiLayout, FormatInfo) {
  using T = lkv_format_info;
  EXPECT_EQ(
      (Numbers{offsetof(T, struct_size), offsetof(T, name), offsetof(T, data_bytes), offsetof(T, scale_bytes),
               offsetof(T, rope_bytes), offsetof(T, data_dtype), offsetof(T, scale_dtype), offsetof(T, rope_dtype)}),
      (Numbers{0, 8, 16, 24, 32, 40, 44, 48}));
  EXPECT_EQ((Numbers{offsetof(T, latent_dim), offsetof(T, rope_dim), offsetof(T, has_fixed_widths),
                     offsetof(T, holds_index_keys), sizeof(T)}),
            (Numbers{52, 56, 60, 64, 72}));
}

TEST(AbiLayout, DecodeArgs) {
  using T = lkv_decode_args;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, cache), offsetof(T, q), offsetof(T, q_rope),
                     offsetof(T, q_scale), offsetof(T, out), offsetof(T, lse)}),
            (Numbers{0, 8, 16, 104, 192, 280, 368}));
  EXPECT_EQ((Numbers{offsetof(T, block_table), offsetof(T, seq_lens), offsetof(T, kv_indptr), offsetof(T, kv_indices),
                     offsetof(T, indices), offsetof(T, qo_indptr), offsetof(T, visible), offsetof(T, sink)}),
            (Numbers{456, 544, 632, 720, 808, 896, 984, 1072}));
  EXPECT_EQ((Numbers{offsetof(T, workspace), offsetof(T, workspace_bytes), offsetof(T, stream), offsetof(T, max_q_len),
                     offsetof(T, sm_scale), offsetof(T, q_scale_value), offsetof(T, flags)}),
            (Numbers{1160, 1168, 1176, 1184, 1192, 1196, 1200}));
  EXPECT_EQ((Numbers{offsetof(T, window), offsetof(T, lengths), offsetof(T, extra_cache), offsetof(T, extra_indices),
                     offsetof(T, extra_lengths), sizeof(T)}),
            (Numbers{1208, 1216, 1304, 1312, 1400, 1488}));
}

TEST(AbiLayout, IndexArgs) {
  using T = lkv_index_args;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, cache), offsetof(T, q), offsetof(T, weights),
                     offsetof(T, block_table), offsetof(T, seq_lens), offsetof(T, kv_indptr), offsetof(T, kv_indices),
                     offsetof(T, qo_indptr), offsetof(T, visible)}),
            (Numbers{0, 8, 16, 104, 192, 280, 368, 456, 544, 632}));
  EXPECT_EQ((Numbers{offsetof(T, scores), offsetof(T, chosen), offsetof(T, counts), offsetof(T, workspace),
                     offsetof(T, workspace_bytes), offsetof(T, stream), offsetof(T, max_q_len), offsetof(T, flags),
                     sizeof(T)}),
            (Numbers{720, 808, 896, 984, 992, 1000, 1008, 1016, 1024}));
}

TEST(AbiLayout, GatherArgs) {
  using T = lkv_gather_args;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, cache), offsetof(T, slots), offsetof(T, out),
                     offsetof(T, stream), offsetof(T, flags), sizeof(T)}),
            (Numbers{0, 8, 16, 104, 192, 200, 208}));
}

TEST(AbiLayout, AppendArgs) {
  using T = lkv_append_args;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, cache), offsetof(T, kv), offsetof(T, kv_rope),
                     offsetof(T, slots), offsetof(T, stream), offsetof(T, flags), sizeof(T)}),
            (Numbers{0, 8, 16, 104, 192, 280, 288, 296}));
}

TEST(AbiLayout, MergeArgs) {
  using T = lkv_merge_args;
  EXPECT_EQ((Numbers{offsetof(T, struct_size), offsetof(T, outs), offsetof(T, lses), offsetof(T, count),
                     offsetof(T, out), offsetof(T, lse), offsetof(T, stream), sizeof(T)}),
            (Numbers{0, 8, 16, 24, 32, 120, 208, 216}));
}

TEST(AbiLayout, Constants) {
  EXPECT_EQ((Numbers{LKV_OK, LKV_ERROR_TYPE, LKV_ERROR_VALUE, LKV_ERROR_UNSUPPORTED, LKV_ERROR_DEVICE}),
            (Numbers{0, 1, 2, 3, 4}));
  EXPECT_EQ((Numbers{LKV_ABSENT, LKV_BFLOAT16, LKV_FLOAT16, LKV_FLOAT32, LKV_FLOAT8_E4M3, LKV_FLOAT8_E8M0,
                     LKV_FLOAT4_E2M1X2, LKV_UINT8, LKV_INT32, LKV_INT64, LKV_FLOAT64, LKV_FLOAT8_E5M2,
                     LKV_FLOAT8_E4M3_FNUZ, LKV_BOOL, LKV_INT8, LKV_INT16, LKV_UINT16, LKV_UINT32, LKV_UINT64}),
            (Numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18}));
  EXPECT_EQ((Numbers{LKV_FORMAT_INFER, LKV_FORMAT_BF16, LKV_FORMAT_FP16, LKV_FORMAT_FP32, LKV_FORMAT_FP8,
                     LKV_FORMAT_MXFP4, LKV_FORMAT_MXFP4_ROPE16, LKV_FORMAT_FP8_DS_MLA, LKV_FORMAT_FP8_FNUZ}),
            (Numbers{0, 1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ((Numbers{LKV_FORMAT_FP8_DS_V4, LKV_FORMAT_FP8_DS_V41, LKV_FORMAT_NVFP4_DS_V41, LKV_FORMAT_NVFP4_DS_MLA,
                     LKV_FORMAT_MXFP4_BLOCK16, LKV_FORMAT_FP8_INDEX, LKV_FORMAT_MXFP4_INDEX}),
            (Numbers{9, 10, 11, 12, 13, 14, 15}));
  EXPECT_EQ((Numbers{LKV_DEVICE_CPU, LKV_DEVICE_CUDA, LKV_DEVICE_HIP}), (Numbers{0, 1, 2}));
  EXPECT_EQ((Numbers{LKV_NOT_CAUSAL, LKV_BATCH_INVARIANT, LKV_VALIDATE, LKV_NO_SATURATION, LKV_POSITIONS}),
            (Numbers{1, 2, 4, 8, 16}));
}

}  // namespace
