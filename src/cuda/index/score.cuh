// The scoring kernel. Every warp copies, converts and scores its own slabs; a block shares only the queries.
//
// Product is the matrix instruction:
//   publish()                     makes this thread's writes to the queries visible to it, after the next barrier
//   multiply(keys, group, use)    calls use(tile, sums) with each tile's products with a group of heads
#pragma once

#include "cuda/index/queries.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/barrier.cuh"
#include "gpu/index/results.cuh"

namespace lkv::cuda::indexer {

// Shared addresses.
struct Places {
  uint32_t groups;
  uint32_t ring;  // this warp's
  uint32_t weights;
};

// Adds up each row's sum over its four lanes, and leaves lane 4 g + r with that of row r.
__device__ __forceinline__ float own_row_sum(const float (&rows)[kLaneRows]) {
  const auto exchange = [](float low, float high, int bit) {
    const bool is_high = (lane_index() & bit) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
  };
  return exchange(exchange(rows[0], rows[1], 1), exchange(rows[2], rows[3], 1), 2);
}

// The score of the lane's own key, for the query token whose heads start with `first_group`.
template <class T, class Product>
__device__ __forceinline__ float score_of(Keys<T>& keys, const Places& places, int first_group, int groups) {
  float rows[kLaneRows] = {};
  LKV_KEEP_ROLLED
  for (int group = first_group; group < first_group + groups; ++group) {
    const uint32_t own_weights = places.weights + group * T::kWeightBytes + lane_index() % 4 * 32;
    const auto low = ptx::load_shared<float4>(own_weights);
    const auto high = ptx::load_shared<float4>(own_weights + 16);
    const float weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    Product::multiply(keys, places.groups + group * T::kGroupBytes, [&](int tile, const float (&sums)[kTileSums]) {
#pragma unroll
      for (int i = 0; i < kTileSums; ++i) {
        const int row = 2 * tile + i / 2 % 2;
        // x + |x| is twice max(x, 0). Unlike that it keeps NaN, takes the scale's sign along, and runs at full rate.
        rows[row] = fmaf(fmaf(sums[i], keys.signs[row], fabsf(sums[i])), weights[i / 4 * 2 + i % 2], rows[row]);
      }
    });
  }
  return own_row_sum(rows) * (0.5F / Keys<T>::kGain) * keys.factor;
}

// Of all the blocks that find a request bad, the one that ends a pass marks it.
template <class T>
__device__ __forceinline__ void mark_bad(const IndexArguments& index, const WorkItem& item) {
  if (!item.ends_pass) return;
  const Job& job = item.job;
  LKV_KEEP_ROLLED
  for (int token = job.queries.first_token + item.tokens.begin; token < job.queries.first_token + item.tokens.end;
       ++token) {
    if (!job.queries.valid && gpu::owner_of<Warp>(index.job.problem, token) != job.request) continue;
    gpu::write_nans<T::kThreads>(index, index.row_of(job.request, token), static_cast<int>(threadIdx.x));
  }
}

template <class T, class Product>
__device__ __forceinline__ void score_item(const ScoreArguments& arguments, const WorkItem& item,
                                           const Places& places) {
  const IndexArguments& index = arguments.index;
  const Job& job = item.job;
  if (item.first_step == item.end_step && !item.ends_pass) return;
  const auto key_of = [&](int step) { return step * T::kStepKeys + static_cast<int>(threadIdx.x); };

  // All that is small is asked for first, since it would otherwise wait behind the keys.
  KeyLookup lookups[T::kStages + 1];
  if (job.length > 0) {
#pragma unroll
    for (int i = 0; i <= T::kStages; ++i) lookups[i] = {index, job, key_of(item.first_step + i)};
  }
  const Queries<T> queries(arguments, item, places.groups, places.weights);
  queries.copy();
  ptx::copy_async_commit();
  // Lane i has what the pass's query token i sees.
  const int tokens = uniform(item.tokens.end - item.tokens.begin);
  const int own_token = item.tokens.begin + min(lane_index(), tokens - 1);
  const int seen =
      clamp(index.job.problem.seen_by(job.request, job.queries, own_token, job.length), 0, index.job.most_keys);
  // A bad page anywhere spoils all of a request's scores. Under `select`, the next kernel sees to that.
  const bool fault = !index.job.selects && gpu::finds_a_fault<T::kThreads>(index, job, static_cast<int>(threadIdx.x));
  const int end_step = min(item.end_step, ceil_div(__reduce_max_sync(kAllLanes, seen), +T::kStepKeys));

  const uint64_t policy = tokens == job.queries.count ? ptx::evict_first_policy() : ptx::evict_normal_policy();
#pragma unroll
  for (int i = 0; i < T::kStages; ++i) {
    if (item.first_step + i < end_step) copy_slab<T>(arguments, lookups[i], places.ring + i * T::kStageBytes, policy);
    ptx::copy_async_commit();
  }
  ptx::copy_async_wait<T::kStages>();
  queries.convert();
  Product::publish();
  if (ptx::barrier_any(1, T::kThreads, fault)) {
    ptx::copy_async_wait<0>();
    __syncwarp();
    return mark_bad<T>(index, item);
  }

  uint8_t* const first_row = index.row_of(job.request, job.queries.first_token + item.tokens.begin);
  KeyLookup next = lookups[T::kStages];
  int stage = 0;
  LKV_KEEP_ROLLED
  for (int step = item.first_step; step < end_step; ++step) {
    const uint32_t slab = places.ring + stage * T::kStageBytes;
    stage = stage + 1 == T::kStages ? 0 : stage + 1;
    ptx::copy_async_wait<T::kStages - 1>();
    __syncwarp();
    Keys<T> keys(slab);
    __syncwarp();
    if (step + T::kStages < end_step) {
      copy_slab<T>(arguments, next, slab, policy);
      next = {index, job, key_of(step + T::kStages + 1)};
    }
    ptx::copy_async_commit();

    uint8_t* row = first_row;
    LKV_KEEP_ROLLED
    for (int token = 0; token < tokens; ++token, row += index.job.scores.token_stride) {
      const float score = score_of<T, Product>(keys, places, token * arguments.token_groups, arguments.token_groups);
      gpu::write_score<Warp>(index, row, key_of(step), __shfl_sync(kAllLanes, seen, token), score);
    }
  }
  __syncthreads();  // the next item's queries take the same place
}

template <class T, class Product>
__global__ __launch_bounds__(T::kThreads,
                             T::kBlocksPerSm) void score_keys(const __grid_constant__ ScoreArguments arguments) {
  const uint32_t groups = ptx::shared_address(ptx::dynamic_shared());
  const uint32_t rings = groups + arguments.pass_tokens * arguments.token_groups * T::kGroupBytes;
  const Places places{groups, rings + warp_index() * T::kRingBytes, rings + T::kWarps * T::kRingBytes};
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  for_each_item<T>(arguments, [&](const WorkItem& item) { score_item<T, Product>(arguments, item, places); });
}

// The grid is as many blocks as are resident at once.
template <class T, class Product>
void launch_scores(const IndexArguments& index, const DeviceInfo& device, cudaStream_t stream) {
  constexpr size_t kReservedBytes = 1024;  // of shared memory, which the driver keeps for each block
  const ScoreArguments arguments = score_arguments<T>(index);
  const size_t bytes =
      arguments.pass_tokens * arguments.token_groups * (T::kGroupBytes + T::kWeightBytes) + T::kWarps * T::kRingBytes;
  const auto fitting = static_cast<int>((device.shared_per_block + kReservedBytes) / (bytes + kReservedBytes));
  const LaunchShape shape{dim3(device.sm_count * min(fitting, +T::kBlocksPerSm)), dim3(T::kThreads), bytes};
  launch<score_keys<T, Product>>(shape, device, stream, arguments);
}

template <Instruction Kind, class Product>
void launch_scores_of_format(const IndexArguments& index, const DeviceInfo& device, cudaStream_t stream) {
  if (index.job.problem.cache.format == Format::kMxfp4Index) {
    launch_scores<Traits<Format::kMxfp4Index, Kind>, Product>(index, device, stream);
  } else {
    launch_scores<Traits<Format::kFp8Index, Kind>, Product>(index, device, stream);
  }
}

}  // namespace lkv::cuda::indexer
