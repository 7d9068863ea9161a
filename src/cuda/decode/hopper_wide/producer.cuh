// The producer side of the pipeline, which the value warps run between their products. Each warp loads one group of
// rows of every stage, by TMA or cp.async, and dequantizes it if the cache is quantized.
#pragma once

#include "cuda/decode/hopper_wide/dequantize.cuh"
#include "cuda/decode/hopper_wide/fetch_cursor.cuh"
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

  // Starts loading the oldest stage anew. All value warps call this once they have consumed that stage. The cursor
  // advances afterwards, so that its page lookups overlap the copies.
  __device__ void start_load() {
    const bool residual = acquire_stage();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    mx_scales_ = {};  // ends the old scales' lifetime, which frees their registers
    float_scale_ = cursor_.scale();
    Source scales;
    if (cursor_.target() == Target::kTmaBoxes) {
      fetch_by_tma(residual);
      scales = find_mx_scales();
    } else if (cursor_.target() == Target::kRows) {
      scales = find_mx_scales();
      fetch_by_cp_async(residual);
    } else {
      if (cursor_.target() == Target::kNothing) return;
      fetch_queries();
      largest_scale_ = 0;
    }
    after_residual_ = residual;
    if (!residual) cursor_.advance();
    // These loads come last because they share a scoreboard with the cursor's, which would have to wait for them.
    if (scales.present) mx_scales_.fetch<T::kScalesRope>(scales.bytes, has_rope(false));
  }

  // Waits for the copies that start_load() began, dequantizes them, and marks the stage full. Nothing is pending for
  // 16-bit queries, or for 16-bit tiles that came by TMA: those copies signal the full barrier themselves.
  __device__ void commit() {
    if (pending_ == Pending::kNothing) return;
    if constexpr (T::kChecksRange) bound_values();
    if constexpr (T::kQuantized) {
      dequantize();
    } else {
      wait_for_copies();
    }
    ptx::async_proxy_fence();
    ptx::mbarrier_arrive(full());
    pending_ = Pending::kNothing;
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  static constexpr bool kMayHaveFp8Queries = T::kQuantized && T::kOperand == Element::kBf16;

  // What commit() has to do. A tile whose scaled codes don't fit an operand comes twice: as kResiduals, then
  // kRoundedTile.
  enum class Pending : int { kNothing, kFp8Queries, kTile, kResiduals, kRoundedTile };

  [[nodiscard]] __device__ uint32_t full() const { return ptx::shared_address(&shared_.full[stage_]); }
  [[nodiscard]] __device__ uint32_t landed() const { return ptx::shared_address(&shared_.landed[group_]); }
  [[nodiscard]] __device__ StageTile group() const { return shared_.stage(stage_).from(Group{group_}); }
  [[nodiscard]] __device__ bool has_rope(bool residual) const { return call_.problem.cache.rope_dim > 0 && !residual; }

  // Waits until all value warps have consumed the oldest stage, and returns whether it must now take residuals.
  [[nodiscard]] __device__ bool acquire_stage() const {
    if constexpr (T::kResiduals) {
      return ptx::barrier_any(kProducerBarrier, 32 * kValueWarps,
                              after_residual_ == 0 && !has_exact_products<T::kOperand>(cursor_.scale()));
    }
    ptx::barrier_sync(kProducerBarrier, 32 * kValueWarps);
    return false;
  }

  __device__ void fetch_queries() {
    const Problem& problem = call_.problem;
    const WorkItem& item = cursor_.item();
    const int row = group_ * kGroupRows + static_cast<int>(group_row());
    const uint32_t present = __ballot_sync(kAllLanes, row < item.rows);
    const QueryRow query(call_, item.job, item.first_row + min(row, item.rows - 1));
    const Sources latent{query.in(problem.q_latent), 0, present};
    const Sources rope{query.in(problem.q_rope), 0, present};
    if (kMayHaveFp8Queries && problem.q_type == Scalar::kE4m3) {
      copy_rows<8, 8>(group(), latent, rope, has_rope(false));
      expect(Pending::kFp8Queries);
    } else {
      copy_rows<16, 16>(group(), latent, rope, has_rope(false));
      ptx::copy_async_arrive(full());  // no wgmma reads the queries from the stage, so they need no proxy fence
    }
  }

  __device__ void fetch_by_cp_async(bool residual) {
    const CacheView& cache = call_.problem.cache;
    if (ptx::elect()) write_metadata(residual);
    copy_rows<Latent::kBits, Rope::kBits>(group(), cursor_.in(cache.latent), cursor_.in(cache.rope),
                                          has_rope(residual));
    expect_tile(residual);
  }

  __device__ void fetch_by_tma(bool residual) {
    using Codes = Landing<Latent::kBits>;
    const uint32_t barrier = T::kQuantized ? landed() : full();
    if (ptx::elect()) {
      int32_t corner[4] = {0, cursor_.offset(), 0, cursor_.page()};
      const uint64_t policy = call_.schedule.group_size == 1 ? ptx::evict_first_policy() : ptx::evict_normal_policy();
      ptx::tma_tensor_copy(Codes::latent(group()).at(), &tensor_maps_.latent, corner, barrier, policy);
      corner[2] = has_rope(residual) ? 0 : 1;  // a box outside the tensor fills the rope slab with zeros
      if (T::kQuantized || !tensor_maps_.joined)
        ptx::tma_tensor_copy(Codes::rope(group()).at(), &tensor_maps_.rope, corner, barrier, policy);
      // Expecting the bytes after the copies is safe: the phase can't complete before this lane has arrived.
      ptx::mbarrier_expect(barrier, Codes::kBytes);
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

  __device__ void wait_for_copies() {
    ptx::mbarrier_wait(landed(), phase_);
    phase_ ^= 1;
  }

  // Gives the stage a bound on the values that this warp has loaded for the work item so far.
  __device__ void bound_values() {
    const uint32_t scale = T::kMxScales ? mx_scales_.largest() << 23 : float_scale_ & INT32_MAX;
    largest_scale_ = max(largest_scale_, __reduce_max_sync(kAllLanes, scale));
    constexpr float kLargestCode = T::kMxScales ? kE2m1Max : kE4m3Max;
    if (ptx::elect()) shared_.metadata[stage_].largest_values[group_] = __uint_as_float(largest_scale_) * kLargestCode;
  }

  __device__ void dequantize() {
    static_assert(std::is_same_v<Latent, std::conditional_t<T::kMxScales, E2m1Codes, E4m3Codes>>,
                  "the dequantizer takes e2m1 codes with E8M0 scales, and e4m3 codes with the other scale kinds");
    const auto wait = [&] { wait_for_copies(); };
    const Dequantizer<T::kOperand, decltype(wait)> mine(group(), wait);
    if (T::kTensorScale || (kMayHaveFp8Queries && pending_ == Pending::kFp8Queries)) {
      mine.e4m3();  // the score warps apply per-tensor scales, in fp32
    } else if constexpr (T::kMxScales) {
      mine.template e2m1<T::kScalesRope>(mx_scales_);
    } else if constexpr (T::kFloatScales) {
      if (pending_ == Pending::kTile) {
        mine.exact_products(float_scale_);
      } else if (pending_ == Pending::kRoundedTile) {
        mine.rounded_products(float_scale_);
      } else {
        mine.residuals(float_scale_);
      }
    }
    if constexpr (T::kChecksRange && !T::kScalesRope) mine.narrow_rope();
  }

  const Call& call_;
  const TensorMaps& tensor_maps_;
  Shared& shared_;
  int group_;
  FetchCursor<T> cursor_;

  // The state of the latest load.
  int stage_ = -1;
  Pending pending_ = Pending::kNothing;
  int after_residual_ = 0;
  uint32_t phase_ = 0;  // of the landed barrier
  uint32_t float_scale_ = 0;
  MxScales mx_scales_;

  uint32_t largest_scale_ = 0;  // of the work item, as a float's bits
};

}  // namespace lkv::cuda::wide
