// The exact selection that follows the scores, with a block for each query token.
#pragma once

#include "gpu/index/requests.cuh"
#include "gpu/index/shortlist.cuh"

namespace lkv::gpu {

template <class Block>
struct SelectStorage {
  RadixSelection<Block> radix;
  Shortlist<Block> shortlist;
};

// The keys to choose among, numbered in the order of their positions: those of a shortlist's quads, or of all. They go
// through the block's registers in rounds, and stay there if one round takes them all.
//
// The last quad may end in ranks of 0 that are no key's. They come last and tie at best, so they are never taken.
template <class Block>
class Candidates {
 public:
  __device__ Candidates(const uint4* ranks, const int32_t* listed, int quads)
      : ranks_(ranks),
        listed_(listed),
        quads_(quads),
        thread_quads_(min(ceil_div(quads, Block::kThreads), kThreadQuads)) {}

  // Calls work(the number of this thread's first key) with each round in the registers.
  template <class Work>
  __device__ void each_round(Work work) {
    LKV_KEEP_ROLLED
    for (int round = 0; round < quads_; round += thread_quads_ * Block::kThreads) {
      const int first = round + Block::thread() * thread_quads_;
      if (round != held_round_) load(first);
      held_round_ = round;
      work(first * kQuadKeys);
    }
  }

  // Calls use(i, rank) for this thread's keys of the round.
  template <class Use>
  __device__ void each_held(Use use) const {
#pragma unroll
    for (int j = 0; j < kThreadQuads; ++j) {
      if (j >= held_quads_) break;
      const uint32_t ranks[kQuadKeys] = {held_[j].x, held_[j].y, held_[j].z, held_[j].w};
#pragma unroll
      for (int i = 0; i < kQuadKeys; ++i) use(j * kQuadKeys + i, ranks[i]);
    }
  }

  [[nodiscard]] __device__ int position_of(uint32_t number) const {
    return static_cast<int>(listed_ == nullptr ? number : listed_[number / kQuadKeys] * kQuadKeys + number % kQuadKeys);
  }

 private:
  __device__ void load(int first) {
    held_quads_ = min(quads_ - first, thread_quads_);
#pragma unroll
    for (int j = 0; j < kThreadQuads; ++j) {
      if (j < held_quads_) held_[j] = ranks_[listed_ == nullptr ? first + j : listed_[first + j]];
    }
  }

  const uint4* ranks_;
  const int32_t* listed_;
  int quads_;
  int thread_quads_;
  int held_round_ = -1;
  int held_quads_ = 0;
  uint4 held_[kThreadQuads] = {};
};

// Writes the numbers of the candidates that pass, in order.
template <class Block>
__device__ __forceinline__ void list_best(Candidates<Block>& candidates, Threshold threshold, BlockSums<Block>& sums,
                                          int32_t* list) {
  int taken = 0;
  candidates.each_round([&](int first) {
    uint32_t better = 0;
    uint32_t tied = 0;
    candidates.each_held([&](int i, uint32_t rank) {
      better |= rank > threshold.rank ? 1U << i : 0;
      tied |= rank == threshold.rank ? 1U << i : 0;
    });
    // One sum counts both kinds, each in half of the word.
    const auto counts = sums.of_threads(Block::count_bits(better) << 16 | Block::count_bits(tied));
    const int earlier_ties = min(counts.before & 0xffff, threshold.ties);
    int place = taken + (counts.before >> 16) + earlier_ties;
    LKV_KEEP_ROLLED
    for (int room = threshold.ties - earlier_ties; room > 0 && tied != 0; --room, tied &= tied - 1) {
      better |= tied & (0 - tied);
    }
    LKV_KEEP_ROLLED
    for (; better != 0; better &= better - 1) list[place++] = first + Block::lowest_bit(better);
    const int ties = min(counts.total & 0xffff, threshold.ties);
    taken += (counts.total >> 16) + ties;
    threshold.ties -= ties;
    Block::sync();
  });
}

template <class Block>
__device__ __forceinline__ Candidates<Block> candidates_of(const IndexArguments& arguments, const uint8_t* row,
                                                           int seen, SelectStorage<Block>& shared) {
  constexpr int kRoom = Shortlist<Block>::kRoom;
  const auto* ranks = reinterpret_cast<const uint4*>(row);
  const int quads = ceil_div(seen, kQuadKeys);
  if (quads > kRoom && arguments.job.topk <= kRoom) {
    const auto* peaks = reinterpret_cast<const uint4*>(row + arguments.peaks_offset);
    const int listed = shared.shortlist.make(peaks, ceil_div(seen, kOctetKeys), arguments.job.topk, shared.radix);
    if (listed <= kRoom) return {ranks, shared.shortlist.quads, listed};
  }
  return {ranks, nullptr, quads};
}

// Fills the first `count` places of a good request's list.
template <class Block>
__device__ __forceinline__ void choose_keys(const IndexArguments& arguments, const Job& job, const uint8_t* row,
                                            int seen, int count, int32_t* chosen, SelectStorage<Block>& shared) {
  Candidates<Block> candidates = candidates_of(arguments, row, seen, shared);
  int32_t* numbers = count <= kRankDigits ? shared.radix.counts : chosen;  // the counts have served by then
  if (count < seen) {
    const Threshold threshold = shared.radix.find(count, kRankPasses, [&](auto use) {
      candidates.each_round([&](int /*first*/) { candidates.each_held([&](int /*i*/, uint32_t rank) { use(rank); }); });
    });
    list_best(candidates, threshold, shared.radix.sums, numbers);
  }
  const Problem& problem = arguments.job.problem;
#pragma unroll 2
  for (int i = Block::thread(); i < count; i += Block::kThreads) {
    // Two requests that a bad qo_indptr gives one token share its ranks, and then even padding may be taken.
    int key = count < seen ? min(candidates.position_of(numbers[i]), seen - 1) : i;
    if (!arguments.job.positions) {
      const int entry = arguments.by_page_size(key);
      key += (static_cast<int32_t>(problem.map.page(job.first_entry + entry)) - entry) * problem.cache.page_size;
    }
    chosen[i] = key;
  }
}

// `token` counts through the batch.
template <class Block>
__device__ __forceinline__ void select_for(const IndexArguments& arguments, int token, SelectStorage<Block>& shared) {
  const IndexJob& index = arguments.job;
  const Problem& problem = index.problem;
  const int owner = owner_of<Block>(problem, token);
  const Job job = owner < 0 ? Job{} : job_of(problem, owner);
  token -= arguments.tokens_before(job.request);
  const int seen = owner < 0 ? 0 : problem.seen_by(owner, job.queries, token - job.queries.first_token, job.length);
  const bool fault = finds_a_fault<Block::kThreads>(arguments, job, Block::thread());
  shared.radix.clear();
  const bool good = shared.radix.sums.of_waves(Block::reduce_add(fault ? 1 : 0)).total == 0;
  Block::sync();

  auto* chosen = reinterpret_cast<int32_t*>(index.chosen.row(job.request, token, 0));
  const int count = good ? min(seen, index.topk) : 0;
  LKV_KEEP_ROLLED
  for (int i = count + Block::thread(); i < index.topk; i += Block::kThreads) chosen[i] = good ? -1 : kBadSlot;
  if (index.counts.base != nullptr && Block::thread() == 0) {
    *reinterpret_cast<int32_t*>(index.counts.row(job.request, token, 0)) = good ? count : index.topk;
  }
  if (count > 0) choose_keys(arguments, job, arguments.row_of(job.request, token), seen, count, chosen, shared);
}

template <class Block>
__device__ __forceinline__ void select_keys(const IndexArguments& arguments, SelectStorage<Block>& shared) {
  LKV_KEEP_ROLLED
  for (int token = arguments.tokens.begin + Block::block(); token < arguments.tokens.end; token += Block::blocks()) {
    select_for(arguments, token, shared);
    Block::sync();
  }
}

}  // namespace lkv::gpu
