// Filling the stages, which the value warps do between their products. A warp has one group of rows of every stage.
#pragma once

#include "cuda/decode/hopper_wide/widen.cuh"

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
#pragma unroll
    for (uint32_t& scale : scales_) scale = 0;  // so that they need no registers between stages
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

  // Waits for what refill() asked for, and hands it to the score warps. Boxes of 16-bit values report to them directly.
  __device__ void complete() {
    if (pending_ == Pending::kNothing) return;
    if (T::kQuantized && boxed_) {
      wait(shared_.landed[group_], landings_);
      landings_ ^= 1;
      boxed_ = false;
    } else {
      ptx::copy_async_commit();
      ptx::copy_async_wait<0>();
      __syncwarp();
    }
    if constexpr (T::kQuantized) widen();
    ptx::async_proxy_fence();
    arrive(shared_.filled[stage_]);
    pending_ = Pending::kNothing;
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  enum class Pending : uint8_t { kNothing, kValues, kFp8Queries, kCodes, kResiduals };
  static constexpr uint32_t kLatentLanding = landing<Latent::kBits, T::kCodedSlabs>(0);
  static constexpr uint32_t kRopeLanding = landing<Latent::kBits, T::kCodedSlabs>(kRopeSlab);

  [[nodiscard]] __device__ const Piece& piece() const { return shared_.plan.queue[queue_.index].piece; }
  [[nodiscard]] __device__ int row(const RowQuarter& mine) const { return group_ * kGroupRows + mine.row(); }
  [[nodiscard]] __device__ uint32_t group() const {
    return ptx::shared_address(shared_.stages[stage_]) + group_ * kGroupBytes;
  }

  __device__ void open_piece() {
    wait(shared_.plan.queued[queue_.index], queue_.lap);
    left_ = uniform(piece().rows > 0 ? 1 + piece().end_tile - piece().first_tile : 0);
    at_queries_ = true;
  }

  __device__ void advance() {
    at_queries_ = false;
    if (--left_ > 0) {
      aim();
    } else if (uniform(piece().last) == 0) {
      queue_.step();
      open_piece();
    }
  }

  // Starts looking up the lane's next token. Whether that tile needs a residual must be known before it is fetched.
  __device__ void aim() {
    const RowQuarter mine(group());
    lookup_ = Lookup(call_, piece().job, (piece().end_tile - left_) * kTileTokens + row(mine));
    if constexpr (T::kResiduals) {
      const TokenPlace place = lookup_.place(call_);
      const uint8_t* scales = call_.problem.cache.scales.row(place.page, place.offset);
      if (place.live) scale_ahead_ = reinterpret_cast<const uint32_t*>(scales)[mine.quarter()];
    }
  }

  __device__ void fetch_queries() {
    const RowQuarter mine(group());
    const Problem& problem = call_.problem;
    const bool there = row(mine) < piece().rows;
    const QueryRow query(call_, piece().job, piece().first_row + (there ? row(mine) : 0));
    if (T::kQuantized && problem.q_type == Scalar::kE4m3) {
      mine.copy<8, kRopeSlab>(landing<8, kSlabs>(0), query.in(problem.q_latent), there);
      mine.copy<8, 1>(landing<8, kSlabs>(kRopeSlab), query.in(problem.q_rope), there && problem.cache.rope_dim > 0);
      pending_ = Pending::kFp8Queries;
    } else {
      mine.copy<16, kRopeSlab>(0, query.in(problem.q_latent), there);
      mine.copy<16, 1>(kRopeSlab * kAtomBytes, query.in(problem.q_rope), there && problem.cache.rope_dim > 0);
      pending_ = Pending::kValues;
    }
  }

  __device__ void fetch_tile(bool residual) {
    const RowQuarter mine(group());
    const CacheView& cache = call_.problem.cache;
    const TokenPlace place = lookup_.place(call_);
    const bool live = place.live;
    const uint32_t marks = __reduce_or_sync(kAllLanes, live ? 1U << mine.row() : place.bad ? 256 : 0);
    if (lane() == 0) {
      shared_.notes[stage_].live[group_] = static_cast<uint8_t>(marks);
      shared_.notes[stage_].bad[group_] = static_cast<uint8_t>(marks >> 8);
    }
    const bool has_rope = cache.rope_dim > 0 && !residual;
    const int64_t page = live ? place.page : 0;
    if (boxes_.usable && marks == 255) {
      if (lane() == 0) fetch_boxes(place, has_rope);
      __syncwarp();
      if constexpr (!T::kQuantized) return;
      boxed_ = true;
    } else {
      mine.copy<Latent::kBits, kRopeSlab>(kLatentLanding, cache.latent.row(page, place.offset), live);
      mine.copy<Rope::kBits, 1>(kRopeLanding, cache.rope.row(page, place.offset), live && has_rope);
    }
    if constexpr (T::Scales::kBlock > 0) fetch_scales(mine, cache.scales.row(page, place.offset), live);
    pending_ = residual ? Pending::kResiduals : Pending::kCodes;
  }

  __device__ void fetch_boxes(const TokenPlace& place, bool has_rope) const {
    constexpr int kBytes = kGroupRows * (kLatent * Latent::kBits + kSlabColumns * Rope::kBits) / 8;
    const bool paged = call_.problem.cache.page_size > 1;
    const uint32_t barrier = ptx::shared_address(T::kQuantized ? &shared_.landed[group_] : &shared_.filled[stage_]);
    const auto page = static_cast<int32_t>(place.page);
    int32_t corner[4] = {0, paged ? place.offset : page, 0, paged ? page : 0};
    ptx::mbarrier_arrive_expect(barrier, kBytes);
    if (call_.schedule.team_size == 1) {
      ptx::tensor_copy(group() + kLatentLanding, &boxes_.latent, corner, barrier, ptx::evict_first_policy());
    } else {
      ptx::tensor_copy(group() + kLatentLanding, &boxes_.latent, corner, barrier);
    }
    if (boxes_.joined) return;
    corner[2] = has_rope ? 0 : 1;
    ptx::tensor_copy(group() + kRopeLanding, &boxes_.rope, corner, barrier);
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
      mine.widen_nibbles<T::kCodedSlabs>(scales_);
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

  Lookup lookup_{};
  uint32_t scale_ahead_ = 0;

  // What was last fetched.
  int stage_ = -1;
  Pending pending_ = Pending::kNothing;
  bool boxed_ = false;
  uint32_t landings_ = 0;  // modulo 2
  uint32_t scales_[5] = {};
};

}  // namespace lkv::cuda::wide
