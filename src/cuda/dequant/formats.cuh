// A row of the format table as the decode kernels see it: a type for each segment's codes, and one for its scales.
#pragma once

#include <type_traits>

#include "core/format/table.hpp"
#include "cuda/dequant/e2m1.cuh"
#include "cuda/dequant/e4m3.cuh"
#include "cuda/dequant/e8m0_scales.cuh"
#include "cuda/dequant/float_scales.cuh"

namespace lkv::cuda {

// A codec or a scale kind that is missing here fails to compile.
template <Codec>
struct CodesOf;
template <>
struct CodesOf<Codec::kBf16> : std::type_identity<Bf16Codes> {};
template <>
struct CodesOf<Codec::kFp16> : std::type_identity<Fp16Codes> {};
template <>
struct CodesOf<Codec::kE4m3> : std::type_identity<E4m3Codes> {};
template <>
struct CodesOf<Codec::kE2m1> : std::type_identity<E2m1Codes> {};

template <ScaleKind, bool ScalesRope>
struct ScalesOf;
template <>
struct ScalesOf<ScaleKind::kNone, false> : std::type_identity<NoBlockScales> {};
template <>
struct ScalesOf<ScaleKind::kPerTensor, true> : std::type_identity<NoBlockScales> {};
template <bool ScalesRope>
struct ScalesOf<ScaleKind::kE8m0Blocks, ScalesRope> : std::type_identity<E8m0Scales<ScalesRope>> {};
template <>
struct ScalesOf<ScaleKind::kFloatBlocks, false> : std::type_identity<FloatScales> {};

template <Format Id>
struct FormatTraits {
  static constexpr ScaleKind kScaleKind = format_row(Id).latent.scale;
  static constexpr bool kScalesRope = format_row(Id).rope.scale != ScaleKind::kNone;
  static constexpr bool kQuantized = format_row(Id).is_quantized();
  static constexpr bool kTensorScale = kScaleKind == ScaleKind::kPerTensor;
  static constexpr bool kMxScales = kScaleKind == ScaleKind::kE8m0Blocks;
  static constexpr bool kFloatScales = kScaleKind == ScaleKind::kFloatBlocks;
  static constexpr bool kBlockScales = kMxScales || kFloatScales;

  using Latent = typename CodesOf<format_row(Id).latent.codec>::type;
  using Rope = typename CodesOf<format_row(Id).rope.codec>::type;
  using Scales = typename ScalesOf<kScaleKind, kScalesRope>::type;
  static_assert(Rope::kBits == Latent::kBits || std::is_same_v<Rope, Bf16Codes>,
                "the kernels take a rope segment in the latent one's codec, or in bf16");
};

}  // namespace lkv::cuda
