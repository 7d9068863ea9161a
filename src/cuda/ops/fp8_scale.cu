// Finds the fp8 scale of some rows. Until the last step, the result's own four bytes hold the largest magnitude so far.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/rows.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {
namespace {

__global__ __launch_bounds__(32 * kMaxRowWarps) void find_largest(const __grid_constant__ SourceRows rows,
                                                                  uint32_t* largest) {
  uint32_t mine = 0;
  for_each_octet(rows.count, rows.latent_dim, rows.rope_dim, [&](int64_t row, Place place) {
    const Octet octet = load_source(rows, row, place).decode(rows.type);
    mine = larger(mine, largest_of<kOctet>(octet, [](float x) { return finite_magnitude_bits(x); }));
  });
  mine = __reduce_max_sync(~0U, mine);
  if (threadIdx.x == 0) atomicMax(largest, mine);
}

__global__ void largest_to_scale(uint32_t* largest) {
  ptx::wait_for_previous_kernel();
  *largest = bits_as<uint32_t>(fp8_tensor_scale(*largest));
}

}  // namespace

void launch_fp8_scale(const SourceRows& rows, float* scale, const DeviceInfo& device, cudaStream_t stream) {
  auto* largest = reinterpret_cast<uint32_t*>(scale);
  check(cudaMemsetAsync(largest, 0, sizeof(*largest), stream), "zero the scale");
  if (rows.count > 0 && rows.latent_dim + rows.rope_dim > 0) {
    launch<find_largest>(row_shape(rows.count, rows.latent_dim, rows.rope_dim, device), device, stream, rows, largest);
  }
  launch<largest_to_scale>({dim3(1), dim3(1)}, device, stream, largest);
}

}  // namespace lkv::cuda
