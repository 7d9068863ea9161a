// Filling the stages, which the value warps do between their products. A warp has one group of rows of every stage.
#pragma once

#include "cuda/decode/hopper_wide/widen.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda::wide {

// Each piece takes a stage for its queries, then one for each tile. A stage is aimed at, fetched and completed in turn.
template <class T>
class Filler {
 public:
  __device__ Filler(const Call& call, const Boxes& boxes, Shared& shared, int warp)
      : call_(call), boxes_(boxes), shared_(shared), group_(warp) {
    open_piece();
  }

  // All value warps call this when they are done with the oldest stage.
  __device__ void refill() {
    bool residual = false;
    if constexpr (T::kResiduals) {
      // Only a scale of at most four bits gives products that fit a bf16.
      residual = ptx::barrier_any(kFillBarrier, 32 * kValueWarps, (scale_ahead_ & 0x000fffffU) != 0);
      scale_ahead_ = 0;
    } else {
      ptx::barrier_sync(kFillBarrier, 32 * kValueWarps);
    }
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    if (left_ == 0) return;
    if (T::kResiduals && group_ == 0 && lane() == 0) shared_.notes[stage_].residual = residual;
    if (at_queries_) {
      fetch_queries();
    } else {
      fetch_tile(residual);
    }
    if (!residual) advance();
  }

  // Waits for what refill() asked for, and hands it to the score warps. Boxes report to them directly.
  __device__ void complete() {
    if (pending_ == Pending::kNothing) return;
    ptx::copy_async_commit();
    ptx::copy_async_wait<0>();
    if constexpr (T::kQuantized) widen();
    ptx::async_proxy_fence();
    arrive(shared_.filled[stage_]);
    pending_ = Pending::kNothing;
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  enum class Pending : uint8_t { kNothing, kValues, kFp8Queries, kCodes, kResiduals };
  static constexpr int64_t kAbsent = -1;
  static constexpr int64_t kBadIndex = -2;

  [[nodiscard]] __device__ const Piece& piece() const { return shared_.plan.queue[queue_.index].piece; }
  [[nodiscard]] __device__ int row(const RowQuarter& mine) const { return group_ * kGroupRows + mine.row(); }
  [[nodiscard]] __device__ uint32_t group() const {
    return ptx::shared_address(shared_.stages[stage_]) + group_ * kGroupBytes;
  }

  __device__ void open_piece() {
    left_ = uniform(piece().rows > 0 ? 1 + piece().end_tile - piece().first_tile : 0);
    at_queries_ = true;
  }

  __device__ void advance() {
    at_queries_ = false;
    if (--left_ > 0) {
      aim();
    } else if (uniform(piece().last) == 0) {
      queue_.step();
      wait(shared_.plan.queued[queue_.index], queue_.lap);
      open_piece();
    }
  }

  // Finds the lane's next token. Rows that will be waited for in complete() have little time, so they start for L2 now.
  __device__ void aim() {
    const RowQuarter mine(group());
    const CacheView& cache = call_.problem.cache;
    const TokenPlace place = locate(call_, piece().job, (piece().end_tile - left_) * kTileTokens + row(mine));
    page_ = place.live ? place.page : place.bad ? kBadIndex : kAbsent;
    offset_ = place.offset;
    if (!place.live || (!T::kQuantized && boxes_.usable)) return;
    constexpr int kLatentBytes = kLatent * Latent::kBits / 8;
    constexpr int kStep = 64;
    const uint8_t* latent = cache.latent.row(page_, offset_) + kStep * mine.quarter();
#pragma unroll
    for (int byte = 0; byte < kLatentBytes; byte += 4 * kStep) ptx::prefetch_l2(latent + byte);
    if (cache.rope_dim > 0) ptx::prefetch_l2(cache.rope.row(page_, offset_) + 2 * Rope::kBits * mine.quarter());
    if constexpr (T::kResiduals) {
      scale_ahead_ = reinterpret_cast<const uint32_t*>(cache.scales.row(page_, offset_))[mine.quarter()];
    } else if constexpr (Latent::kBits == 4) {
      ptx::prefetch_l2(cache.scales.row(page_, offset_) + 5 * mine.quarter());
    }
  }

  __device__ void fetch_queries() {
    const RowQuarter mine(group());
    const Problem& problem = call_.problem;
    const bool there = row(mine) < piece().rows;
    const QueryRow query(call_, piece().job, piece().first_row + (there ? row(mine) : 0));
    if (T::kQuantized && problem.q_type == Scalar::kE4m3) {
      mine.copy<8, kRopeSlab>(0, query.in(problem.q_latent), there);
      mine.copy<8, 1>(kRopeSlab, query.in(problem.q_rope), there && problem.cache.rope_dim > 0);
      pending_ = Pending::kFp8Queries;
    } else {
      mine.copy<16, kRopeSlab>(0, query.in(problem.q_latent), there);
      mine.copy<16, 1>(kRopeSlab, query.in(problem.q_rope), there && problem.cache.rope_dim > 0);
      pending_ = Pending::kValues;
    }
  }

  __device__ void fetch_tile(bool residual) {
    const RowQuarter mine(group());
    const CacheView& cache = call_.problem.cache;
    const bool live = page_ >= 0;
    const uint32_t marks = __reduce_or_sync(kAllLanes, live ? 1U << mine.row() : page_ == kBadIndex ? 256 : 0);
    if (lane() == 0) {
      shared_.notes[stage_].live[group_] = static_cast<uint8_t>(marks);
      shared_.notes[stage_].bad[group_] = static_cast<uint8_t>(marks >> 8);
    }
    if (!T::kQuantized && boxes_.usable && marks == 255) {
      if (lane() == 0) fetch_boxes();
      __syncwarp();
      return;
    }
    const int64_t page = live ? page_ : 0;
    mine.copy<Latent::kBits, kRopeSlab>(0, cache.latent.row(page, offset_), live);
    mine.copy<Rope::kBits, 1>(kRopeSlab, cache.rope.row(page, offset_), live && cache.rope_dim > 0 && !residual);
    if constexpr (T::Scales::kBlock > 0) fetch_scales(mine, cache.scales.row(page, offset_), live);
    pending_ = residual ? Pending::kResiduals : Pending::kCodes;
  }

  __device__ void fetch_boxes() const {
    const CacheView& cache = call_.problem.cache;
    const uint32_t filled = ptx::shared_address(&shared_.filled[stage_]);
    const auto page = static_cast<int32_t>(page_);
    int32_t corner[4] = {0, cache.page_size > 1 ? offset_ : page, 0, cache.page_size > 1 ? page : 0};
    ptx::mbarrier_arrive_expect(filled, kGroupBytes);
    if (call_.schedule.team_size == 1) {
      ptx::tensor_copy(group(), &boxes_.latent, corner, filled, ptx::evict_first_policy());
    } else {
      ptx::tensor_copy(group(), &boxes_.latent, corner, filled);
    }
    if (boxes_.joined) return;
    corner[2] = cache.rope_dim > 0 ? 0 : 1;
    ptx::tensor_copy(group() + kRopeSlab * kAtomBytes, &boxes_.rope, corner, filled);
  }

  __device__ void fetch_scales(const RowQuarter& mine, const uint8_t* scales, bool live) {
    if constexpr (T::kResiduals) {
      const uint4 four = live ? *reinterpret_cast<const uint4*>(scales) : uint4{};
      scales_[0] = four.x, scales_[1] = four.y, scales_[2] = four.z, scales_[3] = four.w;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) scales_[i] = live ? scales[4 * i + mine.quarter()] : 0;
      if constexpr (Rope::kBits == 4) {
        scales_[4] = live && call_.problem.cache.rope_dim > 0 ? scales[16 + mine.quarter() / 2] : 0;
      }
    }
  }

  __device__ void widen() const {
    const RowQuarter mine(group());
    const auto scaled = [&](int slab, float2 codes) {
      const float scale = __uint_as_float(scales_[slab * kSlabColumns / kDsBlock]);
      return float2{codes.x * scale, codes.y * scale};
    };
    if (pending_ == Pending::kValues) return;
    if (pending_ == Pending::kFp8Queries || T::Scales::kBlock == 0) {
      mine.widen_bytes<kSlabs>([](int /*slab*/, float2 codes) { return round_to_bf16(codes); });
    } else if constexpr (Latent::kBits == 4) {
      mine.widen_latent_nibbles(scales_);
      if constexpr (Rope::kBits == 4) mine.widen_rope_nibbles(scales_[4]);
    } else if (pending_ == Pending::kCodes) {
      mine.widen_bytes<kRopeSlab>([&](int slab, float2 codes) { return round_to_bf16(scaled(slab, codes)); });
    } else {
      mine.widen_bytes<kRopeSlab>([&](int slab, float2 codes) {
        const float2 exact = scaled(slab, codes);
        const float2 rounded = ptx::floats_from_bf16x2(round_to_bf16(exact));
        return round_to_bf16({exact.x - rounded.x, exact.y - rounded.y});
      });
    }
  }

  const Call& call_;
  const Boxes& boxes_;
  Shared& shared_;
  int group_;

  // What is aimed at.
  Cursor<Plan<kWarps>::kDepth> queue_;
  int left_ = 0;  // stages of its piece
  bool at_queries_ = true;
  int64_t page_ = kAbsent;
  int32_t offset_ = 0;
  uint32_t scale_ahead_ = 0;

  // What was last fetched.
  int stage_ = -1;
  Pending pending_ = Pending::kNothing;
  uint32_t scales_[5] = {};
};

}  // namespace lkv::cuda::wide
