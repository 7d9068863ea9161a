// A team's attention over its tiles of one work item.
#pragma once

#include "cuda/decode/general/epilogue.cuh"
#include "cuda/decode/general/score.cuh"
#include "cuda/decode/general/softmax.cuh"

namespace lkv::cuda::general {

template <class Products>
class Team {
 public:
  // `warp` counts through both teams.
  __device__ Team(const Call& call, Shared& shared, const Products& products, int warp)
      : call_(call),
        shared_(shared),
        products_(products),
        index_(warp / kTeamWarps),
        warp_(warp % kTeamWarps),
        softmax_(shared, index_, warp_) {}

  // Comes after the query has been staged, and before a cache's first tile. The accumulators leave out the tensor scale
  // of the cache that is being read.
  __device__ __forceinline__ void open(float tensor_scale, bool has_sums) {
    const Problem& problem = call_.problem;
    if (has_sums && __any_sync(kAllLanes, tensor_scale != tensor_scale_)) {
      const float ratio = tensor_scale_ / tensor_scale;
#pragma unroll
      for (int i = 0; i < kLatentSlabs * kRows / 2; ++i) out_[i / (kRows / 2)][i % (kRows / 2)] *= ratio;
    }
    tensor_scale_ = tensor_scale;
    score_factor_ = problem.sm_scale * kLog2E * problem.q_scale.get() * tensor_scale;
    if (problem.sparse) return;
    const TokenRange own = shared_.visible[lane_index() % kRows];
    unmasked_ = {__reduce_max_sync(kAllLanes, own.begin), __reduce_min_sync(kAllLanes, own.end)};
  }

  // Of the tile that starts at `token`.
  template <class Row, class AllRead>
  __device__ __forceinline__ void add_tile(Format format, const TileRows<Row>& tile, int token, AllRead all_read) {
    Scores scores;
    score_tile(products_, format, call_.problem.cache, tile.rows, scores, all_read);
    if (call_.schedule.block_rows < kRows) {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) scores[i] = scores[i + kRows / 4] += scores[i];
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scores[i] = fmaf(scores[i], score_factor_, tile.biases[side_of(i)]);
    if (token < unmasked_.begin || token + kTileTokens > unmasked_.end) mask(token, scores);
    softmax_.write_weights(scores, out_);
    products_.add_output(out_);
    ptx::barrier_sync(kTeamBarrier + index_, kTeamThreads);  // every warp has read all of the tile's values
  }

  // By both teams. There is a tile of `values` for each of the first `teams`.
  __device__ __forceinline__ void epilogue(const QueuedItem& queued, PartialLayout layout, int teams,
                                           ValueTile* values) const {
    teams = uniform(queued.item.end_tile - queued.item.first_tile) > 1 ? teams : 1;
    if (index_ < teams) {
      store_accumulators(out_, values[index_]);
      softmax_.write_totals();
    }
    sync_consumers();
    write_rows(call_, layout, queued, teams, tensor_scale_, shared_, values);
  }

 private:
  // Adding keeps the NaN of a bad index.
  __device__ __forceinline__ void mask(int first, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const TokenRange visible = shared_.visible[row_of(own_row(i))];
      const int token = first + warp_ * kWarpTokens + quad_index() + 8 * side_of(i);
      if (token < visible.begin || token >= visible.end) scores[i] -= INFINITY;
    }
  }

  const Call& call_;
  Shared& shared_;
  const Products& products_;
  int index_;
  int warp_;  // within the team
  Softmax<Products> softmax_;
  Output out_ = {};
  TokenRange unmasked_ = {0, INT32_MAX};  // all query rows attend these tokens
  float tensor_scale_ = 1;
  float score_factor_ = 0;  // to base 2
};

// A work item's tokens in one of the two caches. A team has every `teams`-th of the work item's tiles.
struct TeamStretch {
  Stretch stretch;
  int first;  // the first token of the team's first tile
  int end;
  int tiles;  // of all teams

  __device__ TeamStretch(const Arguments& arguments, const WorkItem& item, int cache, int tiles_before, int team,
                         int teams)
      : stretch(cache == 0 ? arguments.schedule.first_stretch(arguments.calls[0].problem, item)
                           : arguments.schedule.second_stretch(item)),
        first(uniform(stretch.tokens.begin)),
        end(uniform(stretch.tokens.end)),
        tiles(max(end - first + kTileTokens - 1, 0) / kTileTokens) {
    first = team < teams ? first + ((team + tiles_before) & (teams - 1)) * kTileTokens : end;
  }
};

}  // namespace lkv::cuda::general
