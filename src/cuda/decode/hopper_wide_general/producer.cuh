// The wide kernel's producer for one cache or two, each in either of two formats. As there, a value warp loads one
// group of rows of every stage, and its lanes look up the rows of four tiles at once.
#pragma once

#include "cuda/decode/hopper_wide_general/rows.cuh"
#include "cuda/decode/hopper_wide_general/wide_general.hpp"
#include "cuda/dequant/row_reader.cuh"

namespace lkv::cuda::wide {

template <Format First, Format Second>
class GeneralProducer {
 public:
  __device__ GeneralProducer(const Call& /*call*/, const general::Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), group_(warp) {
    open_item();
  }

  // Starts loading the oldest stage anew. All value warps call this once they have consumed that stage.
  __device__ void start_load() {
    ptx::barrier_sync(kProducerBarrier, 32 * kValueWarps);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    if (target_ == Load::kNothing) return;
    if (target_ == Load::kQueries) {
      fetch_queries();
    } else {
      fetch_rows();
    }
    advance();
  }

  // Waits for the rows that start_load() asked for, dequantizes them, and marks the stage full.
  __device__ void commit() {
    if (pending_ == Load::kNothing) return;
    wait(shared_.landed[group_], phase_);
    phase_ ^= 1;
    with_rows(pending_, [&](auto rows) { rows.dequantize(group()); });
    ptx::async_proxy_fence();
    signal(shared_.full[stage_]);
    pending_ = Load::kNothing;
  }

 private:
  // This is an int because ptxas keeps nothing narrower in a uniform register.
  enum class Load : int { kNothing, kQueries, kFirstFormat, kSecondFormat };

  static constexpr int kBatchTiles = 32 / kGroupRows;

  [[nodiscard]] __device__ const WorkItem& item() const { return shared_.work.queue[queue_.index].item; }
  [[nodiscard]] __device__ StageTile group() const { return shared_.stage(stage_).from(Group{group_}); }

  template <class Use>
  __device__ static void with_rows(Load load, Use use) {
    if (First == Second || load == Load::kFirstFormat) return use(FixedRows<First>());
    use(FixedRows<Second>());
  }

  __device__ void fetch_queries() const {
    const Call& call = arguments_.calls[0];
    const int row = group_ * kGroupRows + static_cast<int>(group_row());
    const uint32_t present = __ballot_sync(kAllLanes, row < item().rows);
    const QueryRow query(call, item().job, item().first_row + min(row, item().rows - 1));
    copy_rows<16, 16>(group(), {query.in(call.problem.q_latent), 0, present},
                      {query.in(call.problem.q_rope), 0, present}, call.problem.cache.rope_dim > 0);
    ptx::copy_async_arrive(ptx::shared_address(&shared_.full[stage_]));
  }

  __device__ void fetch_rows() {
    if (ptx::elect()) {
      shared_.metadata[stage_].live[group_] = static_cast<uint8_t>(live_ >> first_lane_);
      shared_.metadata[stage_].bad[group_] = static_cast<uint8_t>(bad_ >> first_lane_);
    }
    with_rows(target_, [&](auto rows) { rows.copy(group(), codes_, scales_, first_lane_); });
    ptx::copy_async_arrive(ptx::shared_address(&shared_.landed[group_]));
    pending_ = target_;
  }

  // The previous work item used up all resolved rows, so the first step after the queries always resolves new ones.
  __device__ void advance() {
    first_lane_ += kGroupRows;
    if (first_lane_ < end_lane_) return;
    if (tile_ < uniform(item().end_tile)) {
      resolve_rows();
      if (tile_ < uniform(item().end_tile)) look_up();
    } else if (uniform(item().last) != 0) {
      target_ = Load::kNothing;
    } else {
      queue_.step();
      open_item();
    }
  }

  __device__ void open_item() {
    wait(shared_.work.queued[queue_.index], queue_.phase);
    target_ = Load::kNothing;
    if (uniform(item().rows) <= 0) return;
    target_ = Load::kQueries;
    tile_ = uniform(item().first_tile);
    first_length_ =
        uniform(arguments_.calls[0].problem.sparse ? arguments_.schedule.first_length(item().job) : item().job.length);
    look_up();
  }

  // A batch of tiles lies in one cache.
  [[nodiscard]] __device__ bool is_in_second_cache() const { return tile_ * kTileTokens >= first_length_; }

  __device__ void look_up() {
    const bool second = is_in_second_cache();
    const Call& call = arguments_.calls[second ? 1 : 0];
    const PageMap& map = call.problem.map;
    const int origin = second ? whole_tiles(first_length_) : 0;
    Job job = item().job;
    job.length = second ? job.length - origin : first_length_;
    if (second) job.first_entry = job.request * map.table_stride + job.queries.first_token * map.token_stride;
    const int row = group_ * kGroupRows + static_cast<int>(group_row());
    lookup_ = Lookup(call, job, (tile_ + static_cast<int>(quarter())) * kTileTokens + row - origin);
  }

  // An absent row still enters both products, so it is copied from kZeroRow.
  __device__ void resolve_rows() {
    const bool second = is_in_second_cache();
    const Call& call = arguments_.calls[second ? 1 : 0];
    const CacheView& cache = call.problem.cache;
    const TokenPlace place = lookup_.place(call);
    codes_ = place.live ? cache.latent.row(place.page, place.offset) : zero_row();
    scales_ = place.live ? cache.scales.row(place.page, place.offset) : zero_row();
    live_ = __ballot_sync(kAllLanes, place.live);
    bad_ = __ballot_sync(kAllLanes, place.bad);
    target_ = cache.format == First ? Load::kFirstFormat : Load::kSecondFormat;

    const int end = min(uniform(item().end_tile), second ? INT32_MAX : whole_tiles(first_length_) / kTileTokens);
    const int tiles = min(end - tile_, int{kBatchTiles});
    first_lane_ = 0;
    end_lane_ = tiles * kGroupRows;
    tile_ += tiles;
  }

  const general::Arguments& arguments_;
  Shared& shared_;
  int group_;

  PipelineState<WorkQueue<kWarps>::kDepth> queue_;
  int first_length_ = 0;  // of the job's tokens in the first cache
  int tile_ = 0;          // the first that is not yet resolved
  Lookup lookup_{};

  // The resolved batch: each lane has a row, and a bit of each mask. The next tile's are the eight from first_lane_.
  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
  uint32_t live_ = 0;
  uint32_t bad_ = 0;
  int first_lane_ = 0;
  int end_lane_ = 0;
  Load target_ = Load::kNothing;

  // The latest load.
  int stage_ = -1;
  Load pending_ = Load::kNothing;
  uint32_t phase_ = 0;  // of the landed barrier
};

}  // namespace lkv::cuda::wide
