// The kernel that selects from the scores.
#include "cuda/decode/pipeline.cuh"
#include "cuda/index/kernels.hpp"
#include "cuda/index/usual.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"
#include "gpu/index/select.cuh"

namespace lkv::cuda::indexer {
namespace {

struct Block : Warp {
  static constexpr int kThreads = 512;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static int reduce_add(int value) { return __reduce_add_sync(kAllLanes, value); }
  __device__ static int sum_through_lane(int value) { return cuda::sum_through_lane(value); }
  // Lanes that add 1 to the same word take one step together, which is cheaper than a branch.
  __device__ static void count(int32_t* counts, uint32_t i, uint32_t end) { atomicAdd(counts + min(i, end), 1); }
  __device__ static bool any(gpu::BlockSums<Block>& /*sums*/, bool condition) {
    return __syncthreads_or(condition) != 0;
  }
  __device__ static uint32_t max_of_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }
  __device__ static int count_bits(uint32_t bits) { return __popc(bits); }
  __device__ static int lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
};

using Storage = gpu::SelectStorage<Block>;

template <bool Usual>
__global__ __launch_bounds__(Block::kThreads, 1) void select_keys(const __grid_constant__ IndexArguments given) {
  IndexArguments arguments = given;
  if constexpr (Usual) assume_usual_addressing(arguments.job.problem);
  auto& shared = shared_memory<Storage>();
  shared.radix.clear();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  gpu::select_for(arguments, arguments.tokens.begin + Block::block(), shared);
}

}  // namespace

void launch_selection(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(arguments.tokens.end - arguments.tokens.begin), dim3(Block::kThreads), sizeof(Storage)};
  if (has_usual_addressing(arguments.job.problem)) return launch<select_keys<true>>(shape, device, stream, arguments);
  launch<select_keys<false>>(shape, device, stream, arguments);
}

}  // namespace lkv::cuda::indexer
