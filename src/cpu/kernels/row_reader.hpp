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

// For tables that are made at compile time. It takes a code under 128, and knows no NaN.
constexpr float e4m3_magnitude(int code) {
  return static_cast<float>(code < 8 ? code : (8 + code % 8) << (code / 8 - 1)) / 512;
}

// Scale bytes as floats. A look-up takes fewer instructions than the conversion.
struct ScaleTables {
  float e4m3[256];
  float e8m0[256];
};

inline constexpr ScaleTables kScaleTables = [] {
  constexpr float kNan = __builtin_bit_cast(float, kNanBits);
  ScaleTables tables{};
  for (int code = 0; code < 128; ++code) {
    tables.e4m3[code] = code == kE4m3Nan ? kNan : e4m3_magnitude(code);
    tables.e4m3[code + 128] = code == kE4m3Nan ? kNan : -tables.e4m3[code];
  }
  tables.e8m0[0] = 0x1p-127F;
  for (int code = 1; code < 256; ++code) tables.e8m0[code] = code == kE8m0Nan ? kNan : 2 * tables.e8m0[code - 1];
  return tables;
}();

// Consecutive blocks of one segment of a row.
struct BlockRun {
  Segment segment;
  BlockScales layout;
  const uint8_t* codes;   // the first block's
  const uint8_t* scales;  // the whole row's
  int32_t column;         // the first block's, in the row
  int32_t blocks;
};

// Gives visit(i, values) each block's true values, for a coding that is neither plain nor under a tensor scale.
template <class Isa, class Visit>
LKV_SHARED void read_scaled_blocks(const BlockRun& run, const Visit& visit) {
  constexpr uint8_t kUnitScale = 127;
  const uint8_t* codes = run.codes;
  const uint8_t* scales = run.scales;
  const int32_t blocks = run.blocks;
  const auto scale_at = [layout = run.layout, column = run.column](int32_t offset)
                            __attribute__((always_inline)) { return layout.index_of(column + offset); };
  const auto each_e4m3 = [=, &visit](const auto& scale_of) __attribute__((always_inline)) {
    for (int32_t i = 0; i < blocks; ++i) {
      const auto values = Isa::template read_fp8<Scalar::kE4m3>(codes + i * kBlock).times(shortfall_of(Scalar::kE4m3));
      visit(i, values.times(scale_of(scale_at(i * kBlock))));
    }
  };
  const auto each_e2m1 = [=, &visit](const float* table) __attribute__((always_inline)) {
    for (int32_t i = 0; i < blocks; ++i) {
      const float first = table[scales[scale_at(i * kBlock)]];
      const float second = table[scales[scale_at(i * kBlock + kBlock / 2)]];
      visit(i, Isa::read_mxfp4(codes + i * kBlock / 2, kUnitScale).halves_times(first, second));
    }
  };
  switch (run.segment.coding) {
    case Coding::kUnscaledE4m3:
      return each_e4m3([](int32_t /*index*/) { return 1.0F; });
    case Coding::kFloatBlockE4m3:
      return each_e4m3([=](int32_t index) { return load<float>(scales + index * sizeof(float)); });
    case Coding::kE8m0BlockE4m3:
      return each_e4m3([=](int32_t index) { return kScaleTables.e8m0[scales[index]]; });
    case Coding::kE8m0BlockE2m1:
    case Coding::kE4m3BlockE2m1:
      return each_e2m1(run.segment.scale == ScaleKind::kE8m0Blocks ? kScaleTables.e8m0 : kScaleTables.e4m3);
    case Coding::kPlain:
    case Coding::kTensorE4m3:
    case Coding::kTensorFnuz:
      __builtin_trap();
  }
}

LKV_SHARED constexpr bool is_read_unscaled(Segment segment) {
  return segment.coding == Coding::kPlain || segment.scale == ScaleKind::kPerTensor;
}

// Whether one table look-up both decodes and scales a block.
LKV_SHARED constexpr bool is_mxfp4(Segment segment, BlockScales layout) {
  return segment.coding == Coding::kE8m0BlockE2m1 && layout.block == kMxBlock;
}

// Values under a tensor scale come without it, and short by shortfall_of their type.
template <class Isa>
LKV_SHARED void read_run(const BlockRun& run, float* target, int64_t stride) {
  if (run.blocks == 0) return;
  if (is_read_unscaled(run.segment)) {
    read_blocks<Isa>(scalar_of(run.segment.codec), run.codes, run.blocks, target, stride);
  } else if (is_mxfp4(run.segment, run.layout)) {
    const uint8_t* scales = run.scales + run.column / kMxBlock;
    for (int64_t i = 0; i < run.blocks; ++i) {
      Isa::read_mxfp4(run.codes + i * kBlock / 2, scales[i]).store_to(target + i * stride);
    }
  } else {
    read_scaled_blocks<Isa>(run, [=](int32_t i, const Block<Isa>& values)
                                     __attribute__((always_inline)) { values.store_to(target + i * stride); });
  }
}

// A row's two segments.
struct RowRuns {
  BlockRun latent;
  BlockRun rope;

  LKV_HOST RowRuns(const CacheView& cache, CacheRow row) {
    const FormatRow& format = format_row(cache.format);
    const Widths stored = format.stored(cache.widths());
    latent = {format.latent, format.blocks, row.latent, row.scales, 0, stored.latent / kBlock};
    rope = {format.rope, format.blocks, row.rope, row.scales, stored.latent, stored.rope / kBlock};
  }
};

// Reads a row, latent blocks first.
template <class Isa>
LKV_SHARED void read_unscaled_row(const CacheView& cache, CacheRow row, float* target, int64_t stride) {
  const RowRuns runs(cache, row);
  read_run<Isa>(runs.latent, target, stride);
  read_run<Isa>(runs.rope, target + runs.latent.blocks * stride, stride);
}

// Gives what read_run read its tensor scale, if the format has one.
LKV_HOST void apply_tensor_scale(const CacheView& cache, float* values, int32_t count) {
  const FormatRow& format = format_row(cache.format);
  if (!format.has_tensor_scale()) return;
  const float shortfall = shortfall_of(scalar_of(format.latent.codec));
  const float scale = cache.tensor_scale.get();
  for (int32_t i = 0; i < count; ++i) values[i] = values[i] * shortfall * scale;
}

template <class Isa>
void read_row(const CacheView& cache, CacheRow row, float* values) {
  read_unscaled_row<Isa>(cache, row, values, kBlock);
  apply_tensor_scale(cache, values, cache.latent_dim + cache.rope_dim);
}

}  // namespace lkv::cpu
