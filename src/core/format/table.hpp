// The cache formats. A format is one row of kFormats, and all other code works from what that row says.
#pragma once

#include <array>
#include <cstdint>

#include "core/format/block_scales.hpp"
#include "core/format/codec.hpp"
#include "core/portable.hpp"
#include "latentkv/latentkv.h"

namespace lkv {

enum class Format : uint8_t {
  kBf16 = LKV_FORMAT_BF16,
  kFp16 = LKV_FORMAT_FP16,
  kFp32 = LKV_FORMAT_FP32,
  kFp8 = LKV_FORMAT_FP8,
  kMxfp4 = LKV_FORMAT_MXFP4,
  kMxfp4Rope16 = LKV_FORMAT_MXFP4_ROPE16,
  kFp8DsMla = LKV_FORMAT_FP8_DS_MLA,
  kFp8Fnuz = LKV_FORMAT_FP8_FNUZ,
  kFp8DsV4 = LKV_FORMAT_FP8_DS_V4,
  kFp8DsV41 = LKV_FORMAT_FP8_DS_V41,
  kNvfp4DsV41 = LKV_FORMAT_NVFP4_DS_V41,
  kNvfp4DsMla = LKV_FORMAT_NVFP4_DS_MLA,
  kMxfp4Block16 = LKV_FORMAT_MXFP4_BLOCK16,
  kFp8Index = LKV_FORMAT_FP8_INDEX,
  kMxfp4Index = LKV_FORMAT_MXFP4_INDEX,
};

// How one value is stored. Its number is the dtype of a tensor that holds such codes.
enum class Codec : uint8_t {
  kBf16 = LKV_BFLOAT16,
  kFp16 = LKV_FLOAT16,
  kFp32 = LKV_FLOAT32,
  kE4m3 = LKV_FLOAT8_E4M3,
  kE2m1 = LKV_FLOAT4_E2M1X2,
  kFnuz = LKV_FLOAT8_E4M3_FNUZ,
};

// The rules of a tensor scale, for either codec that takes one.
LKV_SHARED float tensor_scale_for(Codec codec, uint32_t highest_peak, uint32_t lowest_peak) {
  return codec == Codec::kFnuz ? fnuz_tensor_scale(highest_peak, lowest_peak)
                               : fp8_tensor_scale(highest_peak, lowest_peak);
}

LKV_SHARED bool tensor_scale_fits(Codec codec, uint32_t peak, float scale) {
  return kMayMeetFnuz && codec == Codec::kFnuz ? fnuz_scale_fits(peak, scale) : fp8_scale_fits(peak, scale);
}

// What a code is multiplied by. A row's block scales count through its latent segment, then its rope segment.
enum class ScaleKind : uint8_t { kNone, kPerTensor, kE8m0Blocks, kFloatBlocks, kE4m3Blocks };

// The pairs of a codec and a scale kind that have a reader and a writer. Back ends switch on this, without a default.
enum class Coding : uint8_t {
  kPlain,
  kTensorE4m3,
  kFloatBlockE4m3,
  kE8m0BlockE2m1,
  kTensorFnuz,
  kUnscaledE4m3,
  kE8m0BlockE4m3,
  kE4m3BlockE2m1,
};

// The latent or the rope part of a row.
struct Segment {
  Codec codec = Codec::kBf16;
  ScaleKind scale = ScaleKind::kNone;
  Coding coding = Coding::kPlain;

  constexpr Segment() = default;
  consteval Segment(Codec stored, ScaleKind scaled = ScaleKind::kNone) : codec(stored), scale(scaled) {
    if (codec == Codec::kE4m3 && scale == ScaleKind::kPerTensor) {
      coding = Coding::kTensorE4m3;
    } else if (codec == Codec::kE4m3 && scale == ScaleKind::kFloatBlocks) {
      coding = Coding::kFloatBlockE4m3;
    } else if (codec == Codec::kE2m1 && scale == ScaleKind::kE8m0Blocks) {
      coding = Coding::kE8m0BlockE2m1;
    } else if (codec == Codec::kFnuz && scale == ScaleKind::kPerTensor) {
      coding = Coding::kTensorFnuz;
    } else if (codec == Codec::kE4m3 && scale == ScaleKind::kNone) {
      coding = Coding::kUnscaledE4m3;
    } else if (codec == Codec::kE4m3 && scale == ScaleKind::kE8m0Blocks) {
      coding = Coding::kE8m0BlockE4m3;
    } else if (codec == Codec::kE2m1 && scale == ScaleKind::kE4m3Blocks) {
      coding = Coding::kE4m3BlockE2m1;
    } else if (bits() < 16 || scale != ScaleKind::kNone) {
      __builtin_abort();  // not a constant expression, so a pair without a Coding fails to compile
    }
  }

  [[nodiscard]] LKV_SHARED constexpr int bits() const {
    switch (codec) {
      case Codec::kFp32:
        return 32;
      case Codec::kBf16:
      case Codec::kFp16:
        return 16;
      case Codec::kE4m3:
      case Codec::kFnuz:
        return 8;
      case Codec::kE2m1:
        return 4;
    }
    __builtin_unreachable();
  }

  [[nodiscard]] LKV_SHARED constexpr bool has_block_scales() const {
    return scale != ScaleKind::kNone && scale != ScaleKind::kPerTensor;
  }

  [[nodiscard]] LKV_SHARED constexpr int64_t code_bytes(int64_t width) const { return width * bits() / 8; }
};

struct Segments {
  Segment latent;
  Segment rope;
};

struct Widths {
  int32_t latent = 0;
  int32_t rope = 0;
};

// Where the rope segment lies if the caller doesn't say.
enum class RopePlace : uint8_t { kInRow, kOwnTensor };

struct FormatRow {
  Format format;
  const char* name;
  Segment latent;
  Segment rope;
  BlockScales blocks = {};
  RopePlace rope_place = RopePlace::kInRow;
  Widths fixed = {};       // zeros: it takes any
  int32_t value_tail = 0;  // the last latent values that are stored as the rope segment, though the output has them
  bool inferred = false;   // from the dtypes of its tensors
  bool holds_index_keys = false;

  [[nodiscard]] LKV_SHARED constexpr Segments segments() const { return {latent, rope}; }
  [[nodiscard]] LKV_SHARED constexpr bool is_quantized() const { return latent.bits() < 16; }
  [[nodiscard]] LKV_SHARED constexpr bool has_tensor_scale() const { return latent.scale == ScaleKind::kPerTensor; }
  [[nodiscard]] LKV_SHARED constexpr bool has_fixed_widths() const { return fixed.latent != 0; }

  // A segment's width is a multiple of this.
  [[nodiscard]] LKV_SHARED constexpr int width_step(Segment segment) const {
    return segment.has_block_scales() ? max<int>(blocks.block, kWidthStep) : kWidthStep;
  }

  // How many of a row's values each segment stores.
  [[nodiscard]] LKV_SHARED constexpr Widths stored(Widths row) const {
    return {row.latent - value_tail, row.rope + value_tail};
  }

  // Of one token's block scales. A value tail leaves a spare byte where its scale would be.
  [[nodiscard]] LKV_SHARED constexpr int64_t scale_bytes(Widths row) const {
    if (!latent.has_block_scales()) return 0;
    const int64_t count = (row.latent + (rope.has_block_scales() ? row.rope : 0)) / blocks.block;
    return latent.scale == ScaleKind::kFloatBlocks ? count * int64_t{sizeof(float)} : count;
  }

  // Of one row of the `scale` tensor, in a format that needs one.
  [[nodiscard]] LKV_SHARED constexpr int64_t tensor_scale_bytes(int32_t latent_dim, int32_t rope_dim) const {
    return blocks.place == ScalePlace::kOwnTensor ? scale_bytes({latent_dim, rope_dim}) : 0;
  }
};

// In the order of lkv_format. docs/formats.md has their bytes.
inline constexpr auto kFormats = [] {
  using enum Codec;
  using enum ScaleKind;
  using enum ScaleRule;
  using enum ScalePlace;
  return std::to_array<FormatRow>({
      {.format = Format::kBf16, .name = "bf16", .latent = {kBf16}, .rope = {kBf16}, .inferred = true},
      {.format = Format::kFp16, .name = "fp16", .latent = {kFp16}, .rope = {kFp16}, .inferred = true},
      {.format = Format::kFp32, .name = "fp32", .latent = {kFp32}, .rope = {kFp32}, .inferred = true},
      {.format = Format::kFp8,
       .name = "fp8",
       .latent = {kE4m3, kPerTensor},
       .rope = {kE4m3, kPerTensor},
       .inferred = true},
      {.format = Format::kMxfp4,
       .name = "mxfp4",
       .latent = {kE2m1, kE8m0Blocks},
       .rope = {kE2m1, kE8m0Blocks},
       .blocks = {kEven, kOwnTensor, kMxBlock},
       .inferred = true},
      {.format = Format::kMxfp4Rope16,
       .name = "mxfp4_rope16",
       .latent = {kE2m1, kE8m0Blocks},
       .rope = {kBf16},
       .blocks = {kEven, kOwnTensor, kMxBlock},
       .rope_place = RopePlace::kOwnTensor,
       .inferred = true},
      {.format = Format::kFp8DsMla,
       .name = "fp8_ds_mla",
       .latent = {kE4m3, kFloatBlocks},
       .rope = {kBf16},
       .blocks = {kPowerOfTwo, kAfterLatent, kDsBlock}},
      {.format = Format::kFp8Fnuz,
       .name = "fp8_fnuz",
       .latent = {kFnuz, kPerTensor},
       .rope = {kFnuz, kPerTensor},
       .inferred = true},
      {.format = Format::kFp8DsV4,
       .name = "fp8_ds_v4",
       .latent = {kE4m3, kE8m0Blocks},
       .rope = {kBf16},
       .blocks = {kFlooredPowerOfTwo, kAfterPage, 64},
       .fixed = {512, 0},
       .value_tail = 64},
      {.format = Format::kFp8DsV41,
       .name = "fp8_ds_v41",
       .latent = {kE4m3, kE8m0Blocks},
       .rope = {kE4m3, kE8m0Blocks},
       .blocks = {kFlooredPowerOfTwo, kAfterRowOrOwnTensor, 32},
       .fixed = {512, 0}},
      {.format = Format::kNvfp4DsV41,
       .name = "nvfp4_ds_v41",
       .latent = {kE2m1, kE4m3Blocks},
       .rope = {kE2m1, kE4m3Blocks},
       .blocks = {kNearest, kAfterRowOrOwnTensor, 16},
       .fixed = {512, 0}},
      {.format = Format::kNvfp4DsMla,
       .name = "nvfp4_ds_mla",
       .latent = {kE2m1, kE4m3Blocks},
       .rope = {kE4m3},
       .blocks = {.rule = kNearestByReciprocal, .place = kAfterRow, .block = 16, .transposed = true},
       .fixed = {512, 64}},
      {.format = Format::kMxfp4Block16,
       .name = "mxfp4_block16",
       .latent = {kE2m1, kE8m0Blocks},
       .rope = {kE2m1, kE8m0Blocks},
       .blocks = {kCeilingTiesAway, kOwnTensor, 16}},
      {.format = Format::kFp8Index,
       .name = "fp8_index",
       .latent = {kE4m3, kFloatBlocks},
       .rope = {kE4m3, kFloatBlocks},
       .blocks = {kFlooredPowerOfTwo, kAfterPage, 128},
       .fixed = {128, 0},
       .holds_index_keys = true},
      {.format = Format::kMxfp4Index,
       .name = "mxfp4_index",
       .latent = {kE2m1, kE8m0Blocks},
       .rope = {kE2m1, kE8m0Blocks},
       .blocks = {kCeiling, kAfterPage, kMxBlock},
       .fixed = {128, 0},
       .holds_index_keys = true},
  });
}();

LKV_HOST constexpr const FormatRow& format_row(Format format) { return kFormats[static_cast<int>(format) - 1]; }

static_assert(
    [] {
      for (const FormatRow& row : kFormats) {
        const ScaleKind rope = row.rope.scale;
        if (&format_row(row.format) != &row || row.blocks.block > kLargestBlock) return false;
        if (rope != row.latent.scale && (rope != ScaleKind::kNone || row.has_tensor_scale())) return false;
        if (row.latent.has_block_scales() != (row.blocks.rule != ScaleRule::kNoBlocks)) return false;
      }
      return true;
    }(),
    "rows are in order, and a cache has one plane of scales or one tensor scale for both of its segments");

}  // namespace lkv
