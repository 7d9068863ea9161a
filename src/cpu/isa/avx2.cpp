// AVX2, FMA and F16C.
#include <immintrin.h>

#include "cpu/kernels/float_routines.hpp"
#include "cpu/kernels/mxfp4_table.hpp"

namespace lkv::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));

  // Twelve sums, two vectors and a broadcast fill fifteen of the sixteen registers.
  static constexpr int kTile = 96;
  static constexpr int kScoreTokens = 6;
  static constexpr int kScoreVectors = 2;
  static constexpr int kValueRows = 6;
  static constexpr int kValueVectors = 2;

  LKV_SHARED static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
  LKV_SHARED static Doubles multiply_add(Doubles a, Doubles b, Doubles sum) { return _mm256_fmadd_pd(a, b, sum); }

  LKV_SHARED static __m256i in_both_halves(const uint8_t* bytes) {
    return _mm256_broadcastsi128_si256(load<__m128i>(bytes));
  }

  LKV_SHARED static auto read_bf16(const uint8_t* codes) {
    const __m256i to_high_words = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                                   -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    Block<Avx2> block;
    LKV_UNROLLED for (int64_t i = 0; i < 4; ++i) {
      block.vectors[i] = _mm256_castsi256_ps(_mm256_shuffle_epi8(in_both_halves(codes + 16 * i), to_high_words));
    }
    return block;
  }

  LKV_SHARED static auto read_fp16(const uint8_t* codes) {
    Block<Avx2> block;
    LKV_UNROLLED for (int64_t i = 0; i < 4; ++i) block.vectors[i] = _mm256_cvtph_ps(load<__m128i>(codes + 16 * i));
    return block;
  }

  template <Scalar Type>
  LKV_SHARED static auto read_fp8(const uint8_t* codes) {
    using Words = uint16_t __attribute__((vector_size(32)));
    Block<Avx2> block;
    LKV_UNROLLED for (int64_t i = 0; i < 2; ++i) {
      const auto widened = bits_as<Words>(_mm256_cvtepi8_epi16(load<__m128i>(codes + 16 * i)));
      const auto halves = bits_as<__m256i>(fp8_as_fp16<Type>(widened));
      block.vectors[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      block.vectors[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
    return block;
  }

  LKV_SHARED static auto read_mxfp4(const uint8_t* pairs, uint8_t scale) {
    // Each half takes the codes that the unpacking below will leave in its half of each vector.
    const __m256i to_words = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                                              2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const __m256i spread = _mm256_shuffle_epi8(in_both_halves(pairs), to_words);
    const __m256i codes = (spread | _mm256_slli_epi16(spread, 4)) & _mm256_set1_epi8(0xF);
    const Mxfp4Values& table = kMxfp4Table.by_scale[scale];
    const __m256i low = _mm256_shuffle_epi8(in_both_halves(table.low), codes);
    const __m256i high = _mm256_shuffle_epi8(in_both_halves(table.high), codes);
    const __m256i words[] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    Block<Avx2> block;
    LKV_UNROLLED for (int64_t i = 0; i < 2; ++i) {
      block.vectors[2 * i] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(__m256i{}, words[i]));
      block.vectors[2 * i + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(__m256i{}, words[i]));
    }
    return block;
  }
};

}  // namespace

constinit const Routines kAvx2Routines = float_routines<Avx2>("cpu_avx2", "cpu_avx2_exact");

}  // namespace lkv::cpu
