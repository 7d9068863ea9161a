// What the two kernels that multiply bf16 share: their operands, and the readers that make them. It needs AVX512-BF16
// and VBMI.
#pragma once

#include "cpu/isa/avx512.hpp"
#include "cpu/kernels/tile_loop.hpp"

namespace lkv::cpu {

// Two bf16 values, which both instructions multiply and add in one step. The first is the low half.
using Pair = uint32_t;
constexpr int kBlockPairs = kBlock / 2;

template <class Isa>
struct Bf16Base : Avx512Base<Isa> {
  using Floats = typename Avx512Base<Isa>::Floats;

  // For weights. Their NaN comes from a bf16 or from arithmetic, so its low bits are clear and carry nothing.
  LKV_SHARED static Floats round_to_bf16(Floats values) {
    using Bits = uint32_t __attribute__((vector_size(64)));
    return bits_as<Floats>((bits_as<Bits>(values) + 0x8000) & 0xFFFF0000);
  }

  // The high halves of 32 floats.
  LKV_SHARED static __m512i high_halves(__m512i first, __m512i second) {
    constexpr typename Avx512Base<Isa>::Words kOdd = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                                                      33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return _mm512_permutex2var_epi16(first, bits_as<__m512i>(kOdd), second);
  }

  // Zips the 32-bit lanes of two vectors.
  LKV_SHARED static void interleave(__m512i a, __m512i b, __m512i& first, __m512i& second) {
    first = _mm512_permutex2var_epi32(a, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), b);
    second = _mm512_permutex2var_epi32(
        a, _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), b);
  }

  // Four perfect shuffles transpose 16 x 16 lanes.
  LKV_SHARED static void transpose(__m512i (&rows)[16]) {
    LKV_UNROLLED for (int round = 0; round < 4; ++round) {
      __m512i zipped[16];
      LKV_UNROLLED for (int64_t i = 0; i < 8; ++i) interleave(rows[i], rows[i + 8], zipped[2 * i], zipped[2 * i + 1]);
      LKV_UNROLLED for (int i = 0; i < 16; ++i) rows[i] = zipped[i];
    }
  }
};

// The bytes of fp8 magnitudes as bf16, short by shortfall_of their type. That leaves the two types one code apart.
struct alignas(kCacheLine) Fp8Table {
  uint8_t low[128];
  uint8_t high[128];
};

template <Codec Kind>
inline constexpr Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 128; ++code) {
    const float value = e4m3_magnitude(code) / shortfall_of(Scalar::kE4m3);
    const uint32_t bits = Kind == Codec::kE4m3 && code == kE4m3Nan ? kNanBits : __builtin_bit_cast(uint32_t, value);
    table.low[code] = static_cast<uint8_t>(bits >> 16);
    table.high[code] = static_cast<uint8_t>(bits >> 24);
  }
  return table;
}();

// Converts one or two blocks of a row's part to bf16. `scales` are the part's own.
template <Codec Kind, int Blocks>
LKV_SHARED void read_as_bf16(const uint8_t* part, const uint8_t* scales, int64_t block, __m512i (&values)[Blocks]) {
  if constexpr (Kind == Codec::kBf16) {
    LKV_UNROLLED for (int i = 0; i < Blocks; ++i) values[i] = load<__m512i>(part + (block + i) * 2 * kBlock);
  } else if constexpr (Kind == Codec::kE4m3 || Kind == Codec::kFnuz) {
    const uint8_t* source = part + block * kBlock;
    const __m512i bytes = Blocks == 2 ? load<__m512i>(source) : _mm512_broadcast_i64x4(load<__m256i>(source));
    const __m512i codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), bytes);  // for unpacking
    const auto look_up = [&](const uint8_t* table) {
      const __m512i found = _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
      if constexpr (Kind == Codec::kE4m3) return found;
      const __mmask64 is_nan = _mm512_cmpeq_epi8_mask(codes, _mm512_set1_epi8(static_cast<char>(kFnuzNan)));
      return _mm512_mask_set1_epi8(found, is_nan, -1);
    };
    const __m512i low = look_up(kFp8Table<Kind>.low);
    const __m512i high = look_up(kFp8Table<Kind>.high) | (codes & _mm512_set1_epi8(-128));
    values[0] = _mm512_unpacklo_epi8(low, high);
    if constexpr (Blocks == 2) values[1] = _mm512_unpackhi_epi8(low, high);
  } else {
    static_assert(Kind == Codec::kE2m1);
    // Word i gets byte i / 2, moved down by 4 bits where i is odd. The table is there twice, so its fifth bit is free.
    const __m512i source_bytes =
        _mm512_setr_epi32(0, 0x10001, 0x20002, 0x30003, 0x40004, 0x50005, 0x60006, 0x70007, 0x80008, 0x90009, 0xA000A,
                          0xB000B, 0xC000C, 0xD000D, 0xE000E, 0xF000F);
    LKV_UNROLLED for (int i = 0; i < Blocks; ++i) {
      const __m512i bytes = _mm512_broadcast_i32x4(load<__m128i>(part + (block + i) * (kBlock / 2)));
      const __m512i codes = _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, source_bytes), _mm512_set1_epi32(4 << 16));
      const __m512i table = _mm512_broadcast_i64x4(load<__m256i>(kMxfp4Table.by_scale[scales[block + i]].words));
      values[i] = _mm512_permutexvar_epi16(codes, table);
    }
  }
}

// The set whose readers serve the codings that have no table of bf16 values.
struct FloatReaders : Bf16Base<FloatReaders> {};

// What one call of a reader converts: two blocks of a part, or its odd last one.
struct Span {
  uint8_t* CacheRow::* part;
  int64_t block;      // within the part
  int64_t row_block;  // within the row
  int blocks;
  Segment segment;
  BlockScales layout;

  // Calls body(read, values) once. Within it, read(row) puts the span of a row into the array `values`.
  template <class Body>
  LKV_SHARED void with_reader(const Body& body) const {
    with_constant<2>(blocks, [&]<int Blocks>() __attribute__((always_inline)) {
      __m512i values[Blocks] = {};
      const auto with_codes = [&]<Codec Kind>() __attribute__((always_inline)) {
        body(
            [&values, span = *this](const CacheRow& row) __attribute__((always_inline)) {
              const uint8_t* scales = Kind == Codec::kE2m1 ? row.scales + (span.row_block - span.block) : nullptr;
              read_as_bf16<Kind>(row.*span.part, scales, span.block, values);
            },
            values);
      };
      // The kernel table keeps other plain codecs away.
      if (segment.coding == Coding::kPlain) return with_codes.template operator()<Codec::kBf16>();
      if (segment.coding == Coding::kTensorE4m3) return with_codes.template operator()<Codec::kE4m3>();
      if (segment.coding == Coding::kTensorFnuz) return with_codes.template operator()<Codec::kFnuz>();
      if (is_mxfp4(segment, layout)) return with_codes.template operator()<Codec::kE2m1>();
      body([&values, span = *this](const CacheRow& row)
               __attribute__((always_inline)) { span.read_through_floats(row, values); },
           values);
    });
  }

  template <int Blocks>
  LKV_SHARED void read_through_floats(const CacheRow& row, __m512i (&values)[Blocks]) const {
    const uint8_t* codes = row.*part + segment.code_bytes(block * kBlock);
    const BlockRun run{segment, layout, codes, row.scales, static_cast<int32_t>(row_block * kBlock), Blocks};
    read_scaled_blocks<FloatReaders>(run, [&](int32_t i,
                                              const Block<FloatReaders>& floats) __attribute__((always_inline)) {
      values[i] = FloatReaders::high_halves(bits_as<__m512i>(floats.vectors[0]), bits_as<__m512i>(floats.vectors[1]));
    });
  }
};

// Queries are [group][pair of columns][kGroup].
template <class Isa>
class Bf16Kernel {
 public:
  static constexpr int kMaxRows = 128;
  static constexpr ScoreKind kScores = ScoreKind::kBf16Weights;

  Bf16Kernel(const CacheView& cache, int rows, Arena& arena)
      : cache_(cache),
        latent_blocks_(cache.latent_dim / kBlock),
        blocks_(latent_blocks_ + cache.rope_dim / kBlock),
        latent_spans_(ceil_div<int64_t>(latent_blocks_, 2)),
        span_count_(latent_spans_ + ceil_div<int64_t>(blocks_ - latent_blocks_, 2)),
        spans_(arena.take<Span>(span_count_)),
        queries_(arena.take<Pair>(rows * blocks_ * kBlockPairs)) {}

  float set_queries(int group, const float* values, double scale) {
    for (int64_t block = 0; block < blocks_; ++block) {
      __m512i rows[kGroup];
      LKV_UNROLLED for (int row = 0; row < kGroup; ++row) {
        const float* source = values + (row * blocks_ + block) * kBlock;
        rows[row] = Isa::high_halves(cpu::load<__m512i>(source), cpu::load<__m512i>(source + 16));
      }
      Isa::transpose(rows);
      LKV_UNROLLED for (int i = 0; i < kBlockPairs; ++i) store(queries_of(group, block) + i * kGroup, rows[i]);
    }
    return static_cast<float>(scale);
  }

 protected:
  void list_spans() const {
    const FormatRow& format = format_row(cache_.format);
    Span* span = spans_;
    const auto add_part = [&](uint8_t* CacheRow::* part, int64_t begin, int64_t end, Segment segment) {
      for (int64_t i = begin; i < end; i += 2)
        *span++ = {part, i - begin, i, i + 1 < end ? 2 : 1, segment, format.blocks};
    };
    // A value tail is a whole span, so the first latent_spans_ still cover the value.
    const int64_t split = format.stored(cache_.widths()).latent / kBlock;
    add_part(&CacheRow::latent, 0, split, format.latent);
    add_part(&CacheRow::rope, split, blocks_, format.rope);
  }

  [[nodiscard]] Pair* queries_of(int group, int64_t block) const {
    return queries_ + (group * blocks_ + block) * kBlockPairs * kGroup;
  }

  // The second product sums over tokens, so it pairs each token with the next.
  LKV_SHARED static __m512i paired_weights(const float* weights, int token, int count) {
    const __m512i first = token < count ? cpu::load<__m512i>(weights + token * kGroup) : __m512i{};
    const __m512i second = token + 1 < count ? cpu::load<__m512i>(weights + (token + 1) * kGroup) : __m512i{};
    return _mm512_srli_epi32(first, 16) | second;
  }

  // Values are paired by unpacking within 128-bit lanes, so a block's two vectors of sums hold alternate runs of four
  // columns.
  void order_columns(const Sums& sums, int rows) const {
    for (int row = 0; row < rows; ++row) {
      for (float* block = sums.row(row); block != sums.row(row) + cache_.latent_dim; block += kBlock) {
        const auto first = cpu::load<__m512i>(block);
        const auto second = cpu::load<__m512i>(block + 16);
        store(block, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), second));
        store(block + 16, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), second));
      }
    }
  }

  const CacheView& cache_;
  int64_t latent_blocks_;
  int64_t blocks_;
  int64_t latent_spans_;
  int64_t span_count_;
  Span* spans_;

 private:
  Pair* queries_;
};

}  // namespace lkv::cpu
