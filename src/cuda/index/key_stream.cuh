// Brings a warp's slabs into its own ring of stages. No other warp touches those, so the ring needs no barriers.
#pragma once

#include "cuda/index/schedule.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/thread_copy.cuh"

namespace lkv::cuda::indexer {

// Where a stage keeps the byte of codes that would lie at `offset`. Lanes read keys that are four apart at once, and
// this puts them in different banks.
template <class T>
__device__ __forceinline__ uint32_t swizzled_codes(uint32_t offset) {
  const uint32_t quad = offset / (kLaneRows * T::kKeyBytes);
  return offset ^ (T::kIsMxfp4 ? quad % 2 * 64 : quad * 16);
}

// A key's entry in the page table. Making one only starts the load.
class KeyLookup {
 public:
  KeyLookup() = default;

  // A key past the request's end stands for its last.
  __device__ KeyLookup(const IndexArguments& arguments, const Job& job, int key) {
    const Problem& problem = arguments.job.problem;
    const int last = min(key, job.length - 1);
    const int entry = arguments.by_page_size(last);
    offset_ = last - entry * problem.cache.page_size;
    const int64_t index = job.first_entry + entry;
    page_ = bits_as<int2>(index);
    const Indices& table = problem.map.table;
    if (!table) return;
    // Extending an int32 here would wait for it.
    const int32_t* words = static_cast<const int32_t*>(table.data) + (index << int{table.wide});
    page_.x = words[0];
    if (table.wide) page_.y = words[1];
  }

  [[nodiscard]] __device__ int64_t page(const Indices& table) const {
    return table && !table.wide ? page_.x : bits_as<int64_t>(page_);
  }
  [[nodiscard]] __device__ int offset() const { return offset_; }

 private:
  int2 page_;
  int32_t offset_;
};

// Eight lanes copy a run of eight keys, a cache line at a time.
template <class T>
__device__ __forceinline__ void copy_runs(uint32_t stage, const uint8_t* page, int offset, uint64_t policy) {
  constexpr int kRunBytes = 8 * T::kKeyBytes;
  const uint32_t piece = lane_index() % 8 * 16;
  const uint8_t* from = page + int64_t{offset / 8} * kRunBytes + piece;
  const uint32_t run = lane_index() / 8 * kRunBytes + piece;
#pragma unroll
  for (int quad = 0; quad < kRunBytes; quad += kRunBytes / 2) {
    const uint32_t to = stage + swizzled_codes<T>(run + quad);
#pragma unroll
    for (int line = 0; line < kRunBytes / 2; line += 128) ptx::copy_async(to + line, from + quad + line, policy);
  }
}

// For any page size and alignment. `own` is the codes of this lane's key, or null.
template <class T>
__device__ __forceinline__ void copy_words(uint32_t stage, const uint8_t* own) {
#pragma unroll 4
  for (uint32_t offset = 4 * lane_index(); offset < T::kCodeBytes; offset += 128) {
    const auto* key = bits_as<const uint8_t*>(
        __shfl_sync(kAllLanes, bits_as<uint64_t>(own), static_cast<int>(offset / T::kKeyBytes)));
    if (key != nullptr) ptx::copy_async_word(stage + swizzled_codes<T>(offset), key + offset % T::kKeyBytes);
  }
}

// Starts a slab's copies. A key whose page is bad is left out, and so gets any score.
template <class T>
__device__ __forceinline__ void copy_slab(const ScoreArguments& arguments, const KeyLookup& key, uint32_t stage,
                                          uint64_t policy) {
  const Problem& problem = arguments.index.job.problem;
  const CacheView& cache = problem.cache;
  const int64_t number = key.page(problem.map.table);
  const bool good = static_cast<uint64_t>(number) < static_cast<uint64_t>(cache.pages);
  const int64_t page = good ? number * cache.latent.page_stride : 0;
  if (!arguments.in_runs) {
    copy_words<T>(stage, good ? cache.latent.base + page + int64_t{key.offset()} * T::kKeyBytes : nullptr);
  } else if (good) {
    copy_runs<T>(stage, cache.latent.base + page, key.offset(), policy);
  }
  if (good) {
    ptx::copy_async_word(stage + T::kCodeBytes + 4 * lane_index(),
                         cache.scales.base + page + int64_t{key.offset()} * 4);
  }
}

}  // namespace lkv::cuda::indexer
