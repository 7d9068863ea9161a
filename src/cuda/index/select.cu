// The kernel that selects from the scores.
#include "cuda/index/kernels.hpp"
#include "cuda/index/lanes.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/shared.cuh"
#include "gpu/index/select.cuh"

namespace lkv::cuda::indexer {
namespace {

struct Block : Warp {
  static constexpr int kThreads = 1024;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static int reduce_add(int value) { return __reduce_add_sync(kAllLanes, value); }
  __device__ static int sum_through_lane(int value) { return indexer::sum_through_lane(value); }
  __device__ static void increment(int32_t& count) { atomicAdd(&count, 1); }
  __device__ static int count_bits(uint32_t bits) { return __popc(bits); }
  __device__ static int lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
};

using Storage = gpu::SelectStorage<Block>;

__global__ __launch_bounds__(Block::kThreads) void select_keys(const __grid_constant__ IndexArguments arguments) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  gpu::select_keys(arguments, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
}

}  // namespace

void launch_selection(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(arguments.tokens.end - arguments.tokens.begin), dim3(Block::kThreads), sizeof(Storage)};
  launch<select_keys>(shape, device, stream, arguments);
}

}  // namespace lkv::cuda::indexer
