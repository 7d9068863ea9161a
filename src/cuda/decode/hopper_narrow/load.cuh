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
  notes.lift[slot] = ptx::lg2(fitted.factor);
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

  // Rows that one copy takes. The lane of the first has it.
  struct Run {
    const uint8_t* from;
    int rows;
  };

  __device__ static int token_of(int i) { return kLaneTokens * lane_index() + i; }

  __device__ void load_tile(const Job job, int tile) {
    const CacheView& cache = call_.problem.cache;
    const int first = tile * kTileTokens;
    const Lookup lookups[kLaneTokens] = {{call_, job, first + token_of(0)}, {call_, job, first + token_of(1)}};
    TokenPlace places[kLaneTokens];
    typename T::Scales scales[kLaneTokens];
    uint32_t live[kLaneTokens];
    Run runs[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      places[i] = lookups[i].place(call_);
      live[i] = __ballot_sync(kAllLanes, places[i].live);
      runs[i] = run_from(places[i], token_of(i), job.length - first);
      if (places[i].live) scales[i].fetch(cache, cache.scales.row(places[i].page, places[i].offset), call_.scales_end);
    }

    wait_for_stage();
    const uint32_t loaded = ptx::shared_address(&shared_.loaded[stage_.index]);
    if (lane_index() == 0) ptx::mbarrier_expect(loaded, (__popc(live[0]) + __popc(live[1])) * row_bytes());
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (runs[i].rows > 0) copy(runs[i], places[i], token_of(i), loaded);
    }
    if (first_lap_) arrive(shared_.first_asked[stage_.index]);

    if ((live[0] & live[1]) != kAllLanes) zero_masked_rows(live);
    auto& notes = shared_.stages[stage_.index].notes;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int slot = T::slot_of_token(token_of(i));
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
    if (!first_lap_) {
      wait(shared_.drained[stage_.index], stage_.lap ^ 1);
    } else if (stage_.index > 0 && copy_.runs) {
      wait(shared_.first_asked[stage_.index - 1], 0);
    }
  }

  [[nodiscard]] __device__ int row_bytes() const {
    return copy_.joined ? copy_.latent_stride : copy_.latent_stride + copy_.rope_stride;
  }
  [[nodiscard]] __device__ uint32_t latent_of(int token) const {
    return ptx::shared_address(shared_.stages[stage_.index].rows) + token * copy_.latent_stride;
  }
  [[nodiscard]] __device__ uint32_t rope_of(int token) const {
    return latent_of(0) + copy_.rope_offset + token * copy_.rope_stride;
  }

  // `left` counts the job's tokens from the tile's first.
  [[nodiscard]] __device__ Run run_from(const TokenPlace& place, int token, int left) const {
    const CacheView& cache = call_.problem.cache;
    const int offset = cache.page_size > 1 ? place.offset : token;
    const int rows =
        token > 0 && offset > 0 ? 0 : smaller(smaller(left, int{kTileTokens}) - token, copy_.run_limit - offset);
    return {cache.latent.row(place.page, place.offset), place.live ? (copy_.runs ? rows : 1) : 0};
  }

  __device__ void copy(const Run& run, const TokenPlace& place, int token, uint32_t barrier) const {
    const uint64_t policy = ptx::evict_first_policy();
    ptx::bulk_copy(latent_of(token), run.from, run.rows * copy_.latent_stride, barrier, policy);
    if (copy_.joined) return;
    ptx::bulk_copy(rope_of(token), call_.problem.cache.rope.row(place.page, place.offset), run.rows * copy_.rope_stride,
                   barrier, policy);
  }

  __device__ void zero_rows(int first, int end) const {
    const auto zero = [](uint32_t from, uint32_t to) {
#pragma unroll 4
      for (uint32_t at = from + 16 * lane_index(); at < to; at += 16 * 32) ptx::store_shared(at, uint4{});
    };
    zero(latent_of(first), latent_of(end));
    if (!copy_.joined) zero(rope_of(first), rope_of(end));
  }

  // A masked token still enters both products, where whatever the stage held before could be NaN.
  __device__ void zero_masked_rows(const uint32_t (&live)[kLaneTokens]) const {
    if (T::kExpands && T::kRopeTerms == 1) return;  // no e2m1 code is
    const int tail = larger(larger(63 - 2 * __clz(live[0]), 64 - 2 * __clz(live[1])), 0);
    uint64_t holes = ~(uint64_t{live[1]} << 32 | live[0]);
    holes &= ((uint64_t{1} << tail / 2) - 1) << 32 | ((uint64_t{1} << (tail + 1) / 2) - 1);
    LKV_KEEP_ROLLED
    for (int first = tail, end = kTileTokens;; holes &= holes - 1) {
      zero_rows(first, end);
      if (holes == 0) break;
      const int bit = __ffsll(static_cast<int64_t>(holes)) - 1;
      first = bit % 32 * kLaneTokens + bit / 32;
      end = first + 1;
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
