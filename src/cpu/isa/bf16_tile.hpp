// What the two kernels that multiply bf16 share: a tile and queries in that type. It needs AVX512-BF16 and VBMI.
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

// The bytes of e4m3 magnitudes as bf16, short by kE4m3Shortfall.
struct alignas(kCacheLine) E4m3Table {
  uint8_t low[128];
  uint8_t high[128];
};

inline constexpr E4m3Table kE4m3Table = [] {
  E4m3Table table{};
  for (int code = 0; code < 128; ++code) {
    const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);  // of 2^-9
    const float value = static_cast<float>(steps) / 512 / kE4m3Shortfall;
    const uint32_t bits = code == kE4m3Nan ? kNanBits : __builtin_bit_cast(uint32_t, value);
    table.low[code] = static_cast<uint8_t>(bits >> 16);
    table.high[code] = static_cast<uint8_t>(bits >> 24);
  }
  return table;
}();

// The tile is [block][token][kBlockPairs]. Queries are [group][pair of columns][kGroup].
template <class Isa, int Tile, int Strip>
class Bf16Tile {
 public:
  static constexpr int kTile = Tile;
  static constexpr int kStrip = Strip;
  static constexpr ScoreKind kScores = ScoreKind::kBf16Weights;

  Bf16Tile(const CacheView& cache, int rows, Arena& arena)
      : cache_(cache),
        latent_blocks_(cache.latent_dim / kBlock),
        blocks_(latent_blocks_ + cache.rope_dim / kBlock),
        tile_(arena.take<Pair>((blocks_ + 1) * kBlockStride)),  // e4m3 is converted two blocks at a time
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
  // The padding spreads a strip's blocks over the cache's sets.
  static constexpr int64_t kBlockStride = int64_t{kTile + kStrip + 1} * kBlockPairs;

  [[nodiscard]] Pair* tile_at(int64_t block, int token) const {
    return tile_ + block * kBlockStride + token * kBlockPairs;
  }
  [[nodiscard]] Pair* queries_of(int group, int64_t block) const {
    return queries_ + (group * blocks_ + block) * kBlockPairs * kGroup;
  }

  LKV_SHARED void convert_row(CacheRow row, int token) const {
    Pair* latent = tile_at(0, token);
    Pair* rope = tile_at(latent_blocks_, token);
    const int64_t latent_blocks = latent_blocks_;
    const int64_t rope_blocks = blocks_ - latent_blocks;
    const Format format = cache_.format;
    if (format == Format::kFp8) {
      convert_e4m3(row.latent, latent_blocks, latent);
      return convert_e4m3(row.rope, rope_blocks, rope);
    }
    if (format == Format::kBf16) {
      copy_bf16(row.latent, latent_blocks, latent);
    } else {
      convert_mxfp4(row.latent, row.scales, latent_blocks, latent);
    }
    if (format == Format::kMxfp4) return convert_mxfp4(row.rope, row.scales + latent_blocks, rope_blocks, rope);
    copy_bf16(row.rope, rope_blocks, rope);
  }

  LKV_SHARED void clear_rows(int begin, int end) const {
    for (int token = begin; token < end; ++token) {
      for (int64_t block = 0; block < blocks_; ++block) store(tile_at(block, token), __m512i{});
    }
  }

  const CacheView& cache_;
  int64_t latent_blocks_;
  int64_t blocks_;

 private:
  LKV_SHARED static void copy_bf16(const uint8_t* codes, int64_t blocks, Pair* target) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < blocks; ++i) store(target + i * kBlockStride, load<__m512i>(codes + i * 2 * kBlock));
  }

  // An odd last block clears the one after it, so the latent part must come before the rope part.
  LKV_SHARED static void convert_e4m3(const uint8_t* codes, int64_t blocks, Pair* target) {
    const __m512i low_table[] = {load<__m512i>(kE4m3Table.low), load<__m512i>(kE4m3Table.low + 64)};
    const __m512i high_table[] = {load<__m512i>(kE4m3Table.high), load<__m512i>(kE4m3Table.high + 64)};
    const auto convert = [&](__m512i bytes, Pair* place) {
      const __m512i ordered =
          _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), bytes);  // for unpacking
      const __m512i low = _mm512_permutex2var_epi8(low_table[0], ordered, low_table[1]);
      const __m512i high =
          _mm512_permutex2var_epi8(high_table[0], ordered, high_table[1]) | (ordered & _mm512_set1_epi8(-128));
      store(place, _mm512_unpacklo_epi8(low, high));
      store(place + kBlockStride, _mm512_unpackhi_epi8(low, high));
    };
    int64_t i = 0;
    for (; i + 1 < blocks; i += 2) convert(load<__m512i>(codes + i * kBlock), target + i * kBlockStride);
    if (i < blocks)
      convert(_mm512_inserti64x4(__m512i{}, load<__m256i>(codes + i * kBlock), 0), target + i * kBlockStride);
  }

  LKV_SHARED static void convert_mxfp4(const uint8_t* pairs, const uint8_t* scales, int64_t blocks, Pair* target) {
    // Word i gets byte i / 2, moved down by 4 bits where i is odd. The table is there twice, so its fifth bit is free.
    constexpr typename Isa::Words kSourceByte = {0, 0, 1, 1, 2,  2,  3,  3,  4,  4,  5,  5,  6,  6,  7,  7,
                                                 8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15};
#pragma GCC unroll 2
    for (int64_t i = 0; i < blocks; ++i) {
      const __m512i bytes = _mm512_broadcast_i32x4(load<__m128i>(pairs + i * kBlock / 2));
      const __m512i codes =
          _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, bits_as<__m512i>(kSourceByte)), _mm512_set1_epi32(4 << 16));
      const __m512i table = _mm512_broadcast_i64x4(load<__m256i>(kMxfp4Table.by_scale[scales[i]].words));
      store(target + i * kBlockStride, _mm512_permutexvar_epi16(codes, table));
    }
  }

  Pair* tile_;
  Pair* queries_;
};

}  // namespace lkv::cpu
