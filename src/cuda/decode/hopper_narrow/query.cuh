// Staging a work item's queries as the score product's second operand.
#pragma once

#include "cuda/decode/hopper_narrow/tiles.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// The column at which a score lane's octet number `octet` starts, if the lane loads `together` neighbouring octets at a
// time.
__device__ constexpr int column_of(int octet, int quad_lane, int together) {
  return 8 * ((octet / together * 4 + quad_lane) * together + octet % together);
}
template <class Codes>
constexpr int kLatentOctetsALoad = 16 / Codes::kBits;
template <class Codes>
constexpr int kRopeOctetsALoad = Codes::kBits == 16 ? 1 : 2;

// Scales a row's values so that the largest is just below fp16's top. Returns the factor that undoes it.
template <int Octets>
__device__ __forceinline__ float normalize(float (&values)[Octets][8], int lanes) {
  float tops[Octets] = {};
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i)
    tops[i % Octets] = fmaxf(tops[i % Octets], fabsf(values[i % Octets][i / Octets]));
  float largest = 0;
#pragma unroll
  for (const float top : tops) largest = fmaxf(largest, top);
  const uint32_t exponent = max(__float_as_uint(max_over_lanes(largest, 1, lanes)) >> 23, 32U) - 14;
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i) values[i / 8][i % 8] *= __uint_as_float((254 - exponent) << 23);
  return __uint_as_float(exponent << 23);
}

// Of a normalized row, fp16 rounds only the subnormals. This counts at least one, so that the bound on the error also
// tells how large the row is.
template <int Octets>
__device__ __forceinline__ float count_subnormals(const float (&values)[Octets][8], int lanes) {
  float subnormals = 0;
#pragma unroll
  for (int i = 0; i < 8 * Octets; ++i) {
    const float value = values[i / 8][i % 8];
    if (value != 0 && fabsf(value) < kF16LeastNormal) subnormals += 1;
  }
  return fmaxf(sum_over_lanes(subnormals, 1, lanes), 1);
}

template <class Codes, bool InOrder>
__device__ __forceinline__ void store_octet(uint32_t to, const float (&values)[8]) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = pair_from_floats<Codes::kOperand>(values[Codes::value_in(i, 0)], values[Codes::value_in(i, 1)]);
  }
  if constexpr (InOrder) {
    ptx::store_shared(to, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  } else {
    ptx::stmatrix(to, pairs);
  }
}

// All score warps synchronize twice for each query: before it overwrites the previous one, and once it is written. A
// named barrier would do, but racecheck loses track of one that a warpgroup without a tile passes twice in a row.
enum class QueryPhase : uint8_t { kPreviousIsDone, kWritten };

template <class Shared>
__device__ __forceinline__ void sync_score_warps(Shared& shared, QueryPhase phase) {
  signal(shared.query_sync);
  wait(shared.query_sync, static_cast<uint32_t>(phase));
}

// The first two score warpgroups call this. Four quads share a row, 16 rows at a time.
//
// The order of a sum is free, so the query is stored in the order in which lanes load the cache: pair p of lane c's
// octet o meets word c of the 16-byte chunk 4 o + p. Swizzled rows are read in the order of their columns.
template <class T>
__device__ __forceinline__ void write_query(const Call& call, const WorkItem& item, typename T::Shared& shared) {
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  constexpr int kOctets = T::kOctets / 4;  // of a lane
  const Problem& problem = call.problem;

  LKV_KEEP_ROLLED
  for (int first_row = 0; first_row < T::kRows; first_row += 16) {
    // Pinned, so that the compiler does not compute the addresses below ahead of time and hold them in registers.
    const auto thread = static_cast<int>(pinned(threadIdx.x % kHalfThreads));
    const int lane = thread % 32;
    const int quad = lane / 4 % 4;
    const int row = first_row + thread / 16;
    // Rows past the work item's repeat its last, and their results are dropped.
    const QueryRow source(call, item.job, item.first_row + min(row, item.rows - 1));
    const uint8_t* rows[2] = {source.in(problem.q_latent), source.in(problem.q_rope)};
    float values[kOctets + 1][8];
    auto& rope = values[kOctets];
    const auto load = [&](Scalar type) {
      uint4 stored[kOctets + 1] = {};
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        stored[i] = load_query_octet(rows[0], 128 * i + column_of(quad, lane % 4, kLatentOctetsALoad<Latent>), type);
      }
      const int column = column_of(quad % 2, lane % 4, kRopeOctetsALoad<Rope>);
      if (column < problem.cache.rope_dim) stored[kOctets] = load_query_octet(rows[1], column, type);
#pragma unroll
      for (int i = 0; i <= kOctets; ++i) decode_query_octet(stored[i], type, values[i]);
    };
    float factor = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
    const int seen = source.seen(problem, item.job);
    if (problem.q_type == Scalar::kBf16) {
      load(Scalar::kBf16);
    } else {
      load(problem.q_type == Scalar::kFp16 ? Scalar::kFp16 : Scalar::kE4m3);
    }
    float error = 0;
    if constexpr (T::kQuantized) {
      factor *= normalize(values, 16);
      // Most queries are so small that it would do no harm if all of their values were subnormal.
      constexpr float kHarmlessFactor = T::kBlockScales ? 0x1p-11F : 0x1p-5F;
      const bool counts = __any_sync(kAllLanes, fabsf(factor) > kHarmlessFactor);
      error = fabsf(factor) * kF16UnderflowError * (counts ? count_subnormals(values, 16) : T::kLatent + 64);
    }
    // The last two quads store the rope part's second term: what rounding the first to bf16 lost.
    if (T::kRopeTerms == 2 && quad >= 2) {
#pragma unroll
      for (float& value : rope) value -= ptx::floats_from_bf16x2(ptx::bf16x2_from_floats(value, 0)).x;
    }

    if (first_row == 0) sync_score_warps(shared, QueryPhase::kPreviousIsDone);
    if (lane % 16 == 0) {
      shared.query_factors[place_of_row(row)] = factor;
      if (T::kQuantized) shared.query_errors[place_of_row(row)] = error;
      shared.seen[place_of_row(row)] = seen;
    }
    // To stmatrix, this lane gives the address of pair lane / 8 of quad lane % 8.
    const int to_quad = T::kSwizzled ? quad : lane % 4;
    const SharedTile<QuerySlabs<T>> slabs(shared.query);
    const auto to = T::kSwizzled ? slabs.from(0, row, lane % 8 * 16)
                                 : slabs.from(0, row / 2 * 2 + lane % 8 / 4, to_quad % 2 * 64 + lane / 8 * 16);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) store_octet<Latent, T::kSwizzled>(to.at(2 * i + to_quad / 2), values[i]);
    if (!T::kSwizzled || quad < 2)
      store_octet<Rope, T::kSwizzled>(to.at(T::kLatent / 64 + to_quad / 2 % T::kRopeTerms), rope);
  }
  ptx::async_proxy_fence();
}

// All score warps call this.
template <class T>
__device__ __forceinline__ void stage_query(const Call& call, const WorkItem& item, typename T::Shared& shared,
                                            int group) {
  if (T::kScoreGroups == 2 || group < 2) {
    write_query<T>(call, item, shared);
  } else {
    sync_score_warps(shared, QueryPhase::kPreviousIsDone);
  }
  sync_score_warps(shared, QueryPhase::kWritten);
}

}  // namespace lkv::cuda::narrow
