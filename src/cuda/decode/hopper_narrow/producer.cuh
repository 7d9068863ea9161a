// The producer warps. They take tiles in turn, and load each into its stage.
#pragma once

#include "cuda/decode/hopper_narrow/load_codes.cuh"
#include "cuda/decode/hopper_narrow/load_swizzled.cuh"

namespace lkv::cuda::narrow {

template <class T>
__device__ __forceinline__ void run_producer(const Call& call, const RowCopy& copy, const typename T::Maps& maps,
                                             typename T::Shared& shared, int warp) {
  std::conditional_t<T::kSwizzled, SwizzledLoader<T>, CodesLoader<T>> loader(call, copy, maps, shared, warp);
  int skip = warp;  // tiles until this warp's turn
  for_each_work_item(shared.work, [&](const QueuedItem& queued) {
    const WorkItem& item = queued.item;
    const int end = uniform(item.end_tile);
    int tile = uniform(item.first_tile) + skip;
    for (; tile < end; tile += kProducers) {
      loader.load(item, tile * kTileTokens);
      loader.publish();
    }
    skip = tile - end;
  });
}

}  // namespace lkv::cuda::narrow
