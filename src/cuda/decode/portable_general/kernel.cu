// The general kernel for every GPU since Ampere, and for any layout. Codes go from global memory straight to registers,
// so it needs shared memory only for one team's values. docs/general-kernel.md has its design.
#include "cuda/decode/general/query.cuh"
#include "cuda/decode/general/team.cuh"
#include "cuda/decode/portable_general/cursor.cuh"
#include "cuda/decode/portable_general/products.cuh"
#include "cuda/launch.hpp"

namespace lkv::cuda::general {
namespace {

using Queue = WorkQueue<kConsumerWarps>;

struct PortableShared : Shared {
  Queue work;
  alignas(1024) ValueTile values[kMaxTeams];  // a launch may have room for only the first
};

__device__ __forceinline__ PartialLayout partial_layout(const Call& call) {
  return {kRows, call.problem.cache.latent_dim / kPacketColumns};
}

__device__ __forceinline__ Element key_type(const Call& call) {
  return call.problem.cache.format == Format::kFp16 ? Element::kF16 : Element::kBf16;
}

// The tiles of a work item's first cache, and then those of its second.
__device__ __forceinline__ void attend(const Arguments& arguments, const QueuedItem& queued, PortableShared& shared,
                                       int warp, int teams) {
  const WorkItem& item = queued.item;
  const int index = warp / kTeamWarps;
  const MmaProducts products(shared, shared.values[index], index, warp % kTeamWarps);
  Team team(arguments.calls[0], shared, products, warp);
  int tiles_before = 0;
  LKV_KEEP_ROLLED
  for (int cache = uniform(0); cache < 2; ++cache) {  // or the compiler would peel the first turn
    const Call& call = arguments.calls[cache];
    const TeamStretch own(arguments, item, cache, tiles_before, index, teams);
    if (own.tiles == 0) continue;
    TokenCursor cursor(call, own.stretch, own.first + warp % kTeamWarps * kWarpTokens, teams * kTileTokens);
    if (tiles_before == 0 || key_type(call) != key_type(arguments.calls[0])) {
      const QueryStager query(call, item);
      if (tiles_before > 0) sync_consumers();
      query.store_visible(call, item, shared);
      query.store(call, key_type(call), shared);
      sync_consumers();
    }
    team.open(call.problem.cache.tensor_scale.get(), tiles_before > 0);
    LKV_KEEP_ROLLED
    for (int token = own.first; token < own.end; token += teams * kTileTokens) {
      team.add_tile(call.problem.cache.format, cursor.next(), token, [] {});
    }
    tiles_before += own.tiles;
  }
  team.epilogue(queued, partial_layout(arguments.calls[0]), teams, shared.values);
}

// Every warp multiplies, so the last one also writes the idle rows, and runs the tile scheduler between work items.
__global__ __launch_bounds__(kConsumerThreads, 1) void decode(const __grid_constant__ Arguments arguments, int teams) {
  auto& shared = shared_memory<PortableShared>();
  Queue& work = shared.work;
  const Call& call = arguments.calls[0];
  const int warp = warp_index();
  const bool is_scheduler = warp == kConsumerWarps - 1;
  ptx::pdl_launch_dependents();
  if (threadIdx.x == 0) work.prepare(kConsumerWarps, kConsumerWarps);
  touch_arguments(arguments, work);
  __syncthreads();
  schedule_first_item<Calls::kAny>(call, arguments.schedule, work, [] {});
  if (is_scheduler) gpu::fill_idle_rows<Warp>(call, arguments.schedule);
  __syncthreads();  // ptxas uses uniform registers only where it knows that a warp has converged

  PipelineState<Queue::kDepth> next;
  if (is_scheduler && lane_index() == 0) start_scheduler(call, work);
  __syncwarp();
  for_each_work_item(work, [&](const QueuedItem& queued) __attribute__((always_inline)) {
    next.step();
    if (is_scheduler && uniform(queued.item.last) == 0) {
      wait(work.finished[next.index], next.phase ^ 1);
      if (lane_index() == 0) queue_next_item(call, arguments.schedule, work, next);
      __syncwarp();
    }
    attend(arguments, queued, shared, warp, teams);
    __syncwarp();
  });
  combine_splits<kConsumerThreads>(call, partial_layout(call), work.combines, static_cast<int>(threadIdx.x),
                                   kConsumerBarrier);
}

}  // namespace

void launch_portable(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const int teams = device.shared_per_block >= sizeof(PortableShared) ? kMaxTeams : 1;
  const size_t bytes = sizeof(PortableShared) - (kMaxTeams - teams) * sizeof(ValueTile);
  cuda::launch<decode>({dim3(call.schedule.blocks()), dim3(kConsumerThreads), bytes}, device, stream,
                       Arguments(job, call), teams);
}

}  // namespace lkv::cuda::general
