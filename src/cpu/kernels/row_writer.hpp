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
    write_segment(cache, format.latent, {type, latent, cache.latent_dim}, row.latent, row.scales);
    write_segment(cache, format.rope, {type, rope, cache.rope_dim}, row.rope,
                  row.scales + format.latent.tensor_scale_bytes(cache.latent_dim));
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

  // Calls visit(floats, first, size) on consecutive spans of up to kDsBlock values.
  template <class Visit>
  LKV_SHARED static void for_spans(Source source, const Visit& visit) {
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

  static void write_segment(const CacheView& cache, Segment segment, Source source, uint8_t* codes, uint8_t* scales) {
    switch (segment.coding) {
      case Coding::kPlain:
        return write_plain(source, scalar_of(segment.codec), codes);
      case Coding::kTensorE4m3:
        return write_fp8(source, cache.tensor_scale.get(), codes);
      case Coding::kTensorFnuz:
        return write_fnuz(source, cache.tensor_scale.get(), codes);
      case Coding::kFloatBlockE4m3:
        return write_block_fp8(source, codes, scales);
      case Coding::kE8m0BlockE2m1:
        return write_mxfp4(source, codes, scales);
    }
  }

  static void write_plain(Source source, Scalar type, uint8_t* target) {
    if (source.count == 0) return;
    if (source.type == type) {
      __builtin_memmove(target, source.bytes, source.count * bytes_of(type));
      return;
    }
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      store_scaled(span, size, 1, type, target + first * bytes_of(type));
    });
  }

  static void write_fp8(Source source, float scale, uint8_t* codes) {
    for_spans(source,
              [&](const float* span, int64_t first, int64_t size) { encode_fp8(span, size, scale, codes + first); });
  }

  static void write_fnuz(Source source, float scale, uint8_t* codes) {
    for_spans(source,
              [&](const float* span, int64_t first, int64_t size) { encode_fnuz(span, size, scale, codes + first); });
  }

  static void write_block_fp8(Source source, uint8_t* codes, uint8_t* scales) {
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      const float scale = ds_mla_scale(largest_finite_of(span, size));
      store(scales + first / kDsBlock * sizeof scale, scale);
      encode_fp8(span, size, scale, codes + first);
    });
  }

  static void write_mxfp4(Source source, uint8_t* pairs, uint8_t* scales) {
    for_spans(source, [&](const float* span, int64_t first, int64_t size) {
      uint8_t codes[kDsBlock];
      for (int64_t block = 0; block < size; block += kMxBlock) {
        uint32_t largest = 0;
        for (int i = 0; i < kMxBlock; ++i) largest = max(largest, magnitude_bits(span[block + i]));
        const uint8_t scale = mxfp4_scale(largest);
        scales[(first + block) / kMxBlock] = scale;
        for (int i = 0; i < kMxBlock; ++i) codes[block + i] = to_mxfp4(span[block + i], scale);
      }
      uint8_t* target = pairs + first / 2;
      for (int64_t i = 0; i < size / 2; ++i) target[i] = static_cast<uint8_t>(codes[2 * i] | (codes[2 * i + 1] << 4));
    });
  }
};

}  // namespace lkv::cpu
