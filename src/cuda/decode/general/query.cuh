// Staging a work item's queries as the score product's second operand.
#pragma once

#include "cuda/decode/general/tiles.cuh"

namespace lkv::cuda::general {

// By both teams: eight neighbouring threads take a slab of one row. Making one only starts the loads.
class QueryStager {
 public:
  __device__ QueryStager(const Call& call, const WorkItem& item)
      : thread_(static_cast<int>(pinned(threadIdx.x) % kConsumerThreads)) {
    const Problem& problem = call.problem;
    const QueryRow source = source_of(call, item);
    if (problem.sink != nullptr) ptx::prefetch(problem.sink + source.head);  // for the epilogue
    const uint8_t* latent = source.in(problem.q_latent);
    const uint8_t* rope = source.in(problem.q_rope);
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      const bool is_rope = slab(i) == kLatentSlabs;
      const int column = (is_rope ? 0 : slab(i) * kSlabColumns) + thread_ % 8 * 8;
      stored_[i] = {};
      if (column < (is_rope ? problem.cache.rope_dim : problem.cache.latent_dim)) {
        stored_[i] = load_query_octet(is_rope ? rope : latent, column, problem.q_type);
      }
    }
  }

  // As keys of that type need it. In a split query, the second half of the rows have what rounding to bf16 lost.
  __device__ __forceinline__ void store(const Call& call, Element keys, Shared& shared) const {
    const Scalar type = call.problem.q_type;
    const bool is_second_term = row() >= call.schedule.block_rows;
    const uint32_t first = SharedTile<QuerySlabs>(shared.query).at(0, row(), thread_ % 2 * 4) + thread_ % 8 / 2 * 4;
    const auto store_as = [&](auto find_pairs) {
#pragma unroll
      for (int i = 0; i < kOwnSlabs; ++i) {
        Pairs pairs;
        find_pairs(stored_[i], pairs);
#pragma unroll
        for (int p = 0; p < 4 && slab(i) < kMaxSlabs; ++p) {
          ptx::store_shared(later_chunk(first, p) + QuerySlabs::offset(slab(i)), pairs[p]);
        }
      }
    };
    // The usual type has a copy of its own, without branches.
    if (type == Scalar::kBf16) {
      return store_as([](uint4 octet, Pairs& pairs) { lifted_query_pairs(octet, Scalar::kBf16, false, pairs); });
    }
    store_as([&](uint4 octet, Pairs& pairs) {
      if (keys == Element::kBf16) return lifted_query_pairs(octet, type, is_second_term, pairs);
      float values[8];
      decode_query_octet(octet, type, values);
#pragma unroll
      for (int p = 0; p < 4; ++p) pairs[p] = is_second_term ? 0 : ptx::f16x2_from_floats(values[p], values[p + 4]);
    });
  }

  // For a dense call. The work item's own job has only the length of its window.
  __device__ __forceinline__ void store_visible(const Call& call, const WorkItem& item, Shared& shared) const {
    const Problem& problem = call.problem;
    if (problem.sparse || thread_ % kRowThreads != 0) return;
    Job whole = item.job;
    if (problem.window != 0) whole.length = problem.tokens_of(whole.request).length;
    const int seen = source_of(call, item).seen(problem, whole);
    shared.visible[row()] = {problem.window_start(seen), seen};
  }

 private:
  static constexpr int kRowThreads = kConsumerThreads / kRows;
  static constexpr int kOwnSlabs = (kMaxSlabs * 8 + kRowThreads - 1) / kRowThreads;

  [[nodiscard]] __device__ __forceinline__ int row() const { return thread_ / kRowThreads; }
  [[nodiscard]] __device__ __forceinline__ int slab(int i) const {
    return i * (kRowThreads / 8) + thread_ % kRowThreads / 8;
  }

  // Rows past the work item's repeat its last, and their results are dropped.
  [[nodiscard]] __device__ __forceinline__ QueryRow source_of(const Call& call, const WorkItem& item) const {
    return {call, item.job, item.first_row + min(row() & (call.schedule.block_rows - 1), item.rows - 1)};
  }

  int thread_;
  uint4 stored_[kOwnSlabs];
};

}  // namespace lkv::cuda::general
