// The kernels that write and read whole rows of a cache.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "gpu/append.cuh"
#include "gpu/gather.cuh"

namespace lkv::cuda {
namespace {

__global__ __launch_bounds__(kMaxRowThreads) void append_rows(const __grid_constant__ AppendJob job,
                                                              gpu::RowCoding coding) {
  gpu::append<Warp>(job, coding);
}

__global__ __launch_bounds__(kMaxRowThreads) void gather_rows(const __grid_constant__ gpu::GatherCall call) {
  gpu::gather<Warp>(call);
}

void launch_gather_rows(const gpu::GatherCall& call, const DeviceInfo& device, cudaStream_t stream) {
  const int64_t wanted = ceil_div<int64_t>(call.tasks(Warp::kLanes), gpu::kMaxRowWaves);
  const auto blocks = static_cast<uint32_t>(min(wanted, int64_t{kBlocksPerSm} * device.sm_count));
  launch<gather_rows>({dim3(blocks), dim3(kMaxRowThreads)}, device, stream, call);
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<append_rows>(row_shape(job.rows.count, cache.latent_dim, cache.rope_dim, device), device, stream, job,
                      gpu::RowCoding::of(format_row(cache.format)));
}

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

void launch_gather(const GatherJob& job, const DeviceInfo& device, cudaStream_t stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

}  // namespace lkv::cuda
