// The scoring kernel. Every warp copies, converts and scores its own slabs; a block shares only the queries.
#pragma once

#include "cuda/index/usual.cuh"
#include "cuda/index/weigh.cuh"
#include "cuda/ptx/barrier.cuh"
#include "gpu/index/results.cuh"

namespace lkv::cuda::indexer {

// Of all the blocks that find a request bad, the one that ends a pass marks it.
template <class T>
__device__ __forceinline__ void mark_bad(const IndexArguments& index, const WorkItem& item) {
  if (!item.ends_pass) return;
  const Job& job = item.job;
  LKV_KEEP_ROLLED
  for (int token = job.queries.first_token + item.tokens.begin; token < job.queries.first_token + item.tokens.end;
       ++token) {
    if (!job.queries.valid && gpu::owner_of<Warp>(index, token) != job.request) continue;
    gpu::write_nans<T::kThreads>(index, index.row_of(job.request, token), static_cast<int>(threadIdx.x));
  }
}

// What a warp keeps of its shared memory's addresses.
template <class T>
struct Places {
  uint32_t shared;
  uint32_t slab;
  uint32_t first_read;
  SlabCopier<T> copier;

  __device__ explicit Places(const ScoreArguments& arguments)
      : shared(ptx::shared_address(ptx::dynamic_shared())),
        slab(shared + warp_index() * T::kSlabBytes),
        first_read(pinned(slab + Keys<T>::first_read())),
        copier(arguments, slab) {}
};

// The query tokens of a pass.
struct PassTokens {
  uint8_t* first_row;
  int count;
  int seen;  // lane i has what token i sees
};

// Writes every token's score of the lane's own key.
template <class T, class Product>
__device__ __forceinline__ void score_slab(const ScoreArguments& arguments, Keys<T>& keys, const Queries<T>& queries,
                                           const PassTokens& tokens, int key, bool is_first_step) {
  const int64_t stride = arguments.index.job.scores.token_stride;
  const int groups = arguments.token_groups;
  int token = 0;
  uint8_t* row = tokens.first_row;
  const auto write = [&](float score) {
    gpu::write_score<Warp>(arguments.index, row, key, __shfl_sync(kAllLanes, tokens.seen, token), score);
    ++token;
    row += stride;
  };
  if (Product::kTakesPairs && groups % 2 == 0) {
    score_tokens<Product::kTakesPairs ? 2 : 1, Product>(keys, queries, groups, write);
  } else {
    score_tokens<1, Product>(keys, queries, groups, write);
  }
  if constexpr (T::kFp8) {
    if (!is_first_step || warp_index() > 0) return;
    const bool sees_few = lane_index() < tokens.count && tokens.seen <= kSlabKeys;
    LKV_KEEP_ROLLED
    for (uint32_t left = __ballot_sync(kAllLanes, sees_few); left != 0; left &= left - 1) {
      token = __ffs(static_cast<int>(left)) - 1;
      row = tokens.first_row + token * stride;
      write(precise_score(keys, queries, token * groups, groups));
    }
  }
}

template <class T, class Product>
__device__ __forceinline__ void score_item(const ScoreArguments& arguments, const WorkItem& item,
                                           const Places<T>& places) {
  const IndexArguments& index = arguments.index;
  const Job& job = item.job;
  const auto key_of = [&](int step) { return step * T::kStepKeys + static_cast<int>(threadIdx.x); };

  // All that is small is asked for first, since it would otherwise wait behind the keys.
  KeyLookup first;
  KeyLookup next;
  if (job.length > 0) {
    first = {index, job, key_of(item.first_step)};
    next = {index, job, key_of(item.first_step + 1)};
  }
  const Queries<T> queries(arguments, item, places.shared);
  queries.copy();
  ptx::copy_async_commit();
  // A bad page anywhere spoils all of a request's scores. Under `select`, the next kernel sees to that.
  const bool fault = !index.job.selects && gpu::finds_a_fault<T::kThreads>(index, job, static_cast<int>(threadIdx.x));
  const int tokens = item.tokens.end - item.tokens.begin;
  const int own_token = item.tokens.begin + min(lane_index(), tokens - 1);
  const int seen =
      clamp(index.job.problem.seen_by(job.request, job.queries, own_token, job.length), 0, index.job.most_keys);
  const int end_step =
      min(item.end_step, static_cast<int>(ceil_div<uint32_t>(__reduce_max_sync(kAllLanes, seen), T::kStepKeys)));
  const uint64_t policy = tokens == job.queries.count ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  if (item.first_step < end_step) places.copier.start(first, policy);
  ptx::copy_async_commit();

  ptx::copy_async_wait<1>();
  queries.convert();
  Product::publish();
  if (ptx::barrier_any(1, T::kThreads, fault)) {
    ptx::copy_async_wait<0>();
    __syncwarp();
    return mark_bad<T>(index, item);
  }

  uint8_t* const first_row = index.row_of(job.request, job.queries.first_token + item.tokens.begin);
  LKV_KEEP_ROLLED
  for (int step = item.first_step; step < end_step; ++step) {
    // Once the slab is in registers, its memory is free for the next.
    ptx::copy_async_wait<0>();
    __syncwarp();
    Keys<T> keys(places.slab, places.first_read, places.copier.own_scales());
    __syncwarp();
    if (step + 1 < end_step) {
      places.copier.start(next, policy);
      ptx::copy_async_commit();
      next = {index, job, key_of(step + 2)};
    }

    score_slab<T, Product>(arguments, keys, queries, {first_row, tokens, seen}, key_of(step), step == 0);
  }
  __syncthreads();  // the next item's queries take the same place
}

template <class T, class Product, bool Usual>
__global__ __launch_bounds__(T::kThreads,
                             T::kBlocksPerSm) void score_keys(const __grid_constant__ ScoreArguments given) {
  ScoreArguments arguments = given;
  if constexpr (Usual) {
    assume_usual_addressing(arguments.index.job.problem);
    arguments.one_pass_each = arguments.in_runs = true;
  }
  const Places<T> places(arguments);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  for_each_item<T>(arguments, [&](const WorkItem& item) { score_item<T, Product>(arguments, item, places); });
}

}  // namespace lkv::cuda::indexer
