// Values to cache rows and outputs. The scalar codecs have no branches, so the compiler turns these loops into the
// set's vector instructions, and every set gives the same bytes.
#pragma once

#include "cpu/kernels/row_reader.hpp"

namespace lkv::cpu {

template <class Isa>
class RowWriter {
 public:
  static void write(const CacheView& cache, CacheRow row, Scalar type, const uint8_t* latent, const uint8_t* rope) {
    const FormatRow& format = format_row(cache.format);
    const Widths stored = format.stored(cache.widths());
    write_segment(cache, format.latent, {type, latent, stored.latent}, {row.latent, row.scales, format.blocks, 0});
    write_segment(cache, format.rope, {type, rope, stored.rope}, {row.rope, row.scales, format.blocks, stored.latent});
    if (format.value_tail > 0) row.scales[format.blocks.index_of(stored.latent)] = 0;
  }

  // A cache row's values, rounded to `type`.
  static void read_as(const CacheView& cache, CacheRow row, Scalar type, uint8_t* out) {
    const RowRuns runs(cache, row);
    read_run_as(cache, runs.latent, type, out);
    read_run_as(cache, runs.rope, type, out);
  }

  static uint32_t largest_finite(Scalar type, const uint8_t* values, int64_t count, uint32_t limit) {
    uint32_t largest = 0;
    for_spans({type, values, count}, [&](const float* span, int64_t /*first*/, int64_t size) {
      largest = max(largest, largest_finite_of(span, size, limit));
    });
    return largest;
  }

  // These two take any count.
  static void add_scaled(Scalar type, const uint8_t* values, int64_t count, float factor, float* sums) {
    const auto add = [&](const auto& value) {
      for (int64_t i = 0; i < count; ++i) sums[i] += factor * value(i);
    };
    if (type == Scalar::kBf16) return add([&](int64_t i) { return from_bf16(load<uint16_t>(values + 2 * i)); });
    if (type == Scalar::kFp16) return add([&](int64_t i) { return from_fp16(load<uint16_t>(values + 2 * i)); });
    add([&](int64_t i) { return load<float>(values + 4 * i); });
  }

  static void store_scaled(const float* values, int64_t count, float factor, Scalar type, uint8_t* out) {
    const auto put = [&](const auto& encode) {
      for (int64_t i = 0; i < count; ++i) store(out + i * sizeof(encode(0.0F)), encode(values[i] * factor));
    };
    if (type == Scalar::kBf16) return put([](float value) { return to_bf16(value); });
    if (type == Scalar::kFp16) return put([](float value) { return to_fp16(value); });
    put([](float value) { return value; });
  }

 private:
  struct Source {
    Scalar type;
    const uint8_t* bytes;
    int64_t count;
  };

  struct Target {
    uint8_t* codes;   // the segment's
    uint8_t* scales;  // the whole row's
    const BlockScales& layout;
    int32_t column;  // the segment's first, in the row

    [[nodiscard]] LKV_SHARED int32_t scale_index(int64_t offset) const {
      return layout.index_of(column + static_cast<int32_t>(offset));
    }
  };

  static void read_run_as(const CacheView& cache, BlockRun run, Scalar type, uint8_t* out) {
    if (run.segment.coding == Coding::kPlain) {
      const Source source{scalar_of(run.segment.codec), run.codes, int64_t{run.blocks} * kBlock};
      return write_plain(source, type, out + int64_t{run.column} * bytes_of(type));
    }
    constexpr int32_t kSpanBlocks = 16;
    alignas(kCacheLine) float span[kSpanBlocks * kBlock];
    for (int32_t left = run.blocks; left > 0; left -= run.blocks) {
      run.blocks = min(left, kSpanBlocks);
      const int32_t count = run.blocks * kBlock;
      read_run<Isa>(run, span, kBlock);
      apply_tensor_scale(cache, span, count);
      store_scaled(span, count, 1, type, out + int64_t{run.column} * bytes_of(type));
      run.codes += run.segment.code_bytes(count);
      run.column += count;
    }
  }

  // Calls visit(floats, first, size) on consecutive spans of up to kDsBlock values.
  template <class Visit>
  LKV_SHARED static void for_spans(const Source& source, const Visit& visit) {
    alignas(kCacheLine) float span[kDsBlock];
    for (int64_t first = 0; first < source.count; first += kDsBlock) {
      const int64_t blocks = min<int64_t>(kDsBlock, source.count - first) / kBlock;
      read_blocks<Isa>(source.type, source.bytes + first * bytes_of(source.type), blocks, span, kBlock);
      visit(span, first, blocks * kBlock);
    }
  }

  LKV_SHARED static uint32_t largest_finite_of(const float* values, int64_t count, uint32_t limit = kInfinityBits) {
    // This step makes magnitudes from `limit` up negative, and leaves a plain maximum for the vectorizer.
    const auto step = static_cast<int32_t>(0x80000000U - limit);
    int32_t largest = step;
    for (int64_t i = 0; i < count; ++i) largest = max(largest, static_cast<int32_t>(magnitude_bits(values[i]) + step));
    return largest - step;
  }

  LKV_SHARED static void encode_fp8(const float* values, int64_t count, float scale, uint8_t* __restrict codes) {
    for (int64_t i = 0; i < count; ++i) codes[i] = to_fp8(values[i], scale);
  }

  LKV_SHARED static void encode_fnuz(const float* values, int64_t count, float scale, uint8_t* __restrict codes) {
    for (int64_t i = 0; i < count; ++i) codes[i] = to_fp8_fnuz(values[i], scale);
  }

  static void write_segment(const CacheView& cache, Segment segment, const Source& source, const Target& target) {
    switch (segment.coding) {
      case Coding::kPlain:
        return write_plain(source, scalar_of(segment.codec), target.codes);
      case Coding::kTensorE4m3:
      case Coding::kUnscaledE4m3:  // such a format's tensor scale is 1
        return write_fp8(source, cache.tensor_scale.get(), target.codes);
      case Coding::kTensorFnuz:
        return write_fnuz(source, cache.tensor_scale.get(), target.codes);
      case Coding::kFloatBlockE4m3:
      case Coding::kE8m0BlockE4m3:
        return write_block_e4m3(source, segment.scale, target);
      case Coding::kE8m0BlockE2m1:
      case Coding::kE4m3BlockE2m1:
        return write_block_e2m1(source, target);
    }
  }

  static void write_plain(const Source& source, Scalar type, uint8_t* target) {
    if (source.count == 0) return;
    if (source.type == type) {
      __builtin_memmove(target, source.bytes, source.count * bytes_of(type));
      return;
    }
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      store_scaled(span, size, 1, type, target + first * bytes_of(type));
    });
  }

  static void write_fp8(const Source& source, float scale, uint8_t* codes) {
    for_spans(source,
              [&](const float* span, int64_t first, int64_t size) { encode_fp8(span, size, scale, codes + first); });
  }

  static void write_fnuz(const Source& source, float scale, uint8_t* codes) {
    for_spans(source,
              [&](const float* span, int64_t first, int64_t size) { encode_fnuz(span, size, scale, codes + first); });
  }

  static void write_block_e4m3(const Source& source, ScaleKind kind, const Target& target) {
    const int block = target.layout.block;
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      for (int64_t i = 0; i < size; i += block) {
        const float scale = e4m3_block_scale(target.layout.rule, largest_finite_of(span + i, block));
        if (kind == ScaleKind::kFloatBlocks) {
          store(target.scales + target.scale_index(first + i) * sizeof scale, scale);
        } else {
          target.scales[target.scale_index(first + i)] = to_e8m0(scale);
        }
        encode_fp8(span + i, block, scale, target.codes + first + i);
      }
    });
  }

  // The rule and the block are constants in the loops, so that those vectorize.
  template <size_t Row = 0>
  static void write_block_e2m1(const Source& source, const Target& target) {
    if constexpr (Row < kFormats.size()) {
      constexpr BlockScales kLayout = kFormats[Row].blocks;
      if constexpr (kFormats[Row].latent.codec == Codec::kE2m1) {
        if (target.layout.rule == kLayout.rule && target.layout.block == kLayout.block) {
          return write_e2m1_by<kLayout.rule, kLayout.block>(source, target);
        }
      }
      write_block_e2m1<Row + 1>(source, target);
    }
  }

  template <ScaleRule Rule, int Values>
  static void write_e2m1_by(const Source& source, const Target& target) {
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      uint8_t codes[kDsBlock];
      for (int64_t block = 0; block < size; block += Values) {
        uint32_t largest = 0;
        for (int i = 0; i < Values; ++i) largest = max(largest, magnitude_bits(span[block + i]));
        const uint8_t scale = e2m1_block_scale(Rule, largest);
        target.scales[target.scale_index(first + block)] = scale;
#pragma GCC unroll 1  // unrolled first, a loop of 16 is no longer vectorized
        for (int i = 0; i < Values; ++i) codes[block + i] = to_block_e2m1(Rule, span[block + i], scale);
      }
      uint8_t* pairs = target.codes + first / 2;
      for (int64_t i = 0; i < size / 2; ++i) pairs[i] = static_cast<uint8_t>(codes[2 * i] | (codes[2 * i + 1] << 4));
    });
  }
};

}  // namespace lkv::cpu
