// The score product again with bf16 operands, for a tile whose range is beyond those in fp16. It reads the codes from
// their stage, and the query and any e8m0 scales from global memory.
#pragma once

#include "cuda/decode/common.cuh"
#include "cuda/decode/hopper_narrow/tiles.cuh"
#include "cuda/decode/staged_row.cuh"
#include "cuda/dequant/row_reader.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// sums += keys . query over one octet of each lane. An fp16 query takes two bf16 terms.
__device__ __forceinline__ void add_octet_product(float (&sums)[4], const Pairs& first, const Pairs& second,
                                                  uint4 query, Scalar type) {
  LKV_KEEP_ROLLED
  for (int term = 0; term < (type == Scalar::kFp16 ? 2 : 1); ++term) {
    Pairs pairs;
    lifted_query_pairs(query, type, term > 0, pairs);
#pragma unroll
    for (int p = 0; p < 4; p += 2) {
      ptx::mma<Element::kBf16>(sums, {first[p], second[p], first[p + 1], second[p + 1]}, {pairs[p], pairs[p + 1]});
    }
  }
}

// The job's token that lies in this row of the ring.
template <class T>
__device__ __forceinline__ auto ring_row(const Call& call, const RowCopy& copy, const typename T::Shared& shared,
                                         const Job& job, int token, int row) {
  const uint32_t latent = latent_rows(shared, copy).at(row);
  const uint32_t rope = rope_rows(shared, copy).at(row);
  if constexpr (T::kMxScales) {
    const TokenPlace place = locate(call, job, token);
    return StagedCodes<const uint8_t*>{
        latent, rope, place.live ? call.problem.cache.scales.row(place.page, place.offset) : zero_row()};
  } else {
    return StagedRow{latent, rope, latent + T::kLatent};
  }
}

// A whole warp gives the scores, in base 2, of Blocks times eight query rows from `first_row` on. Each thread passes
// the rows of its two tokens. The scores start as zeros, and lie as mma's sums do.
template <class T, class Row, int Blocks>
__device__ __forceinline__ void rescore(const Call& call, const WorkItem& item, const Row (&rows)[2], int first_row,
                                        float (&scores)[Blocks][4]) {
  using Reader = RowReader<T::kFormat, Row>;
  const Problem& problem = call.problem;
  const CacheView& cache = problem.cache;
  const auto lane = static_cast<int>(pinned(lane_index()));
  const Reader readers[2] = {{cache, rows[0], lane % 4}, {cache, rows[1], lane % 4}};
  const uint8_t* queries[Blocks] = {};
  uint32_t nan_marks = 0;
  LKV_KEEP_ROLLED
  for (int slab = 0; slab < kMaxSlabs; slab = slab + 1 == T::kLatent / kSlabColumns ? kLatentSlabs : slab + 1) {
    const bool is_rope = slab == kLatentSlabs;
    if (slab == 0 || is_rope) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        const QueryRow query(call, item.job, item.first_row + min(first_row + 8 * block + lane / 4, item.rows - 1));
        queries[block] = query.in(is_rope ? problem.q_rope : problem.q_latent);
      }
    }
    const int column = slab % kLatentSlabs * kSlabColumns + lane % 4 * kLaneColumns;
    uint4 octets[Blocks][2] = {};
    SlabCodes codes[2] = {};
    if (!is_rope || column < cache.rope_dim) {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        octets[i / 2][i % 2] = load_query_octet(queries[i / 2], column + i % 2 * 8, problem.q_type);
      }
#pragma unroll
      for (int t = 0; t < 2; ++t) readers[t].fetch(slab, codes[t]);
    }

    const SlabOperands keys[2] = {Reader::widen(slab, codes[0], nan_marks), Reader::widen(slab, codes[1], nan_marks)};
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      float sums[4] = {};
#pragma unroll
      for (int o = 0; o < 2; ++o)
        add_octet_product(sums, keys[0].keys[o], keys[1].keys[o], octets[block][o], problem.q_type);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[block][i] += sums[i] * (Reader::kHasFloatScales && !is_rope ? Reader::factor_of(codes[i / 2]) : 1);
      }
    }
  }
  const bool has_nan = __any_sync(kAllLanes, (nan_marks & Bf16Operands<Codec::kE4m3>::kNanMarks) != 0);
  const float factor = has_nan ? NAN : problem.sm_scale * kLog2E * problem.q_scale.get() * cache.tensor_scale.get();
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i) scores[i / 4][i % 4] *= factor;
}

}  // namespace lkv::cuda::narrow
