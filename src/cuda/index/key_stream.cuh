// Brings slabs into a warp's own shared memory. No other warp touches that, so it needs no barriers.
#pragma once

#include "cuda/index/schedule.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/thread_copy.cuh"
#include "gpu/index/key_lookup.cuh"

namespace lkv::cuda::indexer {

using gpu::KeyLookup;

// Where a slab keeps the byte of codes that would lie at `offset`. Lanes read keys that are four apart at once, and
// this puts them in different banks.
template <class T>
__device__ __forceinline__ uint32_t swizzled_codes(uint32_t offset) {
  const uint32_t quad = offset / (kLaneRows * T::kKeyBytes);
  return offset ^ (T::kIsMxfp4 ? quad % 2 * 64 : quad * 16);
}

template <class T>
class SlabCopier {
 public:
  __device__ SlabCopier(const ScoreArguments& arguments, uint32_t slab)
      : arguments_(arguments), slab_(slab), own_scales_(pinned(slab + T::kCodeBytes + 4 * lane_index())) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own_quads_[i] =
          pinned(slab + swizzled_codes<T>(lane_index() / 8 * 2 * kQuadBytes + i * kQuadBytes + own_piece()));
    }
  }

  [[nodiscard]] __device__ uint32_t own_scales() const { return own_scales_; }

  // A key whose page is bad is left out, and so gets any score.
  __device__ void start(const KeyLookup& key, uint64_t policy) const {
    const CacheView& cache = arguments_.index.job.problem.cache;
    const bool good = key.page() < arguments_.index.page_limit;
    const uint64_t page = key.page() * cache.latent.page_stride;
    if (!arguments_.in_runs) {
      copy_words(good ? cache.latent.base + static_cast<int64_t>(page + uint64_t{key.offset()} * T::kKeyBytes)
                      : nullptr);
    }
    if (good) {
      if (arguments_.in_runs) copy_run(cache.latent.base + static_cast<int64_t>(page), key.offset(), policy);
      ptx::copy_async_word(own_scales_, cache.scales.base + static_cast<int64_t>(page + uint64_t{key.offset()} * 4));
    }
  }

 private:
  static constexpr int kQuadBytes = kLaneRows * T::kKeyBytes;

  __device__ static uint32_t own_piece() { return lane_index() % 8 * 16; }

  // Eight lanes copy a run of eight keys, a cache line at a time.
  __device__ void copy_run(const uint8_t* page, uint32_t offset, uint64_t policy) const {
    const uint8_t* from = page + own_piece() + uint64_t{offset & ~7U} * T::kKeyBytes;
#pragma unroll
    for (int line = 0; line < 2 * kQuadBytes; line += 128) {
      ptx::copy_async(own_quads_[line / kQuadBytes] + line % kQuadBytes, from + line, policy);
    }
  }

  // For any page size and alignment. `own` is the codes of this lane's key, or null.
  __device__ void copy_words(const uint8_t* own) const {
#pragma unroll 4
    for (uint32_t first = 0; first < T::kCodeBytes; first += 128) {
      const uint32_t offset = first + 4 * lane_index();
      const auto* key = bits_as<const uint8_t*>(
          __shfl_sync(kAllLanes, bits_as<uint64_t>(own), static_cast<int>(offset / T::kKeyBytes)));
      if (key != nullptr) ptx::copy_async_word(slab_ + swizzled_codes<T>(offset), key + offset % T::kKeyBytes);
    }
  }

  const ScoreArguments& arguments_;
  uint32_t slab_;
  uint32_t own_scales_;
  uint32_t own_quads_[2];  // where the lane's pieces of its run's two quads go
};

}  // namespace lkv::cuda::indexer
