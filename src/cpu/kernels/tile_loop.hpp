// The one loop behind every CPU decode kernel. A tile of tokens is converted once, and serves every query row and both
// products. A `Kernel` owns the operands' layout and the two micro-kernels:
//
//   kTile, kStrip, kMaxRows, kScores      tokens of a tile, and of one step of the scores; rows at most; a ScoreKind
//   Kernel(cache, rows, arena)            takes its memory
//   begin(), end(sums, rows)              bracket a task; `end` leaves the sums' columns in order
//   set_queries(group, values, scale)     kGroup rows of floats; returns the factor that its scores still need
//   load(rows, first, count, ahead)       takes a strip, tokens first.. of the tile, and pads it with zeros
//   score(first, group, rows, scores, ahead)
//   accumulate(weights, count, rows, sums, ahead)      sums += weights x the tile's latent part
#pragma once

#include "cpu/arena.hpp"
#include "cpu/kernels/row_reader.hpp"
#include "cpu/kernels/softmax.hpp"
#include "cpu/kernels/token_stream.hpp"

namespace lkv::cpu {

template <class Isa, class Kernel>
class TileLoop {
 public:
  static constexpr DecodeKernel entry(const char* name) noexcept {
    return {name, Kernel::kMaxRows, scratch_bytes, attend};
  }

 private:
  using Softmax = GroupSoftmax<Isa, Kernel::kScores>;
  using Tokens = TileTokens<Kernel::kTile>;
  static constexpr int kTile = Kernel::kTile;
  static constexpr int kTileScores = kTile * kGroup;
  static constexpr int kScoreFloats = kTileScores * (Kernel::kScores == ScoreKind::kTwoPart ? 2 : 1);
  static_assert(kTile % Kernel::kStrip == 0 && Kernel::kMaxRows % kGroup == 0);

  static size_t scratch_bytes(const CacheView& cache, int32_t rows) {
    Arena arena(nullptr);
    const TileLoop layout(cache, rows, arena);
    return arena.used();
  }

  static void attend(const Task& task) {
    Arena arena(task.scratch);
    TileLoop(task.problem->cache, task.row_tile->rows, arena).run(task);
  }

  TileLoop(const CacheView& cache, int rows, Arena& arena)
      : cache_(cache),
        rows_(rows),
        groups_(ceil_div(rows, kGroup)),
        kernel_(cache, groups_ * kGroup, arena),
        queries_(arena.take<float>(int64_t{kGroup} * (cache.latent_dim + cache.rope_dim))),
        scores_(arena.take<float>(int64_t{groups_} * kScoreFloats)),
        softmax_(arena.take<Softmax>(groups_)),
        tokens_(arena.take<Tokens>(2)) {}

  void run(const Task& task) {
    TokenStream<kTile> stream(*task.problem, task.first_entry, task.begin, task.end);
    stream.next(tokens_[0]);
    Prefetcher first(tokens_[0].spans, tokens_[0].span_count);  // nothing to hide it behind, but bursts are fastest
    first.spread_over(1);
    first.step();
    begin(task);
    for (int32_t index = 0; tokens_[index % 2].count > 0; ++index) {
      const Tokens& tile = tokens_[index % 2];
      Tokens& next_tile = tokens_[1 - index % 2];
      stream.next(next_tile);
      Prefetcher ahead(next_tile.spans, next_tile.span_count);
      score_tile(tile.rows, tile.count, ahead);
      for (int group = 0; group < groups_; ++group) {
        accumulate_tile(task.sums, group, task.begin + index * kTile, tile.count, ahead);
      }
    }
    end(task.sums);
  }

  void score_tile(const CacheRow* tile, int count, Prefetcher& ahead) {
    for (int first = 0; first < count; first += Kernel::kStrip) {
      kernel_.load(tile + first, first, min(int{Kernel::kStrip}, count - first), ahead);
      for (int group = 0; group < groups_; ++group) {
        kernel_.score(first, group, rows_of(group), scores_of(group) + first * kGroup, ahead);
      }
    }
  }

  void accumulate_tile(const Sums& sums, int group, int32_t first, int count, Prefetcher& ahead) {
    Softmax& softmax = softmax_[group];
    float* weights = scores_of(group);
    const int rows = rows_of(group);
    const Sums outputs{sums.row(int64_t{group} * kGroup), sums.stride, nullptr};
    softmax.weigh(weights, weights + kTileScores, first, count, rows, score_scale_);
    for (int row = 0; row < rows; ++row) {
      if (softmax.rescale[row] != 1) scale_row(outputs.row(row), softmax.rescale[row]);
    }
    kernel_.accumulate(weights, count, rows, outputs, ahead);
  }

  void begin(const Task& task) {
    const Problem& problem = *task.problem;
    const RowTile& row_tile = *task.row_tile;
    const double query_scale =
        is_fp8(problem.q_type) ? double{shortfall_of(problem.q_type)} * problem.q_scale.get() : 1;
    const double scale = problem.sm_scale * query_scale * cache_scale();
    for (int group = 0; group < groups_; ++group) {
      read_queries(problem, row_tile, group);
      score_scale_ = kernel_.set_queries(group, queries_, scale);
      softmax_[group].reset();
    }
    for (int row = 0; row < rows_ && !problem.sparse; ++row) {
      const int32_t query = (row_tile.first_row + row) / problem.heads;
      const int32_t seen = problem.seen_by(row_tile.request, row_tile.queries, query, row_tile.tokens.length);
      softmax_[row / kGroup].seen[row % kGroup] = seen;
      softmax_[row / kGroup].window_start[row % kGroup] = problem.window_start(seen);
    }
    __builtin_memset(task.sums.values, 0, task.sums.stride * groups_ * kGroup * sizeof(float));
    kernel_.begin();
  }

  void read_queries(const Problem& problem, const RowTile& row_tile, int group) {
    const int64_t width = cache_.latent_dim + cache_.rope_dim;
    const int rows = rows_of(group);
    for (int i = 0; i < rows; ++i) {
      const auto read = [&](const HeadRows& part, int32_t count, float* target) {
        const uint8_t* source = row_tile.row_in(part, group * kGroup + i, problem.heads);
        read_blocks<Isa>(problem.q_type, source, count / kBlock, target, kBlock);
      };
      read(problem.q_latent, cache_.latent_dim, queries_ + i * width);
      if (cache_.rope_dim > 0) read(problem.q_rope, cache_.rope_dim, queries_ + i * width + cache_.latent_dim);
    }
    __builtin_memset(queries_ + rows * width, 0, (kGroup - rows) * width * sizeof(float));
  }

  void end(const Sums& sums) {
    kernel_.end(sums, rows_);
    for (int row = 0; row < rows_; ++row) {
      const Softmax& softmax = softmax_[row / kGroup];
      sums.states[row] = {softmax.row_max[row % kGroup], softmax.sum[row % kGroup]};
      const auto factor = static_cast<float>(cache_scale() * softmax.output_factor(row % kGroup));
      if (factor != 1) scale_row(sums.row(row), factor);
    }
  }

  // What a tile's values are short of the cache's.
  [[nodiscard]] double cache_scale() const {
    const FormatRow& format = format_row(cache_.format);
    if (!format.has_tensor_scale()) return 1;
    return double{shortfall_of(scalar_of(format.latent.codec))} * cache_.tensor_scale.get();
  }

  void scale_row(float* values, float factor) const {
    const int32_t width = cache_.latent_dim;
    for (int32_t i = 0; i < width; ++i) values[i] *= factor;
  }

  [[nodiscard]] int rows_of(int group) const { return min(int{kGroup}, rows_ - group * kGroup); }
  [[nodiscard]] float* scores_of(int group) const { return scores_ + int64_t{group} * kScoreFloats; }

  const CacheView& cache_;
  int rows_;
  int groups_;
  Kernel kernel_;
  float* queries_;  // one group's, on their way to the kernel
  float* scores_;
  Softmax* softmax_;
  Tokens* tokens_;  // of this tile and the next
  float score_scale_ = 1;
};

}  // namespace lkv::cpu
