// The kernels that write and read whole rows of a cache.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "gpu/append.cuh"
#include "gpu/dequantize.cuh"
#include "gpu/gather.cuh"

namespace lkv::cuda {
namespace {

// A gpu::RowCoding for the formats that pass require_known_format.
struct KnownCoding {
  static constexpr bool kMayBeAny = false;

  Segments segments;

  __device__ static int32_t latent_width(const CacheView& cache) { return cache.latent_dim; }
  __device__ static int32_t rope_width(const CacheView& cache) { return cache.rope_dim; }
  __device__ static BlockScales e4m3_blocks() { return {.rule = ScaleRule::kPowerOfTwo, .block = kDsBlock}; }
  __device__ static BlockScales e2m1_blocks() { return {.rule = ScaleRule::kEven, .block = kMxBlock}; }
  __device__ static uint8_t e2m1_code(float value, uint8_t scale) { return to_mxfp4(value, scale); }
};

__global__ __launch_bounds__(kMaxRowThreads) void append_rows(const __grid_constant__ AppendJob job,
                                                              Segments segments) {
  gpu::append<Warp>(job, KnownCoding{segments});
}

__global__ __launch_bounds__(kMaxRowThreads) void dequantize_rows(const __grid_constant__ DequantizeJob job,
                                                                  Segments segments) {
  gpu::dequantize<Warp>(job, KnownCoding{segments});
}

__global__ __launch_bounds__(kMaxRowThreads) void gather_rows(const __grid_constant__ GatherJob job,
                                                              Segments segments) {
  gpu::gather<Warp>(job, KnownCoding{segments});
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<append_rows>(row_shape(job.rows.count, cache.latent_dim, cache.rope_dim, device), device, stream, job,
                      format_row(cache.format).segments());
}

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<dequantize_rows>(row_shape(cache.slots(), cache.latent_dim, cache.rope_dim, device), device, stream, job,
                          format_row(cache.format).segments());
}

void launch_gather(const GatherJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  launch<gather_rows>(row_shape(job.count, cache.latent_dim, cache.rope_dim, device), device, stream, job,
                      format_row(cache.format).segments());
}

}  // namespace lkv::cuda
