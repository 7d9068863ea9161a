// The score product again with bf16 operands, for a tile whose range is beyond those in fp16. It reads the rows and the
// query from global memory, and takes about twice as long as the rest of the tile's work.
#pragma once

#include "cuda/decode/common.cuh"
#include "cuda/dequant/row_reader.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

// sums += keys . query over one octet of each lane. An fp16 query takes two bf16 terms.
__device__ __forceinline__ void add_octet_product(float (&sums)[4], const Pairs& first, const Pairs& second, uint4 query,
                                                  Scalar type) {
  float values[8];
  decode_query_octet(query, type, values);
#pragma unroll
  for (int p = 0; p < 4; p += 2) {
    const uint32_t keys[4] = {first[p], second[p], first[p + 1], second[p + 1]};
    const float2 lifted[2] = {{values[p] * kLift, values[p + 4] * kLift}, {values[p + 1] * kLift, values[p + 5] * kLift}};
    const uint32_t rounded[2] = {ptx::bf16x2_from_floats(lifted[0].x, lifted[0].y),
                                 ptx::bf16x2_from_floats(lifted[1].x, lifted[1].y)};
    ptx::mma<Element::kBf16>(sums, keys, rounded);
    if (type != Scalar::kFp16) continue;
    ptx::mma<Element::kBf16>(sums, keys, {bf16_remainders(lifted[0], rounded[0]), bf16_remainders(lifted[1], rounded[1])});
  }
}

// A whole warp gives the scores, in base 2, of eight query rows from `first_row` on. Each thread passes the first of
// its two tokens, which are 8 apart. The scores lie as mma's sums do.
template <Format Id>
__device__ __forceinline__ void rescore(const Call& call, const WorkItem& item, int token, int first_row,
                                        float (&scores)[4]) {
  using Reader = RowReader<Id>;
  const Problem& problem = call.problem;
  const CacheView& cache = problem.cache;
  const auto lane = static_cast<int>(pinned(lane_index()));
  const TokenPlace places[2] = {locate(call, item.job, token), locate(call, item.job, token + 8)};
  const QueryRow query(call, item.job, item.first_row + min(first_row + lane / 4, item.rows - 1));
  const uint8_t* query_row = query.in(problem.q_latent);

  uint32_t nan_marks = 0;
#pragma unroll
  for (float& score : scores) score = 0;
  LKV_KEEP_ROLLED
  for (int slab = 0; slab < kMaxSlabs; ++slab) {
    const bool is_rope = slab == kLatentSlabs;
    if (is_rope) query_row = query.in(problem.q_rope);
    const int column = (is_rope ? 0 : slab * kSlabColumns) + lane % 4 * kLaneColumns;
    uint4 octets[2] = {};
    if (column < (is_rope ? cache.rope_dim : cache.latent_dim)) {
#pragma unroll
      for (int o = 0; o < 2; ++o) octets[o] = load_query_octet(query_row, column + 8 * o, problem.q_type);
    }
    SlabCodes codes[2];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      // The address is worked out anew for each slab, which takes fewer registers.
      const GlobalRow row(cache, places[t].page, pinned(places[t].offset));
      Reader(cache, places[t].live ? row : GlobalRow(), lane % 4).fetch(slab, codes[t]);
    }
    const SlabOperands operands[2] = {Reader::widen(slab, codes[0], nan_marks), Reader::widen(slab, codes[1], nan_marks)};
    float sums[4] = {};
#pragma unroll
    for (int o = 0; o < 2; ++o) add_octet_product(sums, operands[0].keys[o], operands[1].keys[o], octets[o], problem.q_type);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] += sums[i] * (Reader::kHasFloatScales && !is_rope ? Reader::factor_of(codes[i / 2]) : 1);
  }
  const bool has_nan = __any_sync(kAllLanes, (nan_marks & Bf16Operands<Codec::kE4m3>::kNanMarks) != 0);
  const float factor = has_nan ? NAN : problem.sm_scale * kLog2E * problem.q_scale.get() * cache.tensor_scale.get();
#pragma unroll
  for (float& score : scores) score *= factor;
}

}  // namespace lkv::cuda::narrow
