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
// They may end in ranks of 0 that are no key's. Those come last and tie at best, so they are never taken.
template <class Block>
class Candidates {
 public:
  __device__ Candidates(const uint4* ranks, const int32_t* shortlist, bool is_listed, int quads)
      : ranks_(ranks),
        shortlist_(shortlist),
        is_listed_(is_listed),
        quads_(quads),
        thread_quads_(min(ceil_div(quads, Block::kThreads), +kThreadQuads)) {}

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

  template <class Use>
  __device__ void each_held_quad(Use use) const {
#pragma unroll
    for (int j = 0; j < kThreadQuads; ++j) {
      if (j >= thread_quads_) break;
      use(held_[j]);
    }
  }

  // Calls use(i, rank) for this thread's keys of the round.
  template <class Use>
  __device__ void each_held(Use use) const {
    int i = 0;
    each_held_quad([&](uint4 quad) {
      const uint32_t ranks[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (const uint32_t rank : ranks) use(i++, rank);
    });
  }

  // Bit i is set if this thread's key i of the round has this rank or better.
  [[nodiscard]] __device__ uint32_t reaching(uint32_t least) const {
    uint32_t bits = 0;
    each_held([&](int i, uint32_t rank) {
      if (rank >= least) bits |= 1U << i;
    });
    return bits;
  }

  [[nodiscard]] __device__ uint32_t position_of(uint32_t number) const {
    return quad_of(number / kQuadKeys) * kQuadKeys + number % kQuadKeys;
  }

 private:
  static constexpr int kThreadQuads = kListedQuads / Block::kThreads;
  static_assert(kThreadQuads * kQuadKeys <= 32);

  [[nodiscard]] __device__ uint32_t quad_of(uint32_t i) const { return is_listed_ ? shortlist_[i] : i; }

  __device__ void load(int first) {
    uint32_t quads[kThreadQuads];
#pragma unroll
    for (int j = 0; j < kThreadQuads; ++j) quads[j] = quad_of(first + j);
    const int count = min(quads_ - first, thread_quads_);
#pragma unroll
    for (int j = 0; j < kThreadQuads; ++j) held_[j] = j < count ? ranks_[quads[j]] : uint4{};
  }

  const uint4* ranks_;
  const int32_t* shortlist_;
  bool is_listed_;
  int quads_;
  int thread_quads_;
  int held_round_ = -1;
  uint4 held_[kThreadQuads] = {};
};

// Calls take(place, first, bits) for each round. Bit i is set if this thread's candidate first + i passes, and those
// that do follow each other in the list from `place`.
template <class Block, class Take>
__device__ __forceinline__ void list_best(Candidates<Block>& candidates, Threshold threshold, BlockSums<Block>& sums,
                                          Take take) {
  int taken = 0;
  candidates.each_round([&](int first) {
    uint32_t better = candidates.reaching(threshold.rank);
    uint32_t tied = 0;
    if (threshold.ties != kAllTies) {
      tied = better & ~candidates.reaching(threshold.rank + 1);
      better -= tied;
    }
    // One sum counts both kinds, each in half of the word.
    const auto counts = sums.of_threads(Block::count_bits(better) << 16 | Block::count_bits(tied));
    const int earlier_ties = min(counts.before & 0xffff, threshold.ties);
    const int place = taken + (counts.before >> 16) + earlier_ties;
    LKV_KEEP_ROLLED
    for (int room = threshold.ties - earlier_ties; room > 0 && tied != 0; --room, tied &= tied - 1) {
      better |= tied & (0 - tied);
    }
    take(place, first, better);
    const int ties = min(counts.total & 0xffff, threshold.ties);
    taken += (counts.total >> 16) + ties;
    threshold.ties -= ties;
    Block::sync();
  });
}

// What a list has for the key at a position.
__device__ __forceinline__ int32_t entry_for(const IndexArguments& arguments, const Job& job, int position) {
  if (arguments.job.positions) return position;
  const Problem& problem = arguments.job.problem;
  const int entry = arguments.by_page_size(position);
  return position + (static_cast<int32_t>(problem.map.page(job.first_entry + entry)) - entry) * problem.cache.page_size;
}

// For a token that sees more than `topk` keys.
template <class Block>
__device__ __forceinline__ void choose_keys(const IndexArguments& arguments, const QueryToken<Block>& query,
                                            int32_t* chosen, SelectStorage<Block>& shared) {
  const int topk = arguments.job.topk;
  const uint8_t* row = query.row(arguments);
  int quads = ceil_div(query.seen, kQuadKeys);
  bool is_listed = false;
  RankWindow window = kAllRanks;
  if (quads > kListedQuads && topk <= kListedQuads) {
    const auto outcome = shared.shortlist.make(reinterpret_cast<const uint4*>(row + arguments.peaks_offset),
                                               ceil_div(quads, kOctetQuads), topk, shared.radix);
    is_listed = outcome.count <= kListedQuads;
    if (is_listed) quads = outcome.count;
    window = outcome.window;
  }
  Candidates<Block> candidates(reinterpret_cast<const uint4*>(row), shared.shortlist.quads, is_listed, quads);
  const Threshold threshold = shared.radix.find(topk, window, kAllRanks, [&](auto use) {
    candidates.each_round([&](int /*first*/) { candidates.each_held_quad(use); });
  });
  // Two requests that a bad qo_indptr gives one token both write its ranks and peaks. Then too many may pass,
  // and even padding, which must do no harm.
  const auto entry_of = [&](int number) {
    return entry_for(arguments, query.job,
                     static_cast<int>(min<uint32_t>(candidates.position_of(number), query.seen - 1)));
  };
  // Threads take very different numbers of keys. So where there is room, those first go where the counts were, and all
  // threads share the look-ups.
  int32_t* numbers = shared.radix.counts;
  list_best(candidates, threshold, shared.radix.sums, [&](int place, int first, uint32_t bits) {
    if (place + Block::count_bits(bits) > topk) return;
    if (topk <= kRankDigits) {
      int32_t* next = numbers + place;
      candidates.each_held([&](int i, uint32_t /*rank*/) {
        if ((bits >> i & 1) != 0) *next++ = first + i;
      });
      return;
    }
    LKV_KEEP_ROLLED
    for (; bits != 0; bits &= bits - 1) chosen[place++] = entry_of(first + Block::lowest_bit(bits));
  });
  if (topk > kRankDigits) return;
  int32_t entries[kRankDigits / Block::kThreads];
#pragma unroll
  for (int i = 0; i < kRankDigits / Block::kThreads; ++i) {
    entries[i] = entry_of(numbers[min(i * Block::kThreads + Block::thread(), topk - 1)]);
  }
#pragma unroll
  for (int i = 0; i < kRankDigits / Block::kThreads; ++i) {
    if (const int place = i * Block::kThreads + Block::thread(); place < topk) chosen[place] = entries[i];
  }
}

// `token` counts through the batch. This thread has cleared the counts.
template <class Block>
__device__ __forceinline__ void select_for(const IndexArguments& arguments, int token, SelectStorage<Block>& shared) {
  const IndexJob& index = arguments.job;
  const QueryToken<Block> query(arguments, token, shared.radix.sums);
  const Job& job = query.job;
  const bool good = job.valid;
  auto* chosen = reinterpret_cast<int32_t*>(index.chosen.row(job.request, query.token, 0));
  const int count = good ? min(query.seen, index.topk) : 0;
  const bool chooses = count > 0 && count < query.seen;
  LKV_KEEP_ROLLED
  for (int i = Block::thread(); i < index.topk && !chooses; i += Block::kThreads) {
    chosen[i] = i < count ? entry_for(arguments, job, i) : good ? -1 : kBadSlot;
  }
  if (index.counts.base != nullptr && Block::thread() == 0) {
    *reinterpret_cast<int32_t*>(index.counts.row(job.request, query.token, 0)) = good ? count : index.topk;
  }
  if (chooses) choose_keys(arguments, query, chosen, shared);
}

}  // namespace lkv::gpu
