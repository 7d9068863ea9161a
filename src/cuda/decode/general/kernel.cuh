// The kernel for every format and option, on every GPU since Ampere. `Products` gives it the matrix instructions of
// Hopper, or those that all have. docs/general-kernel.md has its design.
#pragma once

#include "cuda/decode/general/epilogue.cuh"
#include "cuda/decode/general/main_loop.cuh"
#include "cuda/decode/general/query.cuh"
#include "cuda/dequant/dispatch.hpp"
#include "cuda/launch.hpp"

namespace lkv::cuda::general {

#ifndef LKV_ONLY
#define LKV_ONLY(format) true
#endif

template <size_t Index>
constexpr bool kIsReadable = is_readable(kFormats[Index]) && LKV_ONLY(kFormats[Index].format);
template <size_t Index>
constexpr Format kFormatAt = kFormats[Index].format;
constexpr size_t kFormatCount = kFormats.size();

// What a block does for one work item: the tiles of its first cache, and then those of its second.
template <class Products>
class Attention {
  static constexpr int kRows = Products::kRows;

 public:
  __device__ Attention(const Arguments& arguments, Shared<kRows>& shared, const WorkItem& item, int warp)
      : arguments_(arguments),
        shared_(shared),
        item_(item),
        team_(warp / kTeamWarps),
        warp_(warp % kTeamWarps),
        softmax_(shared, team_, warp_) {}

  // while_loading() is called once, when the first rows have been asked for.
  template <class WhileLoading>
  __device__ __forceinline__ void run(WhileLoading while_loading) {
    int tiles_before = 0;
    LKV_KEEP_ROLLED
    for (int cache = 0; cache < 2; ++cache) {
      const Call& call = arguments_.calls[cache];
      const TrimmedSchedule& schedule = arguments_.schedule;
      const Stretch stretch = cache == 0 ? schedule.first_stretch(call.problem, item_) : schedule.second_stretch(item_);
      const int begin = uniform(stretch.tokens.begin);
      const int end = uniform(stretch.tokens.end);
      if (begin >= end) continue;

      const int step = arguments_.teams * kTileTokens;
      const int first = team_ < arguments_.teams ? begin + ((team_ + tiles_before) * kTileTokens & (step - 1)) : end;
      TokenCursor cursor(call, stretch, first + warp_ * kWarpTokens, step);
      if (tiles_before == 0 || key_type(call) != key_type(arguments_.calls[0])) {
        if (tiles_before > 0) sync_block();
        const QueryStager<kRows> query(arguments_, item_);
        start_cursor(cache, cursor);
        query.store(arguments_, key_type(call), shared_);
        query.store_visible(call, item_, stretch.job, shared_);
        Products::publish_stores();
        if (tiles_before == 0) while_loading();
        sync_block();
      } else {
        cursor.advance(call);
      }
      take_scale_of(call.problem.cache, tiles_before > 0);
      const float factor = call.problem.sm_scale * kLog2E * call.problem.q_scale.get() * scale_;
      if (first < end) attend(call, cursor, {first, end, step, unmasked(call), factor, arguments_.splits_query, arguments_.row_bytes[cache]});
      tiles_before += ceil_div(end - begin, int{kTileTokens});
    }
  }

  __device__ __forceinline__ void epilogue(const QueuedItem& queued) const {
    const int teams = min(arguments_.teams, uniform(item_.end_tile - item_.first_tile));
    if (team_ < teams) {
      store_accumulators<kRows>(out_, team_, shared_);
      softmax_.write_totals();
    }
    sync_block();
    write_rows(arguments_.calls[0], queued, teams, scale_, shared_);
  }

 private:
  __device__ __forceinline__ static void sync_block() { ptx::barrier_sync(kBlockBarrier, kThreads); }

  __device__ __forceinline__ static Element key_type(const Call& call) {
    return call.problem.cache.format == Format::kFp16 ? Element::kF16 : Element::kBf16;
  }

  // The first rows come into L2 while the query is staged.
  __device__ __forceinline__ void start_cursor(int cache, TokenCursor& cursor) const {
    const Call& call = arguments_.calls[cache];
    cursor.advance(call);
    cursor.prefetch(call.problem.cache, arguments_.row_bytes[cache]);
  }

  // The accumulators leave out the tensor scale of the cache that is being read.
  __device__ __forceinline__ void take_scale_of(const CacheView& cache, bool has_sums) {
    const float scale = cache.tensor_scale.get();
    if (has_sums && __any_sync(kAllLanes, scale != scale_)) {
      const float ratio = scale_ / scale;
#pragma unroll
      for (int i = 0; i < kLatentSlabs * kRows / 2; ++i) out_[i / (kRows / 2)][i % (kRows / 2)] *= ratio;
    }
    scale_ = scale;
  }

  [[nodiscard]] __device__ __forceinline__ TokenRange unmasked(const Call& call) const {
    if (call.problem.sparse) return {0, INT32_MAX};
    const TokenRange own = shared_.visible[lane_index() % kRows];
    return {__reduce_max_sync(kAllLanes, own.begin), __reduce_min_sync(kAllLanes, own.end)};
  }

  template <size_t Index = 0>
  __device__ __forceinline__ void attend(const Call& call, TokenCursor& cursor, const TeamTiles& tiles) {
    if constexpr (Index < kFormatCount) {
      if constexpr (kIsReadable<Index>) {
        if (call.problem.cache.format == kFormatAt<Index>) {
          const Products products(shared_, team_, warp_);
          return MainLoop<Products, kFormatAt<Index>>(call, shared_, products, cursor, team_).run(tiles, softmax_, out_);
        }
      }
      attend<Index + 1>(call, cursor, tiles);
    }
  }

  const Arguments& arguments_;
  Shared<kRows>& shared_;
  const WorkItem& item_;
  int team_;
  int warp_;  // within the team
  Softmax<Products> softmax_;
  Output<kRows> out_ = {};
  float scale_ = 1;
};

// Every warp multiplies, so the last one also writes the idle rows and runs the tile scheduler, while the others would
// wait for their first loads anyway. It stays one work item ahead.
template <class Products>
__global__ __launch_bounds__(kThreads, 1) void decode(const __grid_constant__ Arguments arguments) {
  auto& shared = shared_memory<Shared<Products::kRows>>();
  const Call& call = arguments.calls[0];
  const int warp = warp_index();
  ptx::pdl_launch_dependents();
  if (threadIdx.x == 0) shared.work.prepare(kWarps, kWarps);
  touch_arguments(arguments, shared.work);
  __syncthreads();
  schedule_first_item<Calls::kAny>(call, arguments.schedule, shared.work, [] {});
  if (warp == kWarps - 1) gpu::fill_idle_rows<Warp>(call, arguments.schedule);
  __syncthreads();  // ptxas uses uniform registers only where it knows that a warp has converged

  PipelineState<WorkQueue<kWarps>::kDepth> next;
  bool started = false;
  const auto run_scheduler = [&] {
    next.step();
    if (warp != kWarps - 1) return;
    wait(shared.work.finished[next.index], next.phase ^ 1);
    if (lane_index() == 0 && (started ? !shared.work.scheduler.item.last : start_scheduler(call, shared.work))) {
      queue_next_item(call, arguments.schedule, shared.work, next);
    }
    __syncwarp();
  };
  for_each_work_item(shared.work, [&](const QueuedItem& queued) __attribute__((always_inline)) {
    Attention<Products> attention(arguments, shared, queued.item, warp);
    attention.run(run_scheduler);
    attention.epilogue(queued);
    started = true;
    __syncwarp();
  });
  if (!started) return;
  combine_splits<kThreads>(call, partial_layout(call), shared.work.combines, static_cast<int>(threadIdx.x),
                           kBlockBarrier);
}

template <class Products>
void launch(Arguments arguments, const DeviceInfo& device, cudaStream_t stream) {
  using Memory = Shared<Products::kRows>;
  arguments.teams = device.shared_per_block >= Memory::bytes_for(kMaxTeams) ? kMaxTeams : 1;
  const LaunchShape shape{dim3(arguments.schedule.blocks()), dim3(kThreads), Memory::bytes_for(arguments.teams)};
  cuda::launch<decode<Products>>(shape, device, stream, arguments);
}

}  // namespace lkv::cuda::general
