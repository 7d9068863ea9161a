// Filling the stages, which the value warps do between their products. A warp has one group of rows of every stage.
#pragma once

#include "cuda/decode/hopper_wide/fetch_cursor.cuh"
#include "cuda/decode/hopper_wide/widen.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::wide {

template <class T>
class Producer {
 public:
  __device__ Producer(const Call& call, const TensorMaps& tensor_maps, Shared& shared, int warp)
      : call_(call),
        tensor_maps_(tensor_maps),
        shared_(shared),
        group_(warp),
        cursor_(call, tensor_maps, shared.work, warp) {}

  // All value warps call this when they are done with the oldest stage. They aim anew while its rows are on their way.
  __device__ void refill() {
    const bool residual = meet();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    mx_scales_ = {};  // so that they need no registers between stages
    ds_scale_ = cursor_.scale();
    Source scales;
    if (cursor_.target() == Target::kTmaBoxes) {
      fetch_by_tma(residual);
      scales = find_mx_scales();
    } else if (cursor_.target() == Target::kRows) {
      scales = find_mx_scales();
      fetch_rows(residual);
    } else {
      if (cursor_.target() == Target::kNothing) return;
      fetch_queries();
    }
    after_residual_ = residual;
    if (!residual) cursor_.advance();
    // Asked for any sooner, they would hold up the aiming, whose own loads share their scoreboard.
    if (scales.there) mx_scales_.fetch<T::kScalesRope>(scales.bytes, has_rope(false));
  }

  // Waits for what refill() asked for, and hands it to the score warps. 16-bit queries and boxes report there directly.
  __device__ void complete() {
    if (pending_ == Pending::kNothing) return;
    if constexpr (T::kQuantized) {
      widen();
    } else {
      land();
    }
    ptx::async_proxy_fence();
    ptx::mbarrier_arrive(filled());
    pending_ = Pending::kNothing;
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  // A tile of fp8_ds_mla that bf16 can't hold comes twice: as its residuals, then rounded.
  enum class Pending : int { kNothing, kFp8Queries, kTile, kResiduals, kRoundedTile };

  [[nodiscard]] __device__ uint32_t filled() const { return ptx::shared_address(&shared_.filled[stage_]); }
  [[nodiscard]] __device__ uint32_t landed() const { return ptx::shared_address(&shared_.landed[group_]); }
  [[nodiscard]] __device__ uint32_t group() const {
    return ptx::shared_address(shared_.stages[stage_]) + group_ * kGroupBytes;
  }
  [[nodiscard]] __device__ bool has_rope(bool residual) const { return call_.problem.cache.rope_dim > 0 && !residual; }

  // Returns whether the next stage must hold residuals. Only a scale of at most four bits gives products that fit a
  // bf16.
  [[nodiscard]] __device__ bool meet() const {
    if constexpr (T::kResiduals) {
      return ptx::barrier_any(kFillBarrier, 32 * kValueWarps,
                              after_residual_ == 0 && (cursor_.scale() & 0x000fffffU) != 0);
    }
    ptx::barrier_sync(kFillBarrier, 32 * kValueWarps);
    return false;
  }

  __device__ void fetch_queries() {
    const Problem& problem = call_.problem;
    const WorkItem& item = cursor_.item();
    const int row = group_ * kGroupRows + static_cast<int>(group_row());
    const uint32_t there = __ballot_sync(kAllLanes, row < item.rows);
    const QueryRow query(call_, item.job, item.first_row + min(row, item.rows - 1));
    const Sources latent{query.in(problem.q_latent), 0, there};
    const Sources rope{query.in(problem.q_rope), 0, there};
    if (T::kQuantized && problem.q_type == Scalar::kE4m3) {
      copy_rows<8, 8>(group(), latent, rope, has_rope(false));
      expect(Pending::kFp8Queries);
    } else {
      copy_rows<16, 16>(group(), latent, rope, has_rope(false));
      ptx::copy_async_arrive(filled());  // no product reads them there, so they need no fence
    }
  }

  __device__ void fetch_rows(bool residual) {
    const CacheView& cache = call_.problem.cache;
    if (ptx::elect()) write_metadata(residual);
    copy_rows<Latent::kBits, Rope::kBits>(group(), cursor_.in(cache.latent), cursor_.in(cache.rope),
                                          has_rope(residual));
    expect_tile(residual);
  }

  __device__ void fetch_by_tma(bool residual) {
    constexpr uint32_t kLanding = kLatentLanding<Latent::kBits>;
    const uint32_t barrier = T::kQuantized ? landed() : filled();
    if (ptx::elect()) {
      int32_t corner[4] = {0, cursor_.offset(), 0, cursor_.page()};
      const uint64_t policy = call_.schedule.group_size == 1 ? ptx::evict_first_policy() : ptx::evict_normal_policy();
      ptx::tma_tensor_copy(group() + kLanding, &tensor_maps_.latent, corner, barrier, policy);
      corner[2] = has_rope(residual) ? 0 : 1;
      if (T::kQuantized || !tensor_maps_.joined)
        ptx::tma_tensor_copy(group() + kRopeLanding, &tensor_maps_.rope, corner, barrier);
      ptx::mbarrier_expect(barrier, kGroupBytes - kLanding);  // in time, since this lane has yet to arrive
      write_metadata(residual);
    }
    if constexpr (T::kQuantized) {
      expect_tile(residual);
    } else {
      ptx::mbarrier_arrive(barrier);
    }
  }

  __device__ void write_metadata(bool residual) const {
    StageMetadata& metadata = shared_.metadata[stage_];
    metadata.live[group_] = static_cast<uint8_t>(cursor_.live());
    metadata.bad[group_] = static_cast<uint8_t>(cursor_.bad());
    if (T::kResiduals && group_ == 0) metadata.residual = residual;
  }

  [[nodiscard]] __device__ Source find_mx_scales() const {
    return T::kMxScales ? cursor_.in(call_.problem.cache.scales).of(group_row()) : Source{};
  }

  __device__ void expect(Pending pending) {
    ptx::copy_async_arrive(landed());
    pending_ = pending;
  }

  __device__ void expect_tile(bool residual) {
    const Pending tile = after_residual_ != 0 ? Pending::kRoundedTile : Pending::kTile;
    expect(residual ? Pending::kResiduals : tile);
  }

  __device__ void land() {
    ptx::mbarrier_wait(landed(), landings_);
    landings_ ^= 1;
  }

  __device__ void widen() {
    const Widener mine(group(), [&] { land(); });
    if (!T::kBlockScales || pending_ == Pending::kFp8Queries) {
      mine.fp8();
    } else if constexpr (T::kMxScales) {
      mine.template mxfp4<T::kScalesRope>(mx_scales_);
    } else if (pending_ == Pending::kTile) {
      mine.exact_products(ds_scale_);
    } else if (pending_ == Pending::kRoundedTile) {
      mine.rounded_products(ds_scale_);
    } else {
      mine.residuals(ds_scale_);
    }
  }

  const Call& call_;
  const TensorMaps& tensor_maps_;
  Shared& shared_;
  int group_;
  FetchCursor<T> cursor_;

  // What was last fetched.
  int stage_ = -1;
  Pending pending_ = Pending::kNothing;
  int after_residual_ = 0;
  uint32_t landings_ = 0;  // modulo 2
  uint32_t ds_scale_ = 0;
  MxScales mx_scales_;
};

}  // namespace lkv::cuda::wide
