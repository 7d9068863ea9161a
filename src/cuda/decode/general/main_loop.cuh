// A team attends its tiles of one cache. Codes go from global memory straight to registers, and are dequantized once:
// the score product takes them from there, and the output product from shared memory.
#pragma once

#include "cuda/decode/general/cursor.cuh"
#include "cuda/decode/general/softmax.cuh"

namespace lkv::cuda::general {

// What a team's main loop needs to know of a stretch, in any format.
struct TeamTiles {
  int first;           // the first token of its first tile
  int end;             // of the stretch
  int step;            // from one of its tiles to the next
  TokenRange unmasked;  // all query rows attend these tokens
  float score_factor;  // to base 2
  bool splits_query;
  RowBytes row_bytes;
};

template <class Products, Format Id>
class MainLoop {
  static constexpr int kRows = Products::kRows;
  using Reader = RowReader<Id>;

 public:
  // `cursor` is at the team's first tile.
  __device__ MainLoop(const Call& call, const Shared<kRows>& shared, const Products& products, TokenCursor& cursor,
                      int team)
      : call_(call), shared_(shared), products_(products), cursor_(cursor), team_(team) {}

  __device__ __forceinline__ void run(const TeamTiles& tiles, Softmax<Products>& softmax, Output<kRows>& out) {
    start_tile(tiles);
    LKV_KEEP_ROLLED
    for (int token = tiles.first; token < tiles.end; token += tiles.step) {
      Scores<kRows> scores;
      score_tile(tiles, scores);
      if (token < tiles.unmasked.begin || token + kTileTokens > tiles.unmasked.end) mask(token, scores);
      softmax.write_weights(scores, out);
      products_.start_output(out);
      start_tile(tiles);
      Products::wait_for_output(out);
      ptx::barrier_sync(kTeamBarrier + team_, kTeamThreads);  // every warp has read all of the tile's values
    }
  }

 private:
  // The slabs of codes that a thread holds: a whole tile's, if the accumulators leave room for that.
  static constexpr int kCodeRegisters = kRows == kFewRows ? 90 : 40;
  static constexpr int kDepth = min(kCodeRegisters / (Reader::kLatentBits + 2), Reader::kSlabs);

  __device__ __forceinline__ void fetch(int slab) {
#pragma unroll
    for (int side = 0; side < 2; ++side) readers_[side].fetch(slab, codes_[slab % kDepth][side]);
  }

  // Starts loading the next tile from L2, and bringing the one after it there. The loads can't start sooner, since the
  // fence before the output product would wait for them.
  __device__ __forceinline__ void start_tile(const TeamTiles& tiles) {
    cursor_.open(call_.problem.cache, readers_, biases_);
    cursor_.advance(call_);  // it would wait for the codes too, if they had been asked for
#pragma unroll
    for (int slab = 0; slab < kDepth; ++slab) fetch(slab);
    cursor_.prefetch(call_.problem.cache, tiles.row_bytes);
  }

  // Dequantizes the tile, and leaves its values in shared memory.
  __device__ __forceinline__ void score_tile(const TeamTiles& tiles, Scores<kRows>& scores) {
    uint32_t nan_marks = 0;
    Scores<kRows> sums;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int slab = 0; slab < Reader::kSlabs; ++slab) {
      multiply_slab(slab, sums, scores, nan_marks);
      if (slab + kDepth < Reader::kSlabs) fetch(slab + kDepth);
    }
    Products::wait_for_scores(sums);
    if (Reader::kHasE4m3 && __any_sync(kAllLanes, (nan_marks & Bf16Operands<Codec::kE4m3>::kNanMarks) != 0)) {
      biases_[0] = NAN;
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scores[i] = Reader::kHasFloatScales ? scores[i] + sums[i] : sums[i];
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (tiles.splits_query) scores[i] = scores[i + kRows / 4] += scores[i];
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scores[i] = fmaf(scores[i], tiles.score_factor, biases_[side_of(i)]);
  }

  // A block with a float scale has its products added to `scaled` as it ends, and the next starts `sums` anew.
  __device__ __forceinline__ void multiply_slab(int slab, Scores<kRows>& sums, Scores<kRows>& scaled, uint32_t& nan_marks) const {
    const SlabCodes(&codes)[2] = codes_[slab % kDepth];
    const SlabOperands operands[2] = {Reader::widen(slab, codes[0], nan_marks),
                                      Reader::widen(slab, codes[1], nan_marks)};
    bool starts = slab == 0;
    if constexpr (Reader::kHasFloatScales) starts = slab % Reader::kBlockSlabs == 0;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      StepOperand keys[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        StepOperand values;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          keys[half][i] = operands[i % 2].keys[octet][2 * half + i / 2];
          values[i] = operands[i % 2].values[octet][2 * half + i / 2];
        }
        if (slab < kLatentSlabs) products_.store_values(slab, 2 * octet + half, values);
      }
      products_.template start_scores<Reader::kKeyType>(slab, 2 * octet, keys, !starts || octet > 0, sums);
    }
    if constexpr (Reader::kHasFloatScales) {
      if ((slab + 1) % Reader::kBlockSlabs != 0) return;
      Products::wait_for_scores(sums);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) scaled[i] += sums[i] * Reader::factor_of(codes[side_of(i)]);
    }
  }

  // Adding keeps the NaN of a bad index.
  __device__ __forceinline__ void mask(int first, Scores<kRows>& scores) const {
    const int own = first + static_cast<int>(threadIdx.x / 32 % kTeamWarps) * kWarpTokens + quad_index();
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const TokenRange visible = shared_.visible[row_of(own_row(i))];
      const int token = own + 8 * side_of(i);
      if (token < visible.begin || token >= visible.end) scores[i] -= INFINITY;
    }
  }

  const Call& call_;
  const Shared<kRows>& shared_;
  const Products& products_;
  TokenCursor& cursor_;
  int team_;
  Reader readers_[2];
  float biases_[2];
  SlabCodes codes_[kDepth][2];
};

}  // namespace lkv::cuda::general
