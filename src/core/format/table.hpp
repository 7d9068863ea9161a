// The cache formats. A format is one row of kFormats, and all other code works from what that row says.
#pragma once

#include <array>
#include <cstdint>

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

// What a code is multiplied by, and where that lies.
enum class ScaleKind : uint8_t {
  kNone,
  kPerTensor,    // one float32 for the whole cache
  kE8m0Blocks,   // a byte for each kMxBlock values, in the `scale` tensor. The latent segment's come first
  kFloatBlocks,  // a float32 for each kDsBlock values, in the row, just after the segment's codes
};

// The pairs of a codec and a scale kind that have a reader and a writer. Back ends switch on this, without a default.
enum class Coding : uint8_t { kPlain, kTensorE4m3, kFloatBlockE4m3, kE8m0BlockE2m1, kTensorFnuz };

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

  // The segment's width is a multiple of this.
  [[nodiscard]] LKV_SHARED constexpr int width_step() const {
    return scale == ScaleKind::kFloatBlocks ? kDsBlock : kWidthStep;
  }

  // Bytes for `width` values: of their codes, of the scales that follow those in the row, and of the `scale` tensor.
  [[nodiscard]] LKV_SHARED constexpr int64_t code_bytes(int64_t width) const { return width * bits() / 8; }
  [[nodiscard]] LKV_SHARED constexpr int64_t row_scale_bytes(int64_t width) const {
    return scale == ScaleKind::kFloatBlocks ? width / kDsBlock * int64_t{sizeof(float)} : 0;
  }
  [[nodiscard]] LKV_SHARED constexpr int64_t tensor_scale_bytes(int64_t width) const {
    return scale == ScaleKind::kE8m0Blocks ? width / kMxBlock : 0;
  }
};

struct Segments {
  Segment latent;
  Segment rope;
};

// Where the rope segment lies if the caller doesn't say.
enum class RopePlace : uint8_t { kInRow, kOwnTensor };

struct FormatRow {
  Format format;
  const char* name;
  Segment latent;
  Segment rope;
  RopePlace rope_place = RopePlace::kInRow;
  bool inferred = true;  // from the dtypes of its tensors

  [[nodiscard]] LKV_SHARED constexpr Segments segments() const { return {latent, rope}; }
  [[nodiscard]] LKV_SHARED constexpr bool is_quantized() const { return latent.bits() < 16; }
  [[nodiscard]] LKV_SHARED constexpr bool has_tensor_scale() const { return latent.scale == ScaleKind::kPerTensor; }

  // Of one row of the `scale` tensor.
  [[nodiscard]] LKV_SHARED constexpr int64_t tensor_scale_bytes(int64_t latent_dim, int64_t rope_dim) const {
    return latent.tensor_scale_bytes(latent_dim) + rope.tensor_scale_bytes(rope_dim);
  }
};

// In the order of lkv_format. docs/formats.md has their bytes.
inline constexpr auto kFormats = [] {
  using enum Codec;
  using enum ScaleKind;
  return std::to_array<FormatRow>({
      {Format::kBf16, "bf16", {kBf16}, {kBf16}},
      {Format::kFp16, "fp16", {kFp16}, {kFp16}},
      {Format::kFp32, "fp32", {kFp32}, {kFp32}},
      {Format::kFp8, "fp8", {kE4m3, kPerTensor}, {kE4m3, kPerTensor}},
      {Format::kMxfp4, "mxfp4", {kE2m1, kE8m0Blocks}, {kE2m1, kE8m0Blocks}},
      {Format::kMxfp4Rope16, "mxfp4_rope16", {kE2m1, kE8m0Blocks}, {kBf16}, RopePlace::kOwnTensor},
      {Format::kFp8DsMla, "fp8_ds_mla", {kE4m3, kFloatBlocks}, {kBf16}, RopePlace::kInRow, false},
      {Format::kFp8Fnuz, "fp8_fnuz", {kFnuz, kPerTensor}, {kFnuz, kPerTensor}},
  });
}();

LKV_HOST constexpr const FormatRow& format_row(Format format) { return kFormats[static_cast<int>(format) - 1]; }

static_assert(
    [] {
      for (const FormatRow& row : kFormats) {
        const ScaleKind rope = row.rope.scale;
        const bool shares_the_scale = rope == row.latent.scale && rope != ScaleKind::kFloatBlocks;
        if (&format_row(row.format) != &row) return false;
        if (!shares_the_scale && (rope != ScaleKind::kNone || row.has_tensor_scale())) return false;
      }
      return true;
    }(),
    "rows are in order, and a cache has one plane of scales or one tensor scale for both of its segments");

}  // namespace lkv
