// With an fp16 cache the weights are fp16 too, so small ones underflow, and shared memory has no room for what they
// lose. The value warps therefore bound the loss by the largest value in the affected tiles. The rare row whose output
// is too small for that loss to be negligible is recomputed in fp32.
#pragma once

#include "cuda/decode/exact_score.cuh"
#include "cuda/decode/hopper_wide/tiles.cuh"
#include "cuda/decode/residual.cuh"

namespace lkv::cuda::wide {

// Raises `largest`, a pair of fp16 magnitudes, by a lane's share of the first Slabs slabs of a group.
template <int Slabs>
__device__ __forceinline__ void track_largest_values(StageTile group, uint32_t& largest) {
  constexpr uint32_t kUnsigned = 0x7fff7fffU;
#pragma unroll 4
  for (Sweep sweep(0, 0); sweep.is_before(Slab{Slabs}); sweep.advance()) {
    const auto values = group.from(Sweep(0, static_cast<int>(lane()))).load<uint4>(sweep);
    largest = __vimax3_u16x2(largest, values.x & kUnsigned, values.y & kUnsigned);
    largest = __vimax3_u16x2(largest, values.z & kUnsigned, values.w & kUnsigned);
  }
}

// One warp redoes the attention of one query row over a work item, from global memory. Each lane computes and writes
// the eight output columns of its `packet`.
template <class T>
__device__ __forceinline__ void recompute_row(const Call& call, const QueuedItem& queued, int row, int packet) {
  const Problem& problem = call.problem;
  const WorkItem& item = queued.item;
  const QueryRow query(call, item.job, item.first_row + row);
  const int end = min(item.end_tile * kTileTokens, query.seen(problem, item.job));
  gpu::MergedPacket<Warp> merged;
  LKV_KEEP_ROLLED
  for (int first = item.first_tile * kTileTokens; uniform(end - first) > 0; first += 32) {
    const TokenPlace place = locate(call, item.job, first + lane_index());
    float score = -INFINITY;
    if (place.live && first + lane_index() < end) score = exact_score<typename T::Cache>(problem, query, place);
    const uint8_t* values = problem.cache.latent.row(place.page, place.offset);
    merged.raise_to(fmaxf(merged.state.row_max, max_over_lanes(score, 1, 32)));
    LKV_KEEP_ROLLED
    for (int token = 0; token < 32; ++token) {
      const float theirs = __shfl_sync(kAllLanes, score, token);
      const auto* packets = bits_as<const uint4*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(values), token));
      if (theirs != -INFINITY) merged.add({packets[packet], gpu::kUnitPacketExponent, theirs});
    }
  }
  const RowTotal total(problem, item, query.head, merged.state.row_max, merged.state.sum);
  if (item.whole()) {
    gpu::write_output<Warp>(problem.out_type, query.in(problem.out), packet, merged.values, total.normalizer);
  } else {
    gpu::write_partial<Warp>(call.partials + queued.slot * partial_layout().bytes(), partial_layout(),
                             row * partial_layout().row_packets + packet, merged.values, total.normalizer);
  }
  __syncwarp();
}

}  // namespace lkv::cuda::wide
