// The cache formats as the decode kernels see them: the codes of a row's two parts, and what scales them.
#pragma once

#include "core/views.hpp"
#include "cuda/formats/codes.cuh"
#include "cuda/formats/dispatch.hpp"
#include "cuda/formats/scales.cuh"

namespace lkv::cuda {

template <Format Id, class LatentCodes, class RopeCodes, class BlockScales>
struct FormatOf {
  static constexpr Format kId = Id;
  using Latent = LatentCodes;
  using Rope = RopeCodes;
  using Scales = BlockScales;
};

using Bf16Codes = HalfCodes<Element::kBf16>;
using Fp16Codes = HalfCodes<Element::kF16>;

struct Bf16 : FormatOf<Format::kBf16, Bf16Codes, Bf16Codes, NoScales> {};
struct Fp16 : FormatOf<Format::kFp16, Fp16Codes, Fp16Codes, NoScales> {};
struct Fp8 : FormatOf<Format::kFp8, E4m3Codes, E4m3Codes, NoScales> {};
struct Fp8DsMla : FormatOf<Format::kFp8DsMla, E4m3Codes, Bf16Codes, FloatScales> {};
struct Mxfp4 : FormatOf<Format::kMxfp4, E2m1Codes, E2m1Codes, E8m0Scales<true>> {};
struct Mxfp4Rope16 : FormatOf<Format::kMxfp4Rope16, E2m1Codes, Bf16Codes, E8m0Scales<false>> {};

}  // namespace lkv::cuda
