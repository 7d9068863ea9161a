// Fills idle rows of the output by TMA, from one row in shared memory. A burst of ordinary stores would hold up the
// block's loads.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"

namespace lkv::cuda::narrow {

// As gpu::RowFiller.
template <class T>
class RowFiller {
 public:
  __device__ explicit RowFiller(typename T::Shared& shared) : source_(ptx::shared_address(shared.idle_row)) {}

  __device__ void operator()(const Problem& problem, int64_t offset, int count, uint32_t word) {
    if (word != word_) hold(word);
    if (lane_index() < count)
      ptx::tma_bulk_store(problem.out.base + offset, source_, kBytes, ptx::evict_first_policy());
  }

 private:
  static constexpr int kBytes = sizeof(T::Shared::idle_row);

  __device__ void hold(uint32_t word) {
    ptx::finish_tma_stores();
    __syncwarp();
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += 16 * 32) {
      ptx::store_shared(source_ + byte + 16 * lane_index(), uint4{word, word, word, word});
    }
    ptx::async_proxy_fence();
    __syncwarp();
    word_ = word;
  }

  uint32_t source_;
  uint32_t word_ = 1;  // which no row is filled with
};

template <class T>
__device__ __forceinline__ void fill_idle_rows(const Call& call, typename T::Shared& shared) {
  if constexpr (T::kFillsByTma) {
    gpu::fill_idle_rows<Warp>(call, call.schedule, RowFiller<T>(shared));
    ptx::finish_tma_stores();
  } else {
    gpu::fill_idle_rows<Warp>(call, call.schedule);
  }
}

}  // namespace lkv::cuda::narrow
