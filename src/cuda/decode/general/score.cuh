// A tile's scores. Its codes are dequantized once, in registers: the score product takes them from there, and the
// output product from shared memory.
#pragma once

#include "cuda/decode/general/tiles.cuh"

namespace lkv::cuda::general {

template <class Products, Format Id, class Row>
class TileScorer {
  using Reader = RowReader<Id, Row, true>;

 public:
  __device__ TileScorer(const Products& products, const CacheView& cache, const Row (&rows)[2])
      : products_(products), readers_{{cache, rows[0], quad_lane()}, {cache, rows[1], quad_lane()}} {}

  // Gives query . key, or NaN for a tile with a NaN code. It calls all_read() after its last load of the rows.
  template <class AllRead>
  __device__ __forceinline__ void run(Scores& scores, AllRead all_read) {
#pragma unroll
    for (int slab = 0; slab < kDepth; ++slab) fetch(slab);
    Scores sums;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int slab = 0; slab < Reader::kSlabs; ++slab) {
      multiply_slab(slab, sums, scores);
      if (slab + kDepth < Reader::kSlabs) fetch(slab + kDepth);
      if (slab + kDepth + 1 == Reader::kSlabs) all_read();
    }
    const bool has_nan =
        Reader::kHasE4m3 && __any_sync(kAllLanes, (nan_marks_ & Bf16Operands<Codec::kE4m3>::kNanMarks) != 0);
    Products::wait_for_scores(sums);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      scores[i] = has_nan ? NAN : Reader::kHasFloatScales ? scores[i] + sums[i] : sums[i];
  }

 private:
  // The slabs of codes that a thread holds at a time. More would spill.
  static constexpr int kDepth = Reader::kHoldsScales                                       ? 8
                                : Reader::kLatentBits == 4                                 ? 5
                                : Reader::kHasFloatScales || format_row(Id).value_tail > 0 ? 2
                                                                                           : 3;

  __device__ __forceinline__ void fetch(int slab) {
#pragma unroll
    for (int side = 0; side < 2; ++side) readers_[side].fetch(slab, codes_[slab % kDepth][side]);
  }

  // A block with a float scale has its products added to `scaled` as it ends, and the next starts `sums` anew.
  __device__ __forceinline__ void multiply_slab(int slab, Scores& sums, Scores& scaled) {
    const SlabCodes(&codes)[2] = codes_[slab % kDepth];
    const SlabOperands operands[2] = {Reader::widen(slab, codes[0], nan_marks_),
                                      Reader::widen(slab, codes[1], nan_marks_)};
    Products::settle(nan_marks_);
    SlabSteps keys;
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      StepOperand values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        keys[step][i] = operands[i % 2].keys[step / 2][step % 2 * 2 + i / 2];
        values[i] = operands[i % 2].values[step / 2][step % 2 * 2 + i / 2];
      }
      if (slab < kLatentSlabs) products_.store_values(slab, step, values);
    }
    constexpr int kSummedSlabs = Reader::kHasFloatScales ? Reader::kBlockSlabs : kMaxSlabs + 1;
    products_.template start_scores<Reader::kKeyType>(slab, keys, slab % kSummedSlabs != 0, sums);
    if ((slab + 1) % kSummedSlabs != 0) return;
    Products::wait_for_scores(sums);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scaled[i] += sums[i] * Reader::factor_of(codes[side_of(i)]);
  }

  const Products& products_;
  Reader readers_[2];
  SlabCodes codes_[kDepth][2];
  uint32_t nan_marks_ = 0;
};

template <size_t Index>
constexpr Format kFormatAt = kFormats[Index].format;
constexpr size_t kFormatCount = kFormats.size();

// The same in the cache's format, which is one of those that Products::kReads.
template <class Products, size_t Index = 0, class Row, class AllRead>
__device__ __forceinline__ void score_tile(const Products& products, Format format, const CacheView& cache,
                                           const Row (&rows)[2], Scores& scores, AllRead all_read) {
  if constexpr (Index == kFormatCount) {
    __builtin_unreachable();
  } else {
    if constexpr (Products::template kReads<kFormatAt<Index>>) {
      if (format == kFormatAt<Index>) {
        return TileScorer<Products, kFormatAt<Index>, Row>(products, cache, rows).run(scores, all_read);
      }
    }
    score_tile<Products, Index + 1>(products, format, cache, rows, scores, all_read);
  }
}

}  // namespace lkv::cuda::general
