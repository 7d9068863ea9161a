// An octet as a cache stores it, and its values. These give the bits that core/format/codec.hpp does, but convert a
// pair of codes at a time, through fp16, to keep up with memory.
#pragma once

#include "gpu/octet.cuh"

namespace lkv::gpu {

constexpr uint32_t kSignsOfPair = 0x80008000U;

// Moved into an fp16's fields, a code is 2^-8 times its value. Only NaN's magnitude carries into the top exponent bit.
template <class Wave>
__device__ __forceinline__ Octet octet_from_e4m3(const Packet<2>& codes) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t on_top = codes.word[i / 2] << (i % 2 == 0 ? 8 : 0);  // of each half: two codes that are 2 apart
    const uint32_t magnitudes = on_top >> 1 & 0x3f803f80U;
    const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
    const float2 pair = Wave::floats_from_f16x2((on_top & kSignsOfPair) | magnitudes | nans);
    octet.value[i / 2 * 4 + i % 2] = pair.x * 0x1p8F;
    octet.value[i / 2 * 4 + i % 2 + 2] = pair.y * 0x1p8F;
  }
  return octet;
}

// There an e2m1 code is 2^-14 times its value.
template <class Wave>
__device__ __forceinline__ Octet octet_from_e2m1(const Packet<1>& codes) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t on_top = codes.word[0] << (12 - 4 * i);  // two codes that are 4 apart
    const float2 pair = Wave::floats_from_f16x2((on_top & kSignsOfPair) | (on_top >> 3 & 0x0e000e00U));
    octet.value[i] = pair.x * 0x1p14F;
    octet.value[i + 4] = pair.y * 0x1p14F;
  }
  return octet;
}

// Loading one waits for nothing, so that a thread can have several in flight.
template <Codec Codes, ScaleKind Scale>
struct StoredOctet {
  static constexpr int kWords = Segment(Codes, Scale).bits() / 4;

  Packet<kWords> codes;
  uint32_t scale = 0;

  // On a GPU, codes are aligned to 4 bytes at least.
  template <bool Aligned>
  __device__ __forceinline__ void load_codes(const uint8_t* from) {
    if constexpr (Aligned) {
      codes = *reinterpret_cast<const Packet<kWords>*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) codes.word[i] = reinterpret_cast<const uint32_t*>(from)[i];
    }
  }

  __device__ __forceinline__ void load_scale(const uint8_t* row_scales, int32_t index) {
    if constexpr (Scale == ScaleKind::kFloatBlocks) scale = reinterpret_cast<const uint32_t*>(row_scales)[index];
    if constexpr (Scale == ScaleKind::kE8m0Blocks || Scale == ScaleKind::kE4m3Blocks) scale = row_scales[index];
  }

  template <class Wave>
  [[nodiscard]] __device__ __forceinline__ Octet values(float tensor_scale) const {
    const Octet unscaled = code_values<Wave>();
    if constexpr (Scale == ScaleKind::kNone) return unscaled;
    const float factor = Scale == ScaleKind::kPerTensor ? tensor_scale : block_scale<Wave>();
    return Octet::of([&](int i) { return unscaled.value[i] * factor; });
  }

 private:
  template <class Wave>
  [[nodiscard]] __device__ __forceinline__ Octet code_values() const {
    if constexpr (Codes == Codec::kE2m1) {
      return octet_from_e2m1<Wave>(codes);
    } else if constexpr (Codes == Codec::kE4m3) {
      return octet_from_e4m3<Wave>(codes);
    } else if constexpr (Codes == Codec::kFnuz) {
      return Octet::of([&](int i) { return from_fnuz(code_at(codes, i)); });
    } else if constexpr (Codes == Codec::kFp32) {
      return bits_as<Octet>(codes);
    } else {
      return PlainOctet{codes, {}}.decode<Wave>(scalar_of(Codes));
    }
  }

  template <class Wave>
  [[nodiscard]] __device__ __forceinline__ float block_scale() const {
    if constexpr (Scale == ScaleKind::kE8m0Blocks) return from_e8m0(scale);
    if constexpr (Scale == ScaleKind::kE4m3Blocks) return octet_from_e4m3<Wave>({scale}).value[0];
    return bits_as<float>(scale);
  }
};

}  // namespace lkv::gpu
