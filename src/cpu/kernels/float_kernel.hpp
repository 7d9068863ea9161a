// The kernel for sets that multiply float32: any format, any query.
#pragma once

#include <type_traits>

#include "cpu/kernels/tile_loop.hpp"

namespace lkv::cpu {

// The tile is [block][token][kBlock] floats, so that every stride in the micro-kernels is a constant, whatever the
// width. Queries are [group][column][kGroup].
//
// `Score` is the type that scores are summed in. A float32 sum near 200 is off by more than an fp32 output may be, so
// fp32 queries take double.
template <class Isa, class Score>
class FloatKernel {
  static constexpr bool kExact = std::is_same_v<Score, double>;

 public:
  static constexpr int kTile = Isa::kTile;
  static constexpr int kStrip = Isa::kScoreTokens;
  static constexpr int kMaxRows = 64;
  static constexpr ScoreKind kScores = kExact ? ScoreKind::kTwoPart : ScoreKind::kPlain;

  FloatKernel(const CacheView& cache, int rows, Arena& arena)
      : cache_(cache),
        width_(cache.latent_dim + cache.rope_dim),
        tile_(arena.take<float>(width_ / kBlock * kBlockStride)),
        queries_(arena.take<Score>(rows * width_)),
        wide_strip_(arena.take<double>(kExact ? kStrip * width_ : 0)) {}

  void begin() {}
  void end(const Sums& /*sums*/, int /*rows*/) {}

  float set_queries(int group, const float* __restrict values, double scale) {
    Score* __restrict target = queries_ + group * kGroup * width_;
    const Score factor = kExact ? static_cast<Score>(scale) : 1;
    for (int64_t column = 0; column < width_; ++column) {
      LKV_UNROLLED for (int row = 0; row < kGroup; ++row) target[column * kGroup + row] =
          factor * values[row * width_ + column];
    }
    return kExact ? 1 : static_cast<float>(scale);
  }

  void load(const CacheRow* rows, int first, int count, Prefetcher& /*ahead*/) {
    float* strip = tile_ + first * kBlock;
    for (int i = 0; i < count; ++i) read_unscaled_row<Isa>(cache_, rows[i], strip + i * kBlock, kBlockStride);
    for (int64_t block = 0; block < width_ / kBlock && count < kStrip; ++block) {
      __builtin_memset(strip + block * kBlockStride + count * kBlock, 0, sizeof(float) * kBlock * (kStrip - count));
    }
    for (int64_t block = 0; block < width_ / kBlock && kExact; ++block) {
      for (int i = 0; i < kStripBlock; ++i) wide_strip_[block * kStripBlock + i] = strip[block * kBlockStride + i];
    }
  }

  void score(int first, int group, int rows, float* scores, Prefetcher& ahead) const {
    constexpr int kStep = Isa::kScoreVectors * kScoreLanes;
    const Score* queries = queries_ + group * kGroup * width_;
    const int padded = ceil_div(rows, kLanes<Isa>) * kLanes<Isa>;  // the softmax reads whole vectors of floats
    for (int lane = 0; lane < padded; lane += kStep) {
      with_constant<Isa::kScoreVectors>((padded - lane) / kScoreLanes, [&]<int Vectors>() {
        score_strip<Vectors>(first, queries + lane, scores + lane, ahead);
      });
    }
  }

  void accumulate(const float* weights, int count, int rows, const Sums& sums, Prefetcher& /*ahead*/) const {
    constexpr int kColumns = Isa::kValueVectors * kLanes<Isa>;
    static_assert(kBlock % kColumns == 0);
    const int passes = ceil_div(rows, int{Isa::kValueRows});
    for (int32_t column = 0; column < cache_.latent_dim; column += kColumns) {
      const float* values = tile_ + column / kBlock * kBlockStride + column % kBlock;
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int taken = (rows + pass) / passes;  // even passes: a short one would wait on its own sums
        with_constant<Isa::kValueRows>(taken, [&]<int Rows>() {
          accumulate_columns<Rows>(weights + row, values, count, sums.row(row) + column, sums.stride);
        });
        row += taken;
      }
    }
  }

 private:
  using ScoreVector = std::conditional_t<kExact, typename Isa::Doubles, typename Isa::Floats>;
  static constexpr int kScoreLanes = kLanesOf<ScoreVector>;
  static constexpr int kColumnsAFetch = kStrip > 8 ? 2 : 4;  // enough fetches for a strip of 16-bit rows
  static constexpr int kStripBlock = kStrip * kBlock;
  // The padding spreads a strip's blocks over the cache's sets.
  static constexpr int64_t kBlockStride = kTile * kBlock + kStripBlock + kLineFloats;

  template <int Vectors>
  [[gnu::noinline]] void score_strip(int first, const Score* queries, float* scores, Prefetcher& shared_ahead) const {
    Prefetcher ahead = shared_ahead;  // in registers
    RegisterBlock<FusedProduct<Isa, ScoreVector>, kStrip, Vectors> block;
    const Score* keys = nullptr;
    if constexpr (kExact) {
      keys = wide_strip_;
    } else {
      keys = tile_ + first * kBlock;
    }
    for (int64_t blocks = width_ / kBlock; blocks > 0; --blocks) {
#pragma GCC unroll 1
      for (int64_t i = 0; i < kBlock; i += kColumnsAFetch) {
        ahead.fetch_line();
        LKV_UNROLLED for (int j = 0; j < kColumnsAFetch; ++j)
            block.add_outer_product(keys + i + j, kBlock, queries + (i + j) * kGroup);
      }
      keys += kExact ? kStripBlock : kBlockStride;
      queries += kBlock * kGroup;
    }
    shared_ahead = ahead;
    block.each([&](ScoreVector sum, int token, int vector) {
      store_scores(scores + token * kGroup + vector * kScoreLanes, sum);
    });
  }

  LKV_SHARED static void store_scores(float* target, ScoreVector sum) {
    if constexpr (kExact) {
      LKV_UNROLLED for (int i = 0; i < kScoreLanes; ++i) {
        const auto rounded = static_cast<float>(sum[i]);
        target[i] = rounded;
        // From 2^24 on, a leftover could overflow its weight.
        target[kTile * kGroup + i] = __builtin_fabsf(rounded) < 0x1p24F ? static_cast<float>(sum[i] - rounded) : 0;
      }
    } else {
      store(target, sum);
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void accumulate_columns(const float* weights, const float* values, int count, float* sums,
                                                   int64_t stride) {
    RegisterBlock<FusedProduct<Isa, typename Isa::Floats>, Rows, Isa::kValueVectors> block;
    block.prefetch(sums, stride);
#pragma GCC unroll 4
    for (int64_t token = 0; token < count; ++token) {
      block.add_outer_product(weights + token * kGroup, 1, values + token * kBlock);
    }
    block.add_to(sums, stride);
  }

  const CacheView& cache_;
  int64_t width_;
  float* tile_;
  Score* queries_;
  double* wide_strip_;  // the strip being scored, as [block][token][kBlock]
};

}  // namespace lkv::cpu
