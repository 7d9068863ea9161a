// The kernels that write and read whole rows of a cache.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "gpu/append.cuh"
#include "gpu/dequantize.cuh"
#include "gpu/gather.cuh"

namespace lkv::cuda {
namespace {

__global__ __launch_bounds__(kMaxRowThreads) void append_rows(const __grid_constant__ AppendJob job,
                                                              gpu::RowCoding coding) {
  gpu::append<Warp>(job, coding);
}

__global__ __launch_bounds__(kMaxRowThreads) void dequantize_rows(const __grid_constant__ DequantizeJob job,
                                                                  gpu::RowCoding coding) {
  gpu::dequantize<Warp>(job, coding);
}

__global__ __launch_bounds__(kMaxRowThreads) void gather_rows(const __grid_constant__ GatherJob job,
                                                              gpu::RowCoding coding) {
  gpu::gather<Warp>(job, coding);
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<append_rows>(row_shape(job.rows.count, cache.latent_dim, cache.rope_dim, device), device, stream, job,
                      gpu::RowCoding::of(format_row(cache.format)));
}

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<dequantize_rows>(row_shape(cache.slots(), cache.latent_dim, cache.rope_dim, device), device, stream, job,
                          gpu::RowCoding::of(format_row(cache.format)));
}

void launch_gather(const GatherJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<gather_rows>(row_shape(job.count, cache.latent_dim, cache.rope_dim, device), device, stream, job,
                      gpu::RowCoding::of(format_row(cache.format)));
}

}  // namespace lkv::cuda
