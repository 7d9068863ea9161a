// The indexer's scores, on the first product of any decode kernel: see tile_loop.hpp. A strip of keys is converted once
// and serves every head of every query token. Each token's heads are padded to whole groups.
#pragma once

#include "cpu/arena.hpp"
#include "cpu/kernels/row_reader.hpp"
#include "cpu/kernels/token_stream.hpp"

namespace lkv::cpu {

template <class Isa, class Kernel>
class IndexLoop {
 public:
  static constexpr IndexKernel entry() noexcept { return {scratch_bytes, score}; }

 private:
  using Floats = typename Isa::Floats;
  using Keys = TileTokens<Kernel::kTile>;
  static constexpr int kStripScores = Kernel::kStrip * kGroup;
  static constexpr int kPaddedStrip = ceil_div(Kernel::kStrip, kLanes<Isa>) * kLanes<Isa>;

  static size_t scratch_bytes(const IndexJob& job, int32_t tokens) {
    Arena arena(nullptr);
    const IndexLoop layout(job, tokens, arena);
    return arena.used();
  }

  static void score(const IndexJob& job, KeyTask task, uint8_t* scratch) {
    Arena arena(scratch);
    IndexLoop(job, task.queries->tokens, arena).run(task);
  }

  IndexLoop(const IndexJob& job, int32_t tokens, Arena& arena)
      : job_(job),
        has_key_scales_(format_row(job.problem.cache.format).latent.scale == ScaleKind::kFloatBlocks),
        codes_(has_key_scales_ ? as_plain_fp8(job.problem.cache) : job.problem.cache),
        token_groups_(ceil_div(job.problem.heads, kGroup)),
        kernel_(codes_, tokens * token_groups_ * kGroup, arena),
        queries_(arena.take<float>(int64_t{kGroup} * codes_.latent_dim)),
        weights_(arena.take<float>(int64_t{tokens} * token_groups_ * kGroup)),
        products_(arena.take<float>(int64_t{token_groups_} * kStripScores)),
        keys_(arena.take<Keys>(2)) {}

  // A key's one float scale goes on its products, so its codes take fp8's readers and stay exact in bf16.
  static CacheView as_plain_fp8(CacheView keys) {
    keys.format = Format::kFp8;
    return keys;
  }

  void run(KeyTask task) {
    const QueryTile& queries = *task.queries;
    TokenStream<Kernel::kTile> stream(job_.problem, queries.first_entry, task.begin, task.end);
    stream.next(keys_[0]);
    for (int token = 0; token < queries.tokens; ++token) set_token(queries, token);
    kernel_.begin();
    for (int32_t index = 0; keys_[index % 2].count > 0; ++index) {
      const Keys& tile = keys_[index % 2];
      Keys& next_tile = keys_[1 - index % 2];
      stream.next(next_tile);
      Prefetcher ahead(next_tile.spans, next_tile.span_count);
      for (int first = 0; first < tile.count; first += Kernel::kStrip) {
        score_strip(queries, tile, first, task.begin + index * Kernel::kTile + first, ahead);
      }
    }
    kernel_.end({}, 0);
  }

  void set_token(const QueryTile& queries, int token) {
    const Problem& problem = job_.problem;
    const int64_t width = codes_.latent_dim;
    const float fp8_shortfall = shortfall_of(Scalar::kE4m3);
    const float shortfall = (is_fp8(problem.q_type) ? fp8_shortfall : 1) * (has_key_scales_ ? fp8_shortfall : 1);
    for (int group = 0; group < token_groups_; ++group) {
      float* weights = weights_ + (token * token_groups_ + group) * kGroup;
      __builtin_memset(queries_, 0, kGroup * width * sizeof(float));
      __builtin_memset(weights, 0, kGroup * sizeof(float));
      for (int i = 0, head = group * kGroup; i < kGroup && head < problem.heads; ++i, ++head) {
        const uint8_t* query = problem.q_latent.row(queries.request, queries.first_token + token, head);
        read_blocks<Isa>(problem.q_type, query, width / kBlock, queries_ + i * width, kBlock);
        weights[i] = load<float>(job_.weights.row(queries.request, queries.first_token + token, head));
      }
      product_scale_ = kernel_.set_queries(token * token_groups_ + group, queries_, shortfall);
    }
  }

  // The strip starts at key `first` of the tile, which is at `position` in its request.
  void score_strip(const QueryTile& queries, const Keys& tile, int first, int32_t position, Prefetcher& ahead) {
    const int count = min(int{Kernel::kStrip}, tile.count - first);
    kernel_.load(tile.rows + first, first, count, ahead);
    float scales[Kernel::kStrip];
    for (int key = 0; key < Kernel::kStrip; ++key) {
      scales[key] = product_scale_ * (has_key_scales_ && key < count ? load<float>(tile.rows[first + key].scales) : 1);
    }
    for (int token = 0; token < queries.tokens; ++token) {
      multiply(token, first, ahead);
      float strip[kPaddedStrip];
      for (int key = 0; key < Kernel::kStrip; key += kLanes<Isa>) store(strip + key, weigh(token, key, scales));
      float* scores = queries.scores_of(token) + position;
      const int seen = min(count, queries.seen[token] - position);
      if (seen == Kernel::kStrip) {
        __builtin_memcpy(scores, strip, Kernel::kStrip * sizeof(float));
      } else {
        for (int key = 0; key < seen; ++key) scores[key] = strip[key];
      }
    }
  }

  // Leaves the strip's products with all of a token's heads in products_.
  void multiply(int token, int first, Prefetcher& ahead) {
    int group = 0;
    if constexpr (requires { &Kernel::template score_groups<2>; }) {
      for (; group + 2 <= token_groups_; group += 2) {
        kernel_.template score_groups<2>(first, token * token_groups_ + group, products_ + group * kStripScores, ahead);
      }
    }
    for (; group < token_groups_; ++group) {
      kernel_.score(first, token * token_groups_ + group, kGroup, products_ + group * kStripScores, ahead);
    }
  }

  // The scores of a vector's worth of the strip's keys, from `first` on.
  [[nodiscard]] LKV_SHARED Floats weigh(int token, int first, const float* scales) const {
    constexpr int kKeys = min(int{Kernel::kStrip}, kLanes<Isa>);
    Floats sums[kLanes<Isa>] = {};
    for (int head = 0; head < token_groups_ * kGroup; head += kLanes<Isa>) {
      const Floats weights = load<Floats>(weights_ + token * token_groups_ * kGroup + head);
      const float* products = products_ + head / kGroup * kStripScores + head % kGroup;
      LKV_UNROLLED for (int i = 0; i < kKeys; ++i) {
        const int key = min(first + i, Kernel::kStrip - 1);
        const Floats product = load<Floats>(products + key * kGroup) * scales[key];
        sums[i] = Isa::multiply_add(product < 0 ? Floats{} : product, weights, sums[i]);  // NaN stays
      }
    }
    return sums_of_lanes<Floats>([&](int i) __attribute__((always_inline)) { return sums[i]; });
  }

  const IndexJob& job_;
  bool has_key_scales_;
  CacheView codes_;  // the keys as the kernel reads them
  int token_groups_;
  Kernel kernel_;
  float* queries_;   // one group's, on their way to the kernel
  float* weights_;   // [token][padded head]
  float* products_;  // one token's: [group][key of the strip][kGroup]
  Keys* keys_;       // of this tile and the next
  float product_scale_ = 1;
};

}  // namespace lkv::cpu
