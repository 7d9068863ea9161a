// Staging a piece's queries as the score product's second operand.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// Scales a row's values so that the largest is just below fp16's top. Returns the factor that undoes it.
template <int Octets>
__device__ __forceinline__ float normalize(float (*values)[8], int lanes) {
  float tops[Octets] = {};
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i)
    tops[i % Octets] = fmaxf(tops[i % Octets], fabsf(values[i % Octets][i / Octets]));
  float largest = 0;
#pragma unroll
  for (const float top : tops) largest = fmaxf(largest, top);
  const uint32_t exponent = larger(__float_as_uint(max_over_lanes(largest, 1, lanes)) >> 23, 32U) - 14;
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i) values[i / 8][i % 8] *= __uint_as_float((254 - exponent) << 23);
  return __uint_as_float(exponent << 23);
}

template <class Codes>
__device__ __forceinline__ void store_octet(uint32_t to, const float (&values)[8]) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = pair_from_floats<Codes::kOperand>(values[Codes::value_in(i, 0)], values[Codes::value_in(i, 1)]);
  }
  ptx::stmatrix(to, pairs);
}

// A score warpgroup stages the columns of its half. Two quads share a row, 16 rows at a time.
//
// The order of a sum is free, so the query is stored in the order in which lanes load the cache: pair p of lane c's
// octet o meets word c of the 16-byte chunk 4 o + p.
template <class T>
__device__ __forceinline__ void stage_query(const Call& call, const Piece& piece, typename T::Shared& shared,
                                            int half) {
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  constexpr int kOctets = T::kHalf / 64;           // of a lane
  constexpr int kLoadOctets = 16 / Latent::kBits;  // in a lane's 16 bytes of cache
  const Problem& problem = call.problem;

  LKV_KEEP_ROLLED
  for (int first_row = 0; first_row < T::kRows; first_row += 16) {
    // Kept, so that what follows from it is not worked out ahead and held in registers.
    const auto thread = static_cast<int>(kept(threadIdx.x % 128));
    const int lane = thread % 32;
    const int quad = lane / 4 % 2;
    const int row = first_row + thread / 8;
    // Rows past the piece's repeat its last, and their results are dropped.
    const QueryRow source(call, piece.job, piece.first_row + smaller(row, piece.rows - 1));
    const uint8_t* rows[2] = {source.in(problem.q_latent), source.in(problem.q_rope)};
    float latent[kOctets + 1][8];
    auto& rope = latent[kOctets];
    const auto load = [&](Scalar type) {
      uint4 stored[kOctets + 1] = {};
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const uint32_t octet = quad * kOctets + i;
        const uint32_t place = (octet / kLoadOctets * 4 + lane % 4) * kLoadOctets + octet % kLoadOctets;
        stored[i] = load_query_octet(rows[0], half * T::kHalf + 8 * place, type);
      }
      if (32 * half < problem.cache.rope_dim)
        stored[kOctets] = load_query_octet(rows[1], 32 * half + lane % 4 * 8, type);
#pragma unroll
      for (int i = 0; i <= kOctets; ++i) decode_query_octet(stored[i], type, latent[i]);
    };
    float2 factors;
    factors.x = factors.y = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
    if (problem.q_type == Scalar::kBf16) {
      load(Scalar::kBf16);
    } else {
      load(problem.q_type == Scalar::kFp16 ? Scalar::kFp16 : Scalar::kE4m3);
    }
    if constexpr (T::kQuantized) factors.x *= normalize<T::kOneSum ? kOctets + 1 : kOctets>(latent, 8);
    if constexpr (Rope::kBits == 4) factors.y *= normalize<1>(&rope, 4);
    if (lane % 8 == 0) {
      shared.query_factors[half][0][row] = factors.x;
      shared.query_factors[half][1][row] = factors.y;
    }

    // This lane gives the address of pair lane / 8 of quad lane % 8.
    const int to_row = row / 4 * 4 + lane % 8 / 2;
    const int to_quad = lane % 2;
    const auto chunk = [&](int slab, int octet) {
      return ptx::shared_address(shared.query[slab]) + slab_offset(to_row, 64 * octet + lane / 8 * 16);
    };
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      store_octet<Latent>(chunk((2 * half + to_quad) * (kOctets / 2) + i / 2, i % 2), latent[i]);
    }
    if (T::kRopeTerms == 2 && quad == 1) {
#pragma unroll
      for (float& value : rope) value -= ptx::floats_from_bf16x2(ptx::bf16x2_from_floats(value, 0)).x;
    }
    store_octet<Rope>(chunk(T::kLatent / 64 + to_quad % T::kRopeTerms, half), rope);
  }
  ptx::async_proxy_fence();
}

}  // namespace lkv::cuda::narrow
