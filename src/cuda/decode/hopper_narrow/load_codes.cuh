// Loading a tile of codes: its rows by TMA bulk copies, as they lie in the cache, and its mask and scales into the
// stage's metadata.
#pragma once

#include "cuda/decode/hopper_narrow/ring.cuh"
#include "cuda/dequant/row_reader.cuh"

namespace lkv::cuda::narrow {

template <class T>
class CodesLoader : public RingWriter<T> {
 public:
  __device__ CodesLoader(const Call& call, const RowCopy& copy, NoMaps /*maps*/, typename T::Shared& shared, int warp)
      : Ring(copy, shared, warp), call_(call) {}

  __device__ void load(const WorkItem& item, int first) {
    const Job job = item.job;
    TileSummary summary;
    if (copy_.whole_tiles && first + kTileTokens <= uniform(job.length)) {
      summary = load_whole_tile(job, first);
    } else if (copy_.runs) {
      summary = load_tile<true>(job, first);
    } else {
      summary = load_tile<false>(job, first);
    }
    this->store_summary(summary);
    if constexpr (T::kMxScales) {
      if (summary.largest_factor == INFINITY) refit_scales(item.job, first);
    }
  }

 private:
  using Ring = RingWriter<T>;
  using Ring::acquire_stage, Ring::report_issued, Ring::full_barrier, Ring::copy_, Ring::shared_, Ring::stage_;
  using Scales = typename T::Scales;

  [[nodiscard]] __device__ int place_in_run(int token) const { return token & (copy_.run_tokens - 1); }

  // The fast path, with half the instructions.
  __device__ TileSummary load_whole_tile(const Job& job, int first) {
    const CacheView& cache = call_.problem.cache;
    const WholeTile tile(call_, job, first);
    const int64_t page = tile.page;
    const uint32_t offset = tile.offset + token_of(0);
    Scales scales[kLaneTokens];
    if constexpr (T::kMxScales) {
      const uint8_t* row = cache.scales.row(page, offset);
      scales[0].template fetch_aligned<T::kLatent>(row, 0, cache.rope_dim);
      scales[1].template fetch_aligned<T::kLatent>(row + cache.scales.row_stride, cache.scales.row_stride & 2,
                                                   cache.rope_dim);
    }
    acquire_stage(kTileTokens);
    if (place_in_run(token_of(0)) == 0) copy(copy_.run_tokens, page, offset, token_of(0));
    report_issued();

    TileSummary summary = tile.summary();
    if constexpr (T::kMxScales) summary.largest_factor = write_scales(scales);
    return summary;
  }

  // The general path. With Runs, one copy takes a run of contiguous rows, and the lane that has the run's first token
  // issues it.
  template <bool Runs>
  __device__ TileSummary load_tile(const Job& job, int first) {
    TokenPlace places[kLaneTokens];
    locate_tokens<Runs>(call_, job, first + token_of(0), places);
    const uint32_t live[kLaneTokens] = {__ballot_sync(kAllLanes, places[0].live),
                                        __ballot_sync(kAllLanes, places[1].live)};
    const int run = Runs ? run_from(places[0], job.length - first) : 1;
    acquire_stage(__popc(live[0]) + __popc(live[1]));
    const bool full = (live[0] & live[1]) == kAllLanes;
    if (!Runs && full) {
      copy_single_rows(places);
    } else {
#pragma unroll
      for (int i = 0; i < (Runs ? 1 : kLaneTokens); ++i) {
        if (places[i].live && run > 0) copy(run, places[i].page, places[i].offset, token_of(i));
      }
    }
    report_issued();

    Scales scales[kLaneTokens];
    if constexpr (T::kMxScales) fetch_scales<Runs>(places, scales);
    TileSummary summary{{live[0], live[1]}, 0, 0};
    if (!full) {
      summary.bad = __any_sync(kAllLanes, places[0].bad || places[1].bad);
      zero_masked_rows(live);
    }
    if constexpr (T::kMxScales) summary.largest_factor = write_scales(scales);
    return summary;
  }

  // The length of the run that starts at the lane's first token, or 0 if none starts there. `left` counts the job's
  // tokens from the start of the tile.
  [[nodiscard]] __device__ int run_from(const TokenPlace& place, int left) const {
    const int token = token_of(0);
    const int offset = call_.problem.cache.page_size > 1 ? place.offset : token;
    if (place_in_run(token) > 0 && offset > 0) return 0;
    return min(min(left - token, copy_.run_tokens - place_in_run(token)), copy_.run_limit - offset);
  }

  [[nodiscard]] __device__ uint32_t latent_of(int token) const {
    const auto rows = latent_rows(shared_, copy_);
    return rows.at(stage_.row(token));
  }
  // This is rope_rows().at(), written out. Only in this form does the compiler take the choice between the two parts
  // out of the loop in copy_single_rows.
  [[nodiscard]] __device__ uint32_t rope_of(int token) const {
    return ptx::shared_address(shared_.rows) + copy_.rope_offset + stage_.row(token) * copy_.rope_stride;
  }

  __device__ void copy(int rows, int64_t page, uint32_t offset, int token) const {
    const CacheView& cache = call_.problem.cache;
    const uint64_t policy = ptx::evict_first_policy();
    ptx::tma_bulk_copy(latent_of(token), cache.latent.row(page, offset), rows * copy_.latent_bytes, full_barrier(),
                       policy);
    if (copy_.joined) return;
    ptx::tma_bulk_copy(rope_of(token), cache.rope.row(page, offset), rows * copy_.rope_stride, full_barrier(), policy);
  }

  // If each lane issues its own copies, the lanes run one after another, at 100 clocks a copy. With the warp converged
  // and one elected lane issuing them all, a copy takes a fifth of that.
  __device__ void copy_single_rows(const TokenPlace (&places)[kLaneTokens]) const {
    constexpr int kTogether = 8;
    const CacheView& cache = call_.problem.cache;
    const uint64_t policy = copy_.rereads ? ptx::evict_normal_policy() : ptx::evict_first_policy();
    LKV_KEEP_ROLLED
    for (bool rope = false;; rope = true) {
      const Plane& plane = rope ? cache.rope : cache.latent;
      const uint8_t* rows[kLaneTokens] = {plane.row(places[0].page, places[0].offset),
                                          plane.row(places[1].page, places[1].offset)};
      const int bytes = rope ? copy_.rope_stride : copy_.latent_bytes;
      const int stride = rope ? copy_.rope_stride : copy_.latent_stride;
      LKV_KEEP_ROLLED
      for (int token = 0; token < kTileTokens; token += kTogether) {
        const uint32_t to = rope ? rope_of(token) : latent_of(token);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const uint64_t from = __shfl_sync(kAllLanes, bits_as<uint64_t>(rows[i % 2]), token / 2 + i / 2);
          if (ptx::elect())
            ptx::tma_bulk_copy(row_after(to, i, stride, bytes), bits_as<const void*>(from), bytes, full_barrier(),
                               policy);
        }
      }
      if (rope || copy_.joined) return;
    }
  }

  // e8m0 scales lie in a tensor of their own, so the copies of the rows don't bring them.
  template <bool Runs>
  __device__ void fetch_scales(const TokenPlace (&places)[kLaneTokens], Scales (&scales)[kLaneTokens]) const {
    const CacheView& cache = call_.problem.cache;
    const int64_t step = cache.page_size > 1 ? cache.scales.row_stride : cache.scales.page_stride;
    const uint8_t* row = nullptr;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      row = Runs && i > 0 ? row + step : cache.scales.row(places[i].page, places[i].offset);
      if (places[i].live) scales[i].template fetch<T::kLatent>(cache, row, call_.scales_end);
    }
  }

  // Returns the tile's largest factor, or infinity if a token's scales lie so far apart that they need refit_scales.
  __device__ float write_scales(const Scales (&scales)[kLaneTokens]) const {
    auto& metadata = shared_.metadata[stage_.index];
    const int rope_dim = call_.problem.cache.rope_dim;
    const typename Scales::Fitted fitted[kLaneTokens] = {scales[0].template fit<T::kLatent>(rope_dim),
                                                         scales[1].template fit<T::kLatent>(rope_dim)};
    const float4 factors = {fitted[0].factor, fitted[0].rope_factor, fitted[1].factor, fitted[1].rope_factor};
    float largest_factor = fmaxf(fmaxf(factors.x, factors.y), fmaxf(factors.z, factors.w));
    if (fitted[0].far_apart() | fitted[1].far_apart()) largest_factor = INFINITY;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const auto& [a, b, c, d] = fitted[i].drops;
      ptx::store_shared(ptx::shared_address(metadata.drops[token_of(i)]), uint4{a, b, c, d});
    }
    ptx::store_shared(ptx::shared_address(&metadata.factors[token_of(0)]), factors);
    ptx::store_shared(ptx::shared_address(&metadata.rope_drops[token_of(0)]),
                      ptx::prmt(fitted[0].rope_drops, fitted[1].rope_drops, 0x5410));
    return max_over_warp(largest_factor);
  }

  // The rare path for scales that lie far apart. It reads them back from the stage's metadata, so that the usual tile
  // need not keep them in registers. A token whose small blocks still lose bits counts as kLossyPenalty times as large,
  // which makes the score warps fall back to bf16 operands that much sooner.
  __device__ void refit_scales(const Job& job, int first) const {
    constexpr float kLossyPenalty = 0x1p20F;
    auto& metadata = shared_.metadata[stage_.index];
    float largest_factor = 0;
    LKV_KEEP_ROLLED
    for (int token = token_of(0); token < token_of(kLaneTokens); ++token) {
      const auto drops = ptx::load_shared<uint4>(ptx::shared_address(metadata.drops[token]));
      const float2 factors = metadata.factors[token];
      typename Scales::Fitted fitted{
          {drops.x, drops.y, drops.z, drops.w}, metadata.rope_drops[token], factors.x, factors.y};
      const TokenPlace place = locate(call_, job, first + token);
      const auto* blocks = reinterpret_cast<const uint4*>(
          place.live ? call_.problem.cache.latent.row(place.page, place.offset) : zero_row());
      fitted.template refit_to_nonzero_blocks<T::kLatent>(blocks);
      const float penalty = fitted.template limit<T::kLatent>(blocks) ? kLossyPenalty : 1;
      largest_factor = fmaxf(largest_factor, fmaxf(fitted.factor, fitted.rope_factor) * penalty);
      const auto& [a, b, c, d] = fitted.drops;
      ptx::store_shared(ptx::shared_address(metadata.drops[token]), uint4{a, b, c, d});
      metadata.factors[token].x = fitted.factor;
      metadata.rope_drops[token] = static_cast<uint16_t>(fitted.rope_drops);
    }
    largest_factor = max_over_warp(largest_factor);
    if (lane_index() == 0) metadata.summary.largest_factor = largest_factor;
  }

  __device__ void zero_rows(int first, int end) const {
    LKV_KEEP_ROLLED
    for (int rows = 0; first < end; first += rows) {
      rows = min(end - first, copy_.run_tokens - place_in_run(first));
      zero_range(latent_of(first), latent_of(first) + rows * copy_.latent_bytes);
      if (!copy_.joined) zero_range(rope_of(first), rope_of(first) + rows * copy_.rope_stride);
    }
  }

  // A masked token still enters both products, where whatever the stage held before could be NaN.
  __device__ void zero_masked_rows(const uint32_t (&live)[kLaneTokens]) const {
    // Every e2m1 code is a finite number, so stale ones do no harm.
    if (kIsE2m1<typename T::Latent> && kIsE2m1<typename T::Rope>) return;
    // All rows after the last live token are zeroed together, and then the holes before it one by one.
    const int tail = max(max(63 - 2 * __clz(live[0]), 64 - 2 * __clz(live[1])), 0);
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
};

}  // namespace lkv::cuda::narrow
