// A producer warp's position in the block's work: what it loads next, and from where. Each work item takes one stage
// for its queries, then one for each tile.
#pragma once

#include "cuda/decode/hopper_wide/copy_rows.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda::wide {

// What the next stage gets. This is an int because ptxas keeps nothing narrower in a uniform register.
enum class Target : int { kNothing, kQueries, kRows, kTmaBoxes };

// Every instruction here delays the warp's next dequantization, so page lookups are batched. The warp has only eight
// rows of a tile, so its 32 lanes resolve those of four tiles at once, and start the page table loads for the next
// four.
template <class T>
class FetchCursor {
 public:
  __device__ FetchCursor(const Call& call, const TensorMaps& tensor_maps, WorkQueue<kWarps>& work, int group)
      : call_(call), tensor_maps_(tensor_maps), work_(work), group_(group) {
    open_item();
  }

  [[nodiscard]] __device__ Target target() const { return target_; }
  [[nodiscard]] __device__ const WorkItem& item() const { return work_.queue[queue_.index].item; }

  // The accessors from here on apply only if the target is a tile. The two masks have a bit for each row of the group.
  [[nodiscard]] __device__ uint32_t live() const { return live_ >> first_lane_ & kAllRows; }
  [[nodiscard]] __device__ uint32_t bad() const { return bad_ >> first_lane_ & kAllRows; }

  [[nodiscard]] __device__ Sources in(const Plane& plane) const {
    return {plane.row(page_, offset_), first_lane_, live()};
  }

  // The coordinates of the group's first row, for TMA.
  [[nodiscard]] __device__ int32_t page() const { return box_page_; }
  [[nodiscard]] __device__ int32_t offset() const { return box_offset_; }

  // With float32 block scales, the bits of the scale of block quarter() in the lane's row. They are loaded ahead of the
  // codes because they decide whether the tile needs a stage of residuals.
  [[nodiscard]] __device__ uint32_t scale() const { return scale_; }

  // Moves to the next tile, or to the next work item's queries. The previous item used up all resolved rows, so the
  // first step after the queries always resolves new ones.
  __device__ void advance() {
    scale_ = 0;
    first_lane_ += kGroupRows;
    if (first_lane_ >= end_lane_) {
      if (left_ <= 0) return close_item();
      resolve_rows();
      if (left_ > 0) look_up();
    }
    target_ = tensor_maps_.usable && live() == kAllRows ? Target::kTmaBoxes : Target::kRows;
    box_page_ = __shfl_sync(kAllLanes, static_cast<int32_t>(page_), first_lane_);
    box_offset_ = __shfl_sync(kAllLanes, offset_, first_lane_);
    if constexpr (T::kResiduals) {
      const Source scales = in(call_.problem.cache.scales).of(group_row());
      if (scales.present) scale_ = reinterpret_cast<const uint32_t*>(scales.bytes)[quarter()];
    }
  }

 private:
  static constexpr int kBatchTiles = 32 / kGroupRows;

  __device__ void open_item() {
    wait(work_.queued[queue_.index], queue_.phase);
    target_ = Target::kNothing;
    if (uniform(item().rows) <= 0) return;
    target_ = Target::kQueries;
    left_ = uniform(item().end_tile - item().first_tile);
    look_up();
  }

  __device__ void close_item() {
    target_ = Target::kNothing;
    if (uniform(item().last) != 0) return;
    queue_.step();
    open_item();
  }

  __device__ void look_up() {
    const int tile = item().end_tile - left_ + static_cast<int>(quarter());
    lookup_ = Lookup(call_, item().job, tile * kTileTokens + group_ * kGroupRows + static_cast<int>(group_row()));
  }

  __device__ void resolve_rows() {
    const TokenPlace place = lookup_.place(call_);
    page_ = place.live ? place.page : 0;
    offset_ = place.offset;
    live_ = __ballot_sync(kAllLanes, place.live);
    bad_ = __ballot_sync(kAllLanes, place.bad);
    first_lane_ = 0;
    end_lane_ = min(left_, kBatchTiles) * kGroupRows;
    left_ -= kBatchTiles;
    // E8M0 scales lie in a tensor of their own and are loaded after their codes, so bring them into L2 now.
    if (T::kMxScales && place.live) ptx::prefetch(call_.problem.cache.scales.row(page_, offset_));
  }

  const Call& call_;
  const TensorMaps& tensor_maps_;
  WorkQueue<kWarps>& work_;
  int group_;

  PipelineState<WorkQueue<kWarps>::kDepth> queue_;
  int left_ = 0;  // how many of the work item's tiles are not yet resolved
  Lookup lookup_{};

  // The resolved batch: the masks have a bit for each lane's token, and each lane has its token's page and offset. An
  // absent token gets page 0, so that its address is still inside the cache.
  uint32_t live_ = 0;
  uint32_t bad_ = 0;
  int64_t page_ = 0;
  int32_t offset_ = 0;
  int end_lane_ = 0;  // lanes from here on have tiles past the work item's end

  Target target_ = Target::kNothing;
  int first_lane_ = 0;  // the target's rows are in the eight lanes from here
  int32_t box_page_ = 0;
  int32_t box_offset_ = 0;
  uint32_t scale_ = 0;
};

}  // namespace lkv::cuda::wide
