// A producer warp's place in the ring of rows.
#pragma once

#include "cuda/decode/hopper_narrow/tiles.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::narrow {

// A producer's lane has two neighbouring tokens of a tile.
constexpr int kLaneTokens = kTileTokens / 32;

__device__ __forceinline__ int token_of(int i) { return kLaneTokens * lane_index() + i; }

// Runs start at even tokens, so one page-table look-up serves both of a lane's tokens. places[1] then repeats the page
// and offset of places[0].
template <bool Runs>
__device__ __forceinline__ void locate_tokens(const Call& call, const Job& job, int token,
                                              TokenPlace (&places)[kLaneTokens]) {
  if constexpr (Runs) {
    places[0] = places[1] = locate(call, job, token);
    places[1].live &= token + 1 < job.length;
  } else {
    const Lookup lookups[kLaneTokens] = {{call, job, token}, {call, job, token + 1}};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) places[i] = lookups[i].place(call);
  }
}

// A full tile that lies in one page. In place of a page outside the cache it has page 0, which is harmless since the
// request becomes NaN anyway.
struct WholeTile {
  int64_t page;
  uint32_t offset;
  bool bad;

  __device__ WholeTile(const Call& call, const Job& job, int first) {
    const int entry = call.by_entry_tokens(first);
    const int64_t named = call.problem.map.page(job.first_entry + entry);
    offset = static_cast<uint32_t>(first - entry * call.entry_tokens);
    bad = static_cast<uint64_t>(named) >= static_cast<uint64_t>(call.problem.cache.pages);
    page = bad ? 0 : named;
  }

  [[nodiscard]] __device__ TileSummary summary() const { return {{bad ? 0 : kAllLanes, bad ? 0 : kAllLanes}, bad, 0}; }
};

template <class T>
class RingWriter {
 public:
  __device__ RingWriter(const RowCopy& copy, typename T::Shared& shared, int warp)
      : copy_(copy), shared_(shared), stage_(copy, warp) {}

  // Hands the stage to the consumers, once its copies have landed, and moves to this warp's next.
  __device__ void publish() {
    signal(shared_.stage_full[stage_.index]);
    stage_.step(kProducers);
    first_pass_ &= stage_.phase == 0;
  }

 protected:
  // In the first pass over the ring, all blocks ask for rows at once, and memory would deliver a block's tiles
  // together. So each tile gets a head start of so many clocks, and the consumers work on it while the next arrives.
  // Single rows take about that long to issue.
  static constexpr uint32_t kHeadStart = min(2 * T::kRowBytes, 1000);

  // Waits until the stage is free, and tells its barrier how many bytes to expect.
  __device__ void acquire_stage(int rows) const {
    if (!first_pass_) {
      wait((T::kExpands ? shared_.stage_empty : shared_.handoff_empty)[stage_.index], stage_.phase ^ 1);
    } else if (stage_.index > 0) {
      wait(shared_.first_issued[stage_.index - 1], 0);
      if (copy_.runs) ptx::pause(kHeadStart);
    }
    if (lane_index() == 0) ptx::mbarrier_expect(full_barrier(), rows * copy_.row_bytes);
    __syncwarp();
  }

  // Calls copy_tokens(begin, end) once the ring has room for those.
  template <class CopyTokens>
  __device__ void start_copies(CopyTokens copy_tokens) const {
    if constexpr (T::kWraps) {
      // Rows from early_tokens on overwrite the tile two before this one, so they wait until that has been consumed.
      const int early_tokens = copy_.ring_rows - 2 * kTileTokens;
      const auto before = places_before<T::kStages>(stage_, 2);
      LKV_KEEP_ROLLED
      for (int begin = 0, end = early_tokens > 0 ? early_tokens : kTileTokens; begin < kTileTokens;
           begin = end, end = kTileTokens) {
        if (end > early_tokens) wait(shared_.handoff_empty[before.index], before.phase);
        copy_tokens(begin, end);
      }
    } else {
      copy_tokens(0, kTileTokens);
    }
    report_issued();
  }

  __device__ void report_issued() const {
    if (first_pass_) signal(shared_.first_issued[stage_.index]);
  }

  [[nodiscard]] __device__ uint32_t full_barrier() const {
    return ptx::shared_address(&shared_.stage_full[stage_.index]);
  }

  __device__ void store_summary(const TileSummary& summary) const {
    if (lane_index() == 0) ptx::store_shared(ptx::shared_address(&shared_.metadata[stage_.index].summary), summary);
  }

  const RowCopy& copy_;
  typename T::Shared& shared_;
  StageCursor<T> stage_;
  bool first_pass_ = true;
};

}  // namespace lkv::cuda::narrow
