// Staging a piece's queries as the score product's second operand.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"

namespace lkv::cuda::narrow {

// Scales a row's values so that the largest is just below fp16's top. Returns the factor that undoes it.
template <int Octets>
__device__ __forceinline__ float normalize(float (&values)[Octets][8], int lanes) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
  const uint32_t exponent = larger(__float_as_uint(max_over_lanes(largest, 1, lanes)) >> 23, 32U) - 14;
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i) values[i / 8][i % 8] *= __uint_as_float((254 - exponent) << 23);
  return __uint_as_float(exponent << 23);
}

// The order of a sum is free, so the query is stored in the order in which lanes load the cache: lane c's octet number
// `octet` meets word c of the four 16-byte chunks from 4 * octet on.
template <class Codes>
__device__ __forceinline__ void store_octet(uint8_t* slab, int row, int octet, int c, const float (&values)[8]) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    *reinterpret_cast<uint32_t*>(slab + slab_offset(row, 64 * octet + 16 * pair + 4 * c)) =
        pair_from_floats<Codes::kOperand>(values[Codes::value_in(pair, 0)], values[Codes::value_in(pair, 1)]);
  }
}

// A score warpgroup stages the columns of its half. Two quads share a row, 16 rows at a time.
template <class T>
__device__ __forceinline__ void stage_query(const Call& call, const Piece& piece, typename T::Shared& shared,
                                            int half) {
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  constexpr int kOctets = T::kHalf / 64;           // of a lane
  constexpr int kLoadOctets = 16 / Latent::kBits;  // in a lane's 16 bytes of cache
  const Problem& problem = call.problem;
  const int c = lane_index() % 4;
  const int quad = lane_index() / 4 % 2;
  const bool has_rope = 32 * half < problem.cache.rope_dim;

  LKV_KEEP_ROLLED
  for (int row = static_cast<int>(threadIdx.x) % 128 / 8; row < T::kRows; row += 16) {
    uint4 stored[kOctets + 1] = {};
    if (row < piece.rows) {
      const QueryRow source(call, piece.job, piece.first_row + row);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const int octet = quad * kOctets + i;
        const int column = half * T::kHalf + 8 * ((octet / kLoadOctets * 4 + c) * kLoadOctets + octet % kLoadOctets);
        stored[i] = load_query_octet(source.in(problem.q_latent), column, problem.q_type);
      }
      if (has_rope) stored[kOctets] = load_query_octet(source.in(problem.q_rope), 32 * half + 8 * c, problem.q_type);
    }
    float2 factors;
    factors.x = factors.y = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();

    float latent[kOctets][8];
    float rope[1][8];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) decode_query_octet(stored[i], problem.q_type, latent[i]);
    decode_query_octet(stored[kOctets], problem.q_type, rope[0]);
    if constexpr (T::kQuantized) factors.x *= normalize(latent, 8);
    if constexpr (Rope::kBits < 16) factors.y *= normalize(rope, 4);

#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int octet = (2 * half + quad) * kOctets + i;
      store_octet<Latent>(shared.query[octet / 2], row, octet % 2, c, latent[i]);
    }
    if (T::kRopeTerms == 2 && quad == 1) {
#pragma unroll
      for (float& value : rope[0]) value -= ptx::floats_from_bf16x2(ptx::bf16x2_from_floats(value, 0)).x;
    }
    if (quad < T::kRopeTerms) store_octet<Rope>(shared.query[T::kLatent / 64 + quad], row, half, c, rope[0]);
    if (lane_index() % 8 == 0) {
      shared.query_factors[half][0][row] = factors.x;
      shared.query_factors[half][1][row] = factors.y;
    }
  }
  ptx::async_proxy_fence();
}

}  // namespace lkv::cuda::narrow
