// What a value warp fetches next. Each piece takes a stage for its queries, then one for each tile.
#pragma once

#include "cuda/decode/hopper_wide/group.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda::wide {

// An int, since ptxas keeps nothing narrower in a uniform register.
enum class Target : int { kNothing, kQueries, kRows, kBoxes };

// Every instruction here delays the warp's next widening. So its lanes find the rows of four tiles at once, and start
// looking up those of the next four.
template <class T>
class Aim {
 public:
  __device__ Aim(const Call& call, const Boxes& boxes, Plan<kWarps>& plan, int group)
      : call_(call), boxes_(boxes), plan_(plan), group_(group) {
    open_piece();
  }

  [[nodiscard]] __device__ Target target() const { return target_; }
  [[nodiscard]] __device__ const Piece& piece() const { return plan_.queue[queue_.index].piece; }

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

  // After a piece's queries, no tile is left of those that were found.
  __device__ void advance() {
    scale_ = 0;
    first_lane_ += kGroupRows;
    if (first_lane_ >= end_lane_) {
      if (left_ <= 0) return close_piece();
      find_rows();
      if (left_ > 0) look_up();
    }
    target_ = boxes_.usable && live() == kAllRows ? Target::kBoxes : Target::kRows;
    box_page_ = __shfl_sync(kAllLanes, static_cast<int32_t>(page_), first_lane_);
    box_offset_ = __shfl_sync(kAllLanes, offset_, first_lane_);
    if constexpr (T::kResiduals) {
      const Source scales = in(call_.problem.cache.scales).of(group_row());
      if (scales.there) scale_ = reinterpret_cast<const uint32_t*>(scales.bytes)[quarter()];
    }
  }

 private:
  static constexpr int kTiles = 32 / kGroupRows;

  __device__ void open_piece() {
    wait(plan_.queued[queue_.index], queue_.lap);
    target_ = Target::kNothing;
    if (uniform(piece().rows) <= 0) return;
    target_ = Target::kQueries;
    left_ = uniform(piece().end_tile - piece().first_tile);
    look_up();
  }

  __device__ void close_piece() {
    target_ = Target::kNothing;
    if (uniform(piece().last) != 0) return;
    queue_.step();
    open_piece();
  }

  __device__ void look_up() {
    const int tile = piece().end_tile - left_ + static_cast<int>(quarter());
    lookup_ = Lookup(call_, piece().job, tile * kTileTokens + group_ * kGroupRows + static_cast<int>(group_row()));
  }

  __device__ void find_rows() {
    const TokenPlace place = lookup_.place(call_);
    page_ = place.live ? place.page : 0;
    offset_ = place.offset;
    live_ = __ballot_sync(kAllLanes, place.live);
    bad_ = __ballot_sync(kAllLanes, place.bad);
    first_lane_ = 0;
    end_lane_ = smaller(left_, kTiles) * kGroupRows;
    left_ -= kTiles;
    // MXFP4's scales have a plane of their own, and are asked for after their codes.
    if (T::Latent::kBits == 4 && place.live) ptx::prefetch(call_.problem.cache.scales.row(page_, offset_));
  }

  const Call& call_;
  const Boxes& boxes_;
  Plan<kWarps>& plan_;
  int group_;

  Cursor<Plan<kWarps>::kDepth> queue_;
  int left_ = 0;  // of the piece's tiles, whose rows are yet to be found
  Lookup lookup_{};

  // What is found: a bit for each lane's token, and its place. One that is not there has the cache's first page.
  uint32_t live_ = 0;
  uint32_t bad_ = 0;
  int64_t page_ = 0;
  int32_t offset_ = 0;
  int end_lane_ = 0;  // of those whose tile is in the piece

  Target target_ = Target::kNothing;
  int first_lane_ = 0;  // of the eight that have the target's rows
  int32_t box_page_ = 0;
  int32_t box_offset_ = 0;
  uint32_t scale_ = 0;
};

}  // namespace lkv::cuda::wide
