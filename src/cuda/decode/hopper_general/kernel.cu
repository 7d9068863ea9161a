// The general kernel on Hopper. Producer warps bring rows by TMA, and two teams take the tiles in turn.
// docs/general-kernel.md has its design.
#include <algorithm>

#include "cuda/decode/general/query.cuh"
#include "cuda/decode/hopper_general/producer.cuh"
#include "cuda/decode/hopper_general/products.cuh"
#include "cuda/launch.hpp"

namespace lkv::cuda::general {
namespace {

__device__ constexpr PartialLayout partial_layout() { return {kRows, kMaxRowPackets}; }

__device__ __forceinline__ void prepare(HopperShared& shared) {
  for (int team = 0; team < kMaxTeams; ++team) {
    expect_warps(shared.full[team], Producer::kArrivals);
    expect_warps(shared.empty[team], kTeamWarps);
  }
  shared.work.prepare(kConsumerWarps + kProducers, kWarps - kConsumerWarps);
  ptx::async_proxy_fence();
}

template <class Products>
__device__ __forceinline__ void run_team(const Arguments& arguments, const StageLayouts& layouts, HopperShared& shared,
                                         int warp) {
  const Call& call = arguments.calls[0];
  const int index = warp / kTeamWarps;
  const int first_row = warp % kTeamWarps * kWarpTokens + quad_index();
  const Products products(shared, index, warp % kTeamWarps);
  uint32_t uses = 0;  // of the team's stage
  for_each_work_item(shared.work, [&](const QueuedItem& queued) __attribute__((always_inline)) {
    const WorkItem& item = queued.item;
    if (uniform(queued.new_rows) != 0) {
      const QueryStager query(call, item);
      query.store_visible(call, item, shared);
      query.store(call, Element::kBf16, shared);
      Products::publish_stores();
    }
    Team team(call, shared, products, warp);
    sync_consumers();
    team.open(1, false);

    LKV_KEEP_ROLLED
    for (int left = uniform(item.end_tile - item.first_tile) - index; left > 0; left -= kMaxTeams) {
      wait(shared.full[index], uses++ % 2);
      const Stage& stage = shared.stages[index];
      const auto label = ptx::load_shared<StageLabel>(ptx::shared_address(&shared.labels[index]));
      const int cache = uniform(label.cache);
      TileRows<StagedRow> tile;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        tile.rows[side] = staged_row(stage, layouts.of[cache], first_row + 8 * side);
        tile.biases[side] = ptx::load_shared<float>(ptx::shared_address(&stage.biases[first_row + 8 * side]));
      }
      team.add_tile(arguments.calls[cache].problem.cache.format, tile, uniform(label.token),
                    [&] { signal(shared.empty[index]); });
    }
    team.epilogue(queued, partial_layout(), kMaxTeams, shared.values);
    __syncwarp();
  });
}

// The split-KV combine is done by the warps that don't multiply, which work out its addresses while the teams finish.
// The block arrives at both of its split barriers before it waits at either.
__device__ __forceinline__ void run_combine_tasks(const Call& call, CombineQueue& combines, int count) {
  constexpr int kThreads = 32 * kWarps - kConsumerThreads;
  const auto thread = static_cast<int>(threadIdx.x - kConsumerThreads);
  LKV_KEEP_ROLLED
  for (int i = 0; i < count; ++i) {
    run_combine_task<kThreads>(call, partial_layout(), combines, i, thread, kCombineBarrier,
                               [&](const SplitBarrier& split_barrier) {
                                 if (i > 0) return;
                                 ptx::barrier_sync(kWrittenBarrier, 32 * kWarps);
                                 if (thread == 0) split_barrier.arrive();
                                 if (thread == 0 && count > 1) SplitBarrier(call, combines.of[1], 0).arrive();
                               });
  }
}

template <Calls For, Format... Ids>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Arguments arguments,
                                                         const __grid_constant__ StageLayouts layouts) {
  auto& shared = shared_memory<HopperShared>();
  const Call& call = arguments.calls[0];
  const int warp = warp_index();
  const auto run_prologue = [&] {
    prologue<For>(
        call, arguments.schedule, shared.work, warp, [&] { prepare(shared); }, arguments.calls[1], arguments.schedule,
        layouts);
  };
  // ptxas puts this branch last, which leaves the teams' code where a launch prefetches it.
  if (warp >= kConsumerWarps) {
    ptx::lower_registers<kHelperRegisters>();
    run_prologue();
    Producer producer(arguments, layouts, shared, warp - kConsumerWarps);
    ptx::pdl_wait();
    if (warp < kConsumerWarps + kProducers) producer.run();
    if (warp == kWarps - 2) gpu::fill_idle_rows<Warp>(call, arguments.schedule);
    if (warp == kWarps - 1) run_tile_scheduler(call, arguments.schedule, shared.work);
    run_combine_tasks(call, shared.work.combines, shared.work.combines.wait_for_count());
    return;
  }
  ptx::raise_registers<kTeamRegisters>();
  run_prologue();
  run_team<WgmmaProducts<Ids...>>(arguments, layouts, shared, warp);
  if (shared.work.combines.wait_for_count() > 0) ptx::barrier_arrive(kWrittenBarrier, 32 * kWarps);
}

template <Calls For, Format... Ids>
void launch_instance(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(arguments.schedule.blocks()), dim3(32 * kWarps), sizeof(HopperShared)};
  const StageLayouts layouts{StageLayout(arguments.calls[0].problem.cache),
                             StageLayout(arguments.calls[1].problem.cache)};
  cuda::launch<decode<For, Ids...>>(shape, device, stream, arguments, layouts);
}

// Returns whether the call is a usual one over those formats.
template <Format... Ids>
bool launch_if_usual(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const auto reads = [](const Call& call) { return ((call.problem.cache.format == Ids) || ...); };
  if (!is_usual<TrimmedSchedule>(arguments.calls[0]) || !std::ranges::all_of(arguments.calls, reads)) return false;
  launch_instance<Calls::kUsual, Ids...>(arguments, device, stream);
  return true;
}

}  // namespace

// With only the formats that a model uses together, all of the teams' code lies where a launch prefetches it.
void launch_on_hopper(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const Arguments arguments(job, call);
  if (launch_if_usual<Format::kFp8DsV4>(arguments, device, stream)) return;
  if (launch_if_usual<Format::kFp8DsV41, Format::kNvfp4DsV41>(arguments, device, stream)) return;
  if (launch_if_usual<Format::kNvfp4DsMla>(arguments, device, stream)) return;
  if (launch_if_usual<Format::kMxfp4Block16>(arguments, device, stream)) return;
  launch_instance<Calls::kAny>(arguments, device, stream);
}

}  // namespace lkv::cuda::general
