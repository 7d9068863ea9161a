// A producer warp copies half of each of its team's tiles into the team's stage. A lane looks up one token.
#pragma once

#include "cuda/decode/general/team.cuh"
#include "cuda/decode/hopper_general/stages.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/thread_copy.cuh"

namespace lkv::cuda::general {

class Producer {
 public:
  // Each lane arrives at the full barrier for its stores, and again once its own copies have landed.
  static constexpr int kArrivals = 2 * kTeamProducers;

  __device__ Producer(const Arguments& arguments, const StageLayouts& layouts, HopperShared& shared, int warp)
      : arguments_(arguments),
        layouts_(layouts),
        shared_(shared),
        team_(warp / kTeamProducers),
        first_row_(warp % kTeamProducers * 32) {}

  __device__ __forceinline__ void run() {
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      if (uniform(queued.is_rehearsal) != 0) return pass_stage_on();
      int tiles_before = 0;
      LKV_KEEP_ROLLED
      for (int cache = 0; cache < 2; ++cache) {
        const TeamStretch own(arguments_, queued.item, cache, tiles_before, team_, kMaxTeams);
        tiles_before += own.tiles;
        if (own.first < own.end) load_stretch(cache, own);
      }
    });
  }

 private:
  // In clocks, for the first team's first tile. Memory would otherwise deliver both teams' together, and later.
  static constexpr uint32_t kHeadStart = 1600;

  // Each team rehearses the format of one cache.
  __device__ void pass_stage_on() const {
    if (first_row_ + lane_index() == 0) shared_.labels[team_] = {team_, 0};
    signal(shared_.full[team_]);
    signal(shared_.full[team_]);
  }

  __device__ __forceinline__ void load_stretch(int cache, const TeamStretch& own) {
    constexpr int kStep = kMaxTeams * kTileTokens;
    const Call& call = arguments_.calls[cache];
    const Job job{.first_entry = own.stretch.job.first_entry, .length = own.end};
    Lookup lookup(call, job, own.first + first_row_ + lane_index());
    LKV_KEEP_ROLLED
    for (int token = own.first; token < own.end; token += kStep) {
      const TokenPlace place = lookup.place(call);
      // An absent row still enters both products, so it is copied from kZeroRow.
      const GlobalRow row = place.live ? GlobalRow(call.problem.cache, place.page, place.offset) : GlobalRow();
      lookup = Lookup(call, job, token + kStep + first_row_ + lane_index());
      const StageLayout& layout = layouts_.of[cache];
      const StagedRow first = staged_row(shared_.stages[team_], layout, first_row_);
      wait(shared_.empty[team_], ++uses_ % 2);
      if (team_ > 0 && uses_ == 1) ptx::pause(kHeadStart);
      copy_rows(first.latent, layout.row_bytes, bits_as<uint64_t>(row.latent));
      copy_scales(first.scales + lane_index() * layout.scale_stride, layout.scale_words, row.scales);
      shared_.stages[team_].biases[first_row_ + lane_index()] = place.bias();
      if (first_row_ + lane_index() == 0) shared_.labels[team_] = {cache, token};
      signal(shared_.full[team_]);
    }
  }

  [[nodiscard]] __device__ uint32_t full() const { return ptx::shared_address(&shared_.full[team_]); }

  __device__ __forceinline__ void copy_scales(uint32_t to, int words, const uint8_t* from) const {
#pragma unroll
    for (int i = 0; i < kMaxScaleWords; ++i) {
      if (i < words) ptx::copy_async_word(to + 4 * i, from + 4 * i);
    }
    ptx::copy_async_arrive(full());
  }

  // Each lane gives the address of its row. One copy takes a run of rows that lie back to back.
  __device__ __forceinline__ void copy_rows(uint32_t to, int bytes, uint64_t from) const {
    const uint32_t run_starts = __ballot_sync(kAllLanes, __shfl_up_sync(kAllLanes, from, 1) + bytes != from);
    const uint64_t policy =
        arguments_.schedule.group_size == 1 ? ptx::evict_first_policy() : ptx::evict_normal_policy();
    const auto copy = [&](int lane, int rows) {
      const uint64_t theirs = __shfl_sync(kAllLanes, from, lane);
      if (ptx::elect())
        ptx::tma_bulk_copy(to + lane * bytes, bits_as<const void*>(theirs), rows * bytes, full(), policy);
    };
    if (ptx::elect()) ptx::mbarrier_expect(full(), 32 * bytes);
    // Finding a run takes about as long as issuing four copies in an unrolled loop.
    if (__popc(run_starts) > 8) {
#pragma unroll 8
      for (int lane = 0; lane < 32; ++lane) copy(lane, 1);
      return;
    }
    LKV_KEEP_ROLLED
    for (int end = 32; end > 0;) {
      const int start = 31 - __clz(run_starts & ~0U >> (32 - end));
      copy(start, end - start);
      end = start;
    }
  }

  const Arguments& arguments_;
  const StageLayouts& layouts_;
  HopperShared& shared_;
  int team_;
  int first_row_;
  uint32_t uses_ = 0;  // of the stage
};

}  // namespace lkv::cuda::general
