// AVX-512 F, BW, DQ and VL, which the bf16 sets build on.
#pragma once

// GCC 12 warns of the undefined operands in its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/kernels/mxfp4_table.hpp"
#include "cpu/kernels/row_reader.hpp"

namespace lkv::cpu {

// `Isa` is the set that derives from this.
template <class Isa>
struct Avx512Base {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));
  using Words = uint16_t __attribute__((vector_size(64)));

  LKV_SHARED static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
  LKV_SHARED static Doubles multiply_add(Doubles a, Doubles b, Doubles sum) { return _mm512_fmadd_pd(a, b, sum); }

  LKV_SHARED static Floats widen_bf16(__m256i codes) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(codes), 16));
  }

  LKV_SHARED static auto read_bf16(const uint8_t* codes) {
    return Block<Isa>{{widen_bf16(load<__m256i>(codes)), widen_bf16(load<__m256i>(codes + 32))}};
  }

  LKV_SHARED static auto read_fp16(const uint8_t* codes) {
    return Block<Isa>{{_mm512_cvtph_ps(load<__m256i>(codes)), _mm512_cvtph_ps(load<__m256i>(codes + 32))}};
  }

  template <Scalar Type>
  LKV_SHARED static auto read_fp8(const uint8_t* codes) {
    const auto halves = bits_as<__m512i>(fp8_as_fp16<Type>(bits_as<Words>(_mm512_cvtepi8_epi16(load<__m256i>(codes)))));
    return Block<Isa>{
        {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))}};
  }

  LKV_SHARED static auto read_mxfp4(const uint8_t* pairs, uint8_t scale) {
    const Floats table = widen_bf16(load<__m256i>(kMxfp4Table.by_scale[scale].words));
    const __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
    const auto look_up = [&](const uint8_t* eight) {
      const __m512i codes = _mm512_mask_blend_epi32(0xFF00, _mm512_set1_epi32(load<int32_t>(eight)),
                                                    _mm512_set1_epi32(load<int32_t>(eight + 4)));
      return _mm512_permutexvar_ps(_mm512_srlv_epi32(codes, shifts), table);
    };
    return Block<Isa>{{look_up(pairs), look_up(pairs + 8)}};
  }
};

}  // namespace lkv::cpu
