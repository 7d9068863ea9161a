// What a value warp fetches next. Each work item takes a stage for its queries, then one for each tile.
#pragma once

#include "cuda/decode/hopper_wide/group.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda::wide {

// An int, since ptxas keeps nothing narrower in a uniform register.
enum class Target : int { kNothing, kQueries, kRows, kTmaBoxes };

// Every instruction here delays the warp's next widening. So its lanes find the rows of four tiles at once, and start
// looking up those of the next four.
template <class T>
class FetchCursor {
 public:
  __device__ FetchCursor(const Call& call, const TensorMaps& tensor_maps, WorkQueue<kWarps>& work, int group)
      : call_(call), tensor_maps_(tensor_maps), plan_(work), group_(group) {
    open_item();
  }

  [[nodiscard]] __device__ Target target() const { return target_; }
  [[nodiscard]] __device__ const WorkItem& item() const { return plan_.queue[queue_.index].item; }

  // The rest is of a tile. These have a bit for each of the group's rows.
  [[nodiscard]] __device__ uint32_t live() const { return live_ >> first_lane_ & kAllRows; }
  [[nodiscard]] __device__ uint32_t bad() const { return bad_ >> first_lane_ & kAllRows; }

  [[nodiscard]] __device__ Sources in(const Plane& plane) const {
    return {plane.row(page_, offset_), first_lane_, live()};
  }

  // Where a box starts.
  [[nodiscard]] __device__ int32_t page() const { return box_page_; }
  [[nodiscard]] __device__ int32_t offset() const { return box_offset_; }

  // In fp8_ds_mla, the scale that has the number of the lane's quarter. It decides how the tile is fetched.
  [[nodiscard]] __device__ uint32_t scale() const { return scale_; }

  // After a work item's queries, no tile is left of those that were found.
  __device__ void advance() {
    scale_ = 0;
    first_lane_ += kGroupRows;
    if (first_lane_ >= end_lane_) {
      if (left_ <= 0) return close_item();
      find_rows();
      if (left_ > 0) look_up();
    }
    target_ = tensor_maps_.usable && live() == kAllRows ? Target::kTmaBoxes : Target::kRows;
    box_page_ = __shfl_sync(kAllLanes, static_cast<int32_t>(page_), first_lane_);
    box_offset_ = __shfl_sync(kAllLanes, offset_, first_lane_);
    if constexpr (T::kResiduals) {
      const Source scales = in(call_.problem.cache.scales).of(group_row());
      if (scales.there) scale_ = reinterpret_cast<const uint32_t*>(scales.bytes)[quarter()];
    }
  }

 private:
  static constexpr int kTiles = 32 / kGroupRows;

  __device__ void open_item() {
    wait(plan_.queued[queue_.index], queue_.phase);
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

  __device__ void find_rows() {
    const TokenPlace place = lookup_.place(call_);
    page_ = place.live ? place.page : 0;
    offset_ = place.offset;
    live_ = __ballot_sync(kAllLanes, place.live);
    bad_ = __ballot_sync(kAllLanes, place.bad);
    first_lane_ = 0;
    end_lane_ = min(left_, kTiles) * kGroupRows;
    left_ -= kTiles;
    // MXFP4's scales have a plane of their own, and are asked for after their codes.
    if (T::kMxScales && place.live) ptx::prefetch(call_.problem.cache.scales.row(page_, offset_));
  }

  const Call& call_;
  const TensorMaps& tensor_maps_;
  WorkQueue<kWarps>& plan_;
  int group_;

  PipelineState<WorkQueue<kWarps>::kDepth> queue_;
  int left_ = 0;  // of the work item's tiles, whose rows are yet to be found
  Lookup lookup_{};

  // What is found: a bit for each lane's token, and its place. One that is not there has the cache's first page.
  uint32_t live_ = 0;
  uint32_t bad_ = 0;
  int64_t page_ = 0;
  int32_t offset_ = 0;
  int end_lane_ = 0;  // of those whose tile is in the work item

  Target target_ = Target::kNothing;
  int first_lane_ = 0;  // of the eight that have the target's rows
  int32_t box_page_ = 0;
  int32_t box_offset_ = 0;
  uint32_t scale_ = 0;
};

}  // namespace lkv::cuda::wide
