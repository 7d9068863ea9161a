// Cache rows to float32, in every format.
#pragma once

#include "cpu/kernels/vectors.hpp"

namespace lkv::cpu {

// Block readers give fp8 values divided by this. It is what moving their bits into an fp16 gives, and decode can make
// up for it once, outside its loops.
LKV_SHARED constexpr float shortfall_of(Scalar fp8) { return fp8 == Scalar::kFnuz ? 128 : 256; }

// Takes sign-extended codes in 16-bit lanes. The shift leaves a copy of the sign in the exponent's top bit, which must
// be set for NaN alone. In e4m3, only that code carries into the bit when it is incremented.
template <Scalar Type, class Words>
LKV_SHARED Words fp8_as_fp16(Words codes) {
  const Words shifted = codes << 7;
  if constexpr (Type == Scalar::kFnuz) {
    return (shifted & 0xBFFF) | bits_as<Words>(shifted == 0xC000);
  } else {
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
}

// The block readers, by the scalar codecs, for sets that have no better way.
template <class Isa>
struct ScalarBlocks {
  template <class Value>
  LKV_SHARED static auto block_of(const Value& value) {
    float values[kBlock];
    for (int i = 0; i < kBlock; ++i) values[i] = value(i);
    return load<Block<Isa>>(values);
  }

  LKV_SHARED static auto read_bf16(const uint8_t* codes) {
    return block_of([&](int i) { return from_bf16(load<uint16_t>(codes + 2 * i)); });
  }
  LKV_SHARED static auto read_fp16(const uint8_t* codes) {
    return block_of([&](int i) { return from_fp16(load<uint16_t>(codes + 2 * i)); });
  }
  template <Scalar Type>
  LKV_SHARED static auto read_fp8(const uint8_t* codes) {
    return block_of([&](int i) {
      return (Type == Scalar::kFnuz ? from_fnuz(codes[i]) : from_e4m3(codes[i])) / shortfall_of(Type);
    });
  }
  LKV_SHARED static auto read_mxfp4(const uint8_t* pairs, uint8_t scale) {
    uint8_t codes[kBlock];
    for (int i = 0; i < kBlock / 2; ++i) {
      codes[2 * i] = pairs[i];
      codes[2 * i + 1] = pairs[i] >> 4;
    }
    return block_of([&](int i) { return from_mxfp4(codes[i], scale); });
  }
};

// Reads `blocks` blocks of plain values, and puts each `stride` floats after the last.
template <class Isa>
LKV_SHARED void read_blocks(Scalar type, const uint8_t* source, int64_t blocks, float* target, int64_t stride) {
  const auto each = [&](int64_t bytes, const auto& read) {
    for (int64_t i = 0; i < blocks; ++i) read(source + i * bytes * kBlock).store_to(target + i * stride);
  };
  switch (type) {
    case Scalar::kBf16:
      return each(2, [](const uint8_t* block) { return Isa::read_bf16(block); });
    case Scalar::kFp16:
      return each(2, [](const uint8_t* block) { return Isa::read_fp16(block); });
    case Scalar::kE4m3:
      return each(1, [](const uint8_t* block) { return Isa::template read_fp8<Scalar::kE4m3>(block); });
    case Scalar::kFnuz:
      return each(1, [](const uint8_t* block) { return Isa::template read_fp8<Scalar::kFnuz>(block); });
    case Scalar::kFp32:
      return each(4, [](const uint8_t* block) {
        Block<Isa> values;
        LKV_UNROLLED for (int i = 0; i < Block<Isa>::kVectors; ++i) {
          values.vectors[i] = load<typename Isa::Floats>(block + i * sizeof(typename Isa::Floats));
        }
        return values;
      });
  }
}

// Values under a tensor scale come without it, and short by shortfall_of their type.
template <class Isa>
LKV_SHARED void read_segment(Segment segment, const uint8_t* codes, const uint8_t* scales, int64_t blocks,
                             float* target, int64_t stride) {
  switch (segment.coding) {
    case Coding::kPlain:
    case Coding::kTensorE4m3:
    case Coding::kTensorFnuz:
      return read_blocks<Isa>(scalar_of(segment.codec), codes, blocks, target, stride);
    case Coding::kE8m0BlockE2m1:
      for (int64_t i = 0; i < blocks; ++i)
        Isa::read_mxfp4(codes + i * kBlock / 2, scales[i]).store_to(target + i * stride);
      return;
    case Coding::kFloatBlockE4m3:
      for (int64_t i = 0; i < blocks; ++i) {
        const auto scale = load<float>(scales + i / (kDsBlock / kBlock) * sizeof(float));
        const auto values = Isa::template read_fp8<Scalar::kE4m3>(codes + i * kBlock);
        values.times(shortfall_of(Scalar::kE4m3)).times(scale).store_to(target + i * stride);
      }
      return;
  }
}

// Reads a row, latent blocks first.
template <class Isa>
LKV_SHARED void read_unscaled_row(const CacheView& cache, CacheRow row, float* target, int64_t stride) {
  const FormatRow& format = format_row(cache.format);
  const int64_t latent_blocks = cache.latent_dim / kBlock;
  read_segment<Isa>(format.latent, row.latent, row.scales, latent_blocks, target, stride);
  read_segment<Isa>(format.rope, row.rope, row.scales + format.latent.tensor_scale_bytes(cache.latent_dim),
                    cache.rope_dim / kBlock, target + latent_blocks * stride, stride);
}

template <class Isa>
void read_row(const CacheView& cache, CacheRow row, float* values) {
  read_unscaled_row<Isa>(cache, row, values, kBlock);
  const FormatRow& format = format_row(cache.format);
  if (!format.has_tensor_scale()) return;
  const float shortfall = shortfall_of(scalar_of(format.latent.codec));
  const float scale = cache.tensor_scale.get();
  const int32_t width = cache.latent_dim + cache.rope_dim;
  for (int32_t i = 0; i < width; ++i) values[i] = values[i] * shortfall * scale;
}

}  // namespace lkv::cpu
