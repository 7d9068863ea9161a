// The kernels that write and read whole rows of a cache.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "gpu/append.cuh"
#include "gpu/gather.cuh"

namespace lkv::cuda {
namespace {

// Blocks that take one task each balance best. Past this many they loop, so no grid limit bounds a call.
constexpr int64_t kMostGatherBlocks = 1 << 16;

__global__ __launch_bounds__(kMaxRowThreads) void append_rows(const __grid_constant__ gpu::AppendCall call) {
  gpu::append<Warp>(call);
}

__global__ __launch_bounds__(kMaxRowThreads) void gather_rows(const __grid_constant__ gpu::GatherCall call) {
  gpu::gather<Warp>(call);
}

void launch_gather_rows(const gpu::GatherCall& call, const DeviceInfo& device, cudaStream_t stream) {
  const int64_t wanted = ceil_div<int64_t>(call.tasks(Warp::kLanes), gpu::kMaxRowWaves);
  const auto blocks = static_cast<uint32_t>(min(wanted, kMostGatherBlocks));
  launch<gather_rows>({dim3(blocks), dim3(kMaxRowThreads)}, device, stream, call);
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream) {
  launch<append_rows>(row_shape(job.rows.count, job.rows.latent_dim, job.rows.rope_dim, device), device, stream,
                      gpu::AppendCall(job));
}

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

void launch_gather(const GatherJob& job, const DeviceInfo& device, cudaStream_t stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

}  // namespace lkv::cuda
