// Where a warp's tokens lie in the cache, tile after tile.
#pragma once

#include "cuda/decode/general/tiles.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda::general {

// Lanes l and l + 16 look up the warp's token l. The next tile's table entries are always on their way.
class TokenCursor {
 public:
  // `first` is the warp's first token, and `step` the distance to its next tile.
  __device__ TokenCursor(const Call& call, const Stretch& stretch, int first, int step)
      : first_entry_(stretch.job.first_entry),
        end_(stretch.tokens.end),
        token_(first + lane_index() % kWarpTokens),
        step_(step) {
    look_up(call);
  }

  __device__ __forceinline__ void advance(const Call& call) {
    const TokenPlace place = next_.place(call);
    page_ = place.page;
    offset_ = place.offset;
    bias_ = place.bias();
    token_ += step_;
    look_up(call);
  }

  // Starts bringing the rows into L2.
  __device__ __forceinline__ void prefetch(const CacheView& cache, RowBytes bytes) const {
    constexpr int kStep = 64;
    if (bias_ != 0) return;
    const RowAddress row(cache, page_, offset_);
    const int own = lane_index() / kWarpTokens * kStep;
    LKV_KEEP_ROLLED
    for (int byte = own; byte < bytes.latent; byte += 4 * kStep) {
      ptx::prefetch_to_l2(row.latent + byte);
      if (byte + 2 * kStep < bytes.latent) ptx::prefetch_to_l2(row.latent + byte + 2 * kStep);
    }
    if (own < bytes.rope) ptx::prefetch_to_l2(row.rope + own);
    if (bytes.scales > 0) ptx::prefetch_to_l2(row.scales + (own == 0 ? 0 : bytes.scales - 1));
  }

  // The readers of the thread's two tokens, and what is added to their scores.
  template <class Reader>
  __device__ __forceinline__ void open(const CacheView& cache, Reader (&readers)[2], float (&biases)[2]) const {
    const RowAddress own = bias_ == 0 ? RowAddress(cache, page_, offset_) : RowAddress();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int token = 8 * side + quad_index();
      RowAddress row;
      row.latent = of_lane(own.latent, token);
      row.rope = of_lane(own.rope, token);
      row.scales = of_lane(own.scales, token);
      readers[side] = Reader(cache, row, quad_lane());
      biases[side] = Warp::shuffle(bias_, token);
    }
  }

 private:
  __device__ static const uint8_t* of_lane(const uint8_t* pointer, int lane) {
    return bits_as<const uint8_t*>(Warp::shuffle(bits_as<uint64_t>(pointer), lane));
  }

  __device__ __forceinline__ void look_up(const Call& call) {
    next_ = Lookup(call, {.first_entry = first_entry_, .length = end_}, token_);
  }

  int64_t first_entry_;
  int end_;
  int token_;
  int step_;
  Lookup next_;

  int64_t page_ = 0;
  uint32_t offset_ = 0;
  float bias_ = 0;
};

}  // namespace lkv::cuda::general
