// What follows the scores, with a block for each query token: an exact radix selection, or NaN for a bad request.
#include "core/schedule/ranking.hpp"
#include "gpu/addressing.cuh"
#include "hip/index/query_token.cuh"

namespace lkv::hip {
namespace {

constexpr int kDigits = 1 << kRankDigitBits;
constexpr int kThreadDigits = kDigits / kListThreads;

struct SelectStorage {
  int32_t counts[kDigits];
  ThreadSums sums;
  uint32_t digit;  // of the threshold
  int32_t ties;
};

// Each pass fixes one more digit of the rank, by counting the scores that share the digits so far.
__device__ Threshold find_threshold(const float* scores, int count, int topk, SelectStorage& shared) {
  Threshold threshold{0, topk};
  uint32_t fixed = 0;
  LKV_KEEP_ROLLED
  for (int pass = 0; pass < kRankPasses; ++pass) {
    const int shift = rank_shift(pass);
    const uint32_t digits = ~fixed >> shift;
    const int highest = kDigits - 1 - thread_index() * kThreadDigits;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) shared.counts[highest - i] = 0;
    sync_block();
#pragma unroll 4
    for (int i = thread_index(); i < count; i += kListThreads) {
      const uint32_t rank = rank_of(scores[i]);
      if ((rank & fixed) == threshold.rank) add_in_lds(shared.counts[rank >> shift & digits], 1);
    }
    sync_block();

    int own = 0;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) own += shared.counts[highest - i];
    int ties = threshold.ties - static_cast<int>(shared.sums.of(own).before);
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) {
      if (ties > 0 && ties <= shared.counts[highest - i]) shared.digit = highest - i, shared.ties = ties;
      ties -= shared.counts[highest - i];
    }
    sync_block();
    threshold = {threshold.rank | shared.digit << shift, shared.ties};
    fixed |= digits << shift;
  }
  return threshold;
}

// Calls take(place in the list, position) for each score that passes. A wave has one run of positions, and first counts
// what the waves before it take.
template <class Take>
__device__ void list_best(const float* scores, int count, Threshold threshold, ThreadSums& sums, Take take) {
  const int run = ceil_div(count, kListThreads) * Wave::kLanes;
  const int begin = Wave::index() * run;
  const int end = min(begin + run, count);
  int64_t own = 0;  // better scores in the high half, and ties in the low
#pragma unroll 4
  for (int i = begin + Wave::lane(); i < end; i += Wave::kLanes) {
    const uint32_t rank = rank_of(scores[i]);
    own += int64_t{rank > threshold.rank} << 32 | int64_t{rank == threshold.rank};
  }
  const int64_t before = Wave::shuffle(sums.of(own).before, 0);
  int ties = static_cast<int>(before);
  int taken = static_cast<int>(before >> 32) + min(ties, threshold.ties);
  LKV_KEEP_ROLLED
  for (int first = begin; first < end; first += Wave::kLanes) {
    const int i = first + Wave::lane();
    const uint32_t rank = rank_of(scores[min(i, end - 1)]);
    const bool is_tie = i < end && rank == threshold.rank;
    const bool has_room = ties + count_lower_lanes(is_tie) < threshold.ties;
    const bool passes = (i < end && rank > threshold.rank) || (is_tie && has_room);
    const int place = taken + count_lower_lanes(passes);
    ties += count_lanes(is_tie);
    taken += count_lanes(passes);
    if (passes) take(place, i);
  }
}

__device__ void select_for(const IndexArguments& arguments, const QueryToken& query, SelectStorage& shared) {
  const IndexJob& job = arguments.job;
  const int request = query.job.request;
  auto* chosen = reinterpret_cast<int32_t*>(job.chosen.row(request, query.token, 0));
  const int count = query.job.valid ? uniform(min(query.seen, job.topk)) : 0;
  for (int i = count + thread_index(); i < job.topk; i += kListThreads) chosen[i] = query.job.valid ? -1 : kBadSlot;
  if (job.counts.base != nullptr && thread_index() == 0) {
    *reinterpret_cast<int32_t*>(job.counts.row(request, query.token, 0)) = query.job.valid ? count : job.topk;
  }
  if (count == 0) return;

  const float* scores = arguments.scores_of(request, query.token);
  const int seen = uniform(query.seen);
  const Threshold threshold = seen == count ? Threshold{0, count} : find_threshold(scores, seen, count, shared);
  list_best(scores, seen, threshold, shared.sums, [&](int place, int position) {
    if (!job.positions) {
      const gpu::TokenPlace key = gpu::locate(arguments.call, query.job, position);
      position = static_cast<int32_t>(key.page) * job.problem.cache.page_size + key.offset;
    }
    chosen[place] = position;
  });
}

}  // namespace

LKV_KERNEL(kListThreads) lkv_select_keys(IndexArguments) {
  __shared__ static SelectStorage shared;
  const auto& arguments = argument_in_place<IndexArguments>();
  for (int token = arguments.tokens.begin + Wave::block(); token < arguments.tokens.end; token += Wave::blocks()) {
    select_for(arguments, QueryToken(arguments, token, shared.sums), shared);
  }
}

LKV_KERNEL(kListThreads) lkv_mark_bad_scores(IndexArguments) {
  __shared__ static ThreadSums sums;
  const auto& arguments = argument_in_place<IndexArguments>();
  for (int token = arguments.tokens.begin + Wave::block(); token < arguments.tokens.end; token += Wave::blocks()) {
    const QueryToken query(arguments, token, sums);
    if (query.job.valid) continue;
    float* scores = arguments.scores_of(query.job.request, query.token);
    for (int key = thread_index(); key < arguments.job.most_keys; key += kListThreads) scores[key] = NAN;
  }
}

}  // namespace lkv::hip
