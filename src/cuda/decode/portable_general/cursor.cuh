// Where a warp's tokens lie in the cache, tile after tile.
#pragma once

#include "cuda/decode/general/tiles.cuh"

namespace lkv::cuda::general {

// Lanes l and l + 16 look up the warp's token l. The next tile's table entries are always on their way.
class TokenCursor {
 public:
  // `first` is the warp's first token, and `step` the distance to its next tile.
  __device__ TokenCursor(const Call& call, const Stretch& stretch, int first, int step)
      : call_(call),
        job_{.first_entry = stretch.job.first_entry, .length = stretch.tokens.end},
        token_(first + lane_index() % kWarpTokens),
        step_(step),
        lookup_(call, job_, token_) {}

  __device__ __forceinline__ TileRows<GlobalRow> next() {
    const TokenPlace place = lookup_.place(call_);
    token_ += step_;
    lookup_ = Lookup(call_, job_, token_);
    const GlobalRow own = place.live ? GlobalRow(call_.problem.cache, place.page, place.offset) : GlobalRow();
    TileRows<GlobalRow> tile;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int token = 8 * side + quad_index();
      tile.rows[side].latent = of_lane(own.latent, token);
      tile.rows[side].rope = of_lane(own.rope, token);
      tile.rows[side].scales = of_lane(own.scales, token);
      tile.biases[side] = Warp::shuffle(place.bias(), token);
    }
    return tile;
  }

 private:
  __device__ static const uint8_t* of_lane(const uint8_t* pointer, int lane) {
    return bits_as<const uint8_t*>(Warp::shuffle(bits_as<uint64_t>(pointer), lane));
  }

  const Call& call_;
  Job job_;
  int token_;
  int step_;
  Lookup lookup_;
};

}  // namespace lkv::cuda::general
