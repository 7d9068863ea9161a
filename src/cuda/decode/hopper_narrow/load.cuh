// The loader warps. They fill stages in turn: rows by bulk copy, and notes on masks and scales.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::narrow {

template <int Latent>
__device__ __forceinline__ void write_notes(Notes<NoScales>& /*notes*/, int /*slot*/, NoScales /*scales*/,
                                            int /*rope_dim*/) {}

template <int Latent, bool ScalesRope>
__device__ __forceinline__ void write_notes(Notes<E8m0Scales<ScalesRope>>& notes, int slot,
                                            const E8m0Scales<ScalesRope>& scales, int rope_dim) {
  constexpr int kHalfWords = Latent / 256;
  constexpr float kLossyHazard = 2048;
  const auto fitted = scales.template fit<Latent>(rope_dim);
  notes.factor[slot] = fitted.factor;
  notes.hazard[slot] = fitted.lossy ? fitted.factor * kLossyHazard : fitted.factor;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    notes.rope_factor[half][slot] = fitted.rope_factors[half];
#pragma unroll
    for (int i = 0; i < kHalfWords; ++i) notes.exponents[half][slot][i] = fitted.exponents[half * kHalfWords + i];
  }
}

template <int Latent>
__device__ __forceinline__ void write_notes(Notes<FloatScales>& notes, int slot, const FloatScales& scales,
                                            int rope_dim) {
  const auto fitted = scales.fit<Latent>(rope_dim);
  notes.factor[slot] = fitted.factor;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    notes.scale[i][slot] = fitted.scales[i];
    notes.ratio[i][slot] = static_cast<uint16_t>(ptx::f16x2_from_floats(fitted.ratios[i], 0));
  }
}

template <class T>
class Loader {
 public:
  __device__ Loader(const Call& call, const RowCopy& copy, typename T::Shared& shared, int warp)
      : call_(call), copy_(copy), shared_(shared), stage_{warp} {}

  __device__ void run() {
    int skip = stage_.index;  // tiles until this warp's turn
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Piece& piece = assignment.piece;
      const int end = uniform(piece.end_tile);
      int tile = uniform(piece.first_tile) + skip;
      for (; tile < end; tile += T::kLoaders) load_tile(piece.job, tile);
      skip = tile - end;
    });
  }

 private:
  static constexpr int kLaneTokens = kTileTokens / 32;

  __device__ void load_tile(const Job& job, int tile) {
    const CacheView& cache = call_.problem.cache;
    const int first = tile * kTileTokens + lane_index();
    TokenPlace places[kLaneTokens];
    typename T::Scales scales[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) places[i] = locate(call_, job, first + 32 * i);
    const uint32_t live[kLaneTokens] = {__ballot_sync(kAllLanes, places[0].live),
                                        __ballot_sync(kAllLanes, places[1].live)};

#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (!places[i].live) continue;
      scales[i].fetch(cache, cache.scales.row(places[i].page, places[i].offset), call_.scales_end);
    }

    wait_for_stage();
    const uint32_t loaded = ptx::shared_address(&shared_.loaded[stage_.index]);
    if (lane_index() == 0) ptx::mbarrier_expect(loaded, (__popc(live[0]) + __popc(live[1])) * row_bytes());
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i)
      copy_rows(places[i], lane_index() + 32 * i, job.length - first - 32 * i, loaded);
    if (first_lap_ && copy_.runs) let_next_stage_start();

    if ((live[0] & live[1]) != kAllLanes) zero_rows(~(uint64_t{live[1]} << 32 | live[0]));
    auto& notes = shared_.stages[stage_.index].notes;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int slot = slot_of_token(lane_index() + 32 * i);
      notes.bias[slot] = places[i].bias();
      write_notes<T::kLatent>(notes, slot, scales[i], cache.rope_dim);
    }
    arrive(shared_.loaded[stage_.index]);
    stage_.step(T::kLoaders);
    first_lap_ &= stage_.lap == 0;
  }

  // The first tiles are asked for in order, so that work can start on one while the others arrive. Single rows take too
  // long to ask for to wait for that.
  __device__ void wait_for_stage() const {
    if (first_lap_ && (stage_.index == 0 || !copy_.runs)) arrive_for_all(shared_.drained[stage_.index]);
    wait(shared_.drained[stage_.index], stage_.lap);
  }
  __device__ void let_next_stage_start() const {
    if (stage_.index + 1 < T::kStages) arrive_for_all(shared_.drained[stage_.index + 1]);
  }
  __device__ static void arrive_for_all(uint64_t& barrier) {
    __syncwarp();
    if (lane_index() < kRoleWarps) ptx::mbarrier_arrive(ptx::shared_address(&barrier));
  }

  [[nodiscard]] __device__ int row_bytes() const {
    return copy_.joined ? copy_.latent_stride : copy_.latent_stride + copy_.rope_stride;
  }
  [[nodiscard]] __device__ uint32_t group_of(int token) const {
    return ptx::shared_address(shared_.stages[stage_.index].rows) + token / kGroupRows * T::kGroupBytes;
  }

  // The lane of a run's first token copies the whole run. `left` counts the job's tokens from this one on.
  __device__ void copy_rows(const TokenPlace& place, int token, int left, uint32_t barrier) const {
    const CacheView& cache = call_.problem.cache;
    const int row = token % kGroupRows;
    const int offset = cache.page_size > 1 ? place.offset : row;
    if (!place.live || (copy_.runs && row > 0 && offset > 0)) return;
    const int rows = copy_.runs ? smaller(smaller(kGroupRows - row, copy_.run_limit - offset), left) : 1;
    const uint64_t policy = ptx::evict_first_policy();
    ptx::bulk_copy(group_of(token) + row * copy_.latent_stride, cache.latent.row(place.page, place.offset),
                   rows * copy_.latent_stride, barrier, policy);
    if (copy_.joined) return;
    ptx::bulk_copy(group_of(token) + copy_.rope_offset + row * copy_.rope_stride,
                   cache.rope.row(place.page, place.offset), rows * copy_.rope_stride, barrier, policy);
  }

  // A masked token still enters both products, where whatever the stage held before could be NaN.
  __device__ void zero_rows(uint64_t tokens) const {
    if (T::kExpands && T::kRopeTerms == 1) return;  // no e2m1 code is
    const int latent_bytes = copy_.latent_stride;
    LKV_KEEP_ROLLED
    for (; tokens != 0; tokens &= tokens - 1) {
      const int token = __ffsll(static_cast<int64_t>(tokens)) - 1;
      const int row = token % kGroupRows;
      const uint32_t latent = group_of(token) + row * latent_bytes;
      const uint32_t rope = group_of(token) + copy_.rope_offset + row * copy_.rope_stride - latent_bytes;
#pragma unroll
      for (int i = 0; i < ceil_div(T::kGroupBytes / kGroupRows, 512); ++i) {
        const int byte = 512 * i + 16 * lane_index();
        if (byte < row_bytes()) ptx::store_shared((byte < latent_bytes ? latent : rope) + byte, uint4{});
      }
    }
    ptx::async_proxy_fence();
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  Cursor<T::kStages> stage_;
  bool first_lap_ = true;
};

}  // namespace lkv::cuda::narrow
