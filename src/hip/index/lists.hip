// What follows the scores, with a block for each query token: the selection, or NaN for a bad request.
#include "gpu/index/results.cuh"
#include "gpu/index/select.cuh"
#include "hip/index/arguments.hpp"
#include "hip/isa/registers.cuh"

namespace lkv::hip {
namespace {

struct Block : Wave {
  static constexpr int kThreads = kListThreads;

  __device__ static int thread() { return thread_index(); }
  __device__ static void sync() { sync_block(); }
  __device__ static int sum_through_lane(int value) { return static_cast<int>(hip::sum_through_lane(value)); }
  __device__ static int reduce_add(int value) { return uniform(shuffle(sum_through_lane(value), kLanes - 1)); }
  __device__ static void count(int32_t* counts, uint32_t i, uint32_t end) {
    if (i < end) add_in_lds(counts[i], 1);
  }
  __device__ static bool any(gpu::BlockSums<Block>& sums, bool condition) {
    const int largest = uniform(static_cast<int>(sums.largest(condition ? 1 : 0)));
    sync();
    return largest != 0;
  }
  __device__ static uint32_t max_of_halves(uint32_t a, uint32_t b) {
    return (max(a, b) & 0xffff0000U) | max(a & 0xffff, b & 0xffff);
  }
  __device__ static int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
  __device__ static int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
};

}  // namespace

LKV_KERNEL(kListThreads) lkv_select_keys(IndexArguments) {
  __shared__ static gpu::SelectStorage<Block> shared;
  const auto& arguments = argument_in_place<IndexArguments>();
  for (int token = arguments.tokens.begin + Wave::block(); token < arguments.tokens.end; token += Wave::blocks()) {
    shared.radix.clear();
    gpu::select_for(arguments, token, shared);
    sync_block();
  }
}

LKV_KERNEL(kListThreads) lkv_mark_bad_scores(IndexArguments) {
  __shared__ static gpu::BlockSums<Block> sums;
  const auto& arguments = argument_in_place<IndexArguments>();
  for (int token = arguments.tokens.begin + Wave::block(); token < arguments.tokens.end; token += Wave::blocks()) {
    const gpu::QueryToken<Block> query(arguments, token, sums);
    if (!query.job.valid) gpu::write_nans<kListThreads>(arguments, query.row(arguments), thread_index());
  }
}

}  // namespace lkv::hip
