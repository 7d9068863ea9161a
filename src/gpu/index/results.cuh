// What a scoring kernel writes.
#pragma once

#include "core/schedule/ranking.hpp"
#include "gpu/index/requests.cuh"

namespace lkv::gpu {

// A wave's lanes have neighbouring keys, from a multiple of kOctetKeys. `row` is the query token's. A quad's lanes all
// write its peak.
template <class Wave>
__device__ __forceinline__ void write_score(const IndexArguments& arguments, uint8_t* row, int key, int seen,
                                            float score) {
  if (!arguments.job.selects) {
    if (key < seen) reinterpret_cast<float*>(row)[key] = score;
    return;
  }
  const uint32_t rank = key < seen ? rank_of(score) : 0;
  uint32_t best = max(rank, Wave::shuffle_xor(rank, 1));
  best = max(best, Wave::shuffle_xor(best, 2));
  if ((key & -kOctetKeys) >= seen) return;
  reinterpret_cast<uint32_t*>(row)[key] = rank;
  reinterpret_cast<uint16_t*>(row + arguments.peaks_offset)[static_cast<uint32_t>(key) / kQuadKeys] =
      static_cast<uint16_t>(best >> kPeakShift);
}

// The scores of a query token whose request is bad.
template <int Threads>
__device__ __forceinline__ void write_nans(const IndexArguments& arguments, uint8_t* row, int thread) {
  LKV_KEEP_ROLLED
  for (int key = thread; key < arguments.job.most_keys; key += Threads) reinterpret_cast<float*>(row)[key] = NAN;
}

}  // namespace lkv::gpu
