// Expands a whole cache to floats.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/rows.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {
namespace {

__device__ __forceinline__ Octet read_octet(const CacheView& cache, int64_t page, int64_t offset, Place place) {
  const uint8_t* values = place.row_in(cache.latent, cache.rope, page, offset);
  const uint8_t* scales = cache.scales.row(page, offset);
  const Coding coding = place.coding(cache.format);
  if (coding == Coding::kPlain) {
    const Scalar type = plain_type(cache.format);
    return PlainOctet::load(values, place.column, type, place.count).decode(type);
  }
  if (coding == Coding::kMxfp4) {
    const Packet<1> codes = load_packet<1>(values + place.column / 2);
    const uint8_t scale = scales[place.mx_block(cache.latent_dim)];
    return Octet::of([&](int i) { return from_mxfp4(code_at(codes, i), scale); });
  }
  const Packet<2> codes = load_packet<2>(values + place.column, place.count);
  const float scale = coding == Coding::kTensorFp8
                          ? cache.tensor_scale.get()
                          : bits_as<float>(load_packet<1>(scales + sizeof(float) * (place.column / kDsBlock)));
  return Octet::of([&](int i) { return from_fp8(code_at(codes, i), scale); });
}

__global__ __launch_bounds__(32 * kMaxRowWarps) void dequantize_rows(const __grid_constant__ DequantizeJob job) {
  const CacheView& cache = job.cache;
  ptx::wait_for_previous_kernel();
  for_each_octet(cache.slots(), cache.latent_dim, cache.rope_dim, [&](int64_t slot, Place place) {
    if (place.count <= 0) return;
    const int64_t page = slot / cache.page_size;
    const int64_t offset = slot % cache.page_size;
    const PlainOctet floats = PlainOctet::encode(read_octet(cache, page, offset, place), Scalar::kFp32);
    floats.store(job.out.row(page, offset), (place.rope ? cache.latent_dim : 0) + place.column, Scalar::kFp32,
                 place.count);
  });
}

}  // namespace

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const CacheView& cache = job.cache;
  if (cache.slots() == 0) return;
  launch<dequantize_rows>(row_shape(cache.slots(), cache.latent_dim, cache.rope_dim, device), device, stream, job);
}

}  // namespace lkv::cuda
