// Quantizes rows and scatters them into a cache. A decode step appends few rows, so the time is latency: a row, its
// slot and the scale are all loaded at once, and the store is the only other access.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/rows.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {
namespace {

struct Target {
  uint8_t* values;
  uint8_t* scales;
  bool wanted;  // other lanes only take part in the shuffles
};

__device__ __forceinline__ void write_fp8(const Octet& octet, float scale, Target to, Place place) {
  if (to.wanted)
    store_packet(to.values + place.column, pack<8>([&](int i) { return to_fp8(octet.value[i], scale); }), place.count);
}

__device__ __forceinline__ void write_block_fp8(const Octet& octet, Target to, Place place) {
  const float scale = ds_mla_scale(largest_of<kDsBlock>(octet, [](float x) { return finite_magnitude_bits(x); }));
  write_fp8(octet, scale, to, place);
  if (to.wanted && place.column % kDsBlock == 0) {
    store_packet(to.scales + sizeof(float) * (place.column / kDsBlock), bits_as<Packet<1>>(scale));
  }
}

__device__ __forceinline__ void write_mxfp4(const Octet& octet, Target to, Place place, int32_t latent_dim) {
  const uint8_t scale = mxfp4_scale(largest_of<kMxBlock>(octet, [](float x) { return magnitude_bits(x); }));
  if (!to.wanted) return;
  store_packet(to.values + place.column / 2, pack<4>([&](int i) { return to_mxfp4(octet.value[i], scale); }));
  if (place.column % kMxBlock == 0) to.scales[place.mx_block(latent_dim)] = scale;
}

__global__ __launch_bounds__(32 * kMaxRowWarps) void append_rows(const __grid_constant__ AppendJob job) {
  const CacheView& cache = job.cache;
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  const float tensor_scale = cache.tensor_scale.get();

  for_each_octet(job.rows.count, cache.latent_dim, cache.rope_dim, [&](int64_t row, Place place) {
    const PlainOctet source = load_source(job.rows, row, place);
    const int64_t slot = job.slots ? job.slots[row] : row;
    if (slot < 0 || slot >= cache.slots()) return;
    const int64_t page = slot / cache.page_size;
    const int64_t offset = slot % cache.page_size;
    const Target to{place.row_in(cache.latent, cache.rope, page, offset), cache.scales.row(page, offset),
                    place.count > 0};

    const Octet octet = source.decode(job.rows.type);
    const Coding coding = place.coding(cache.format);
    if (coding == Coding::kMxfp4) {
      write_mxfp4(octet, to, place, cache.latent_dim);
    } else if (coding == Coding::kBlockFp8) {
      write_block_fp8(octet, to, place);
    } else if (coding == Coding::kTensorFp8) {
      write_fp8(octet, tensor_scale, to, place);
    } else if (to.wanted) {
      const Scalar type = plain_type(cache.format);
      const PlainOctet plain = type == job.rows.type ? source : PlainOctet::encode(octet, type);
      plain.store(to.values, place.column, type, place.count);
    }
  });
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream) {
  if (job.rows.count == 0) return;
  launch<append_rows>(row_shape(job.rows.count, job.cache.latent_dim, job.cache.rope_dim, device), device, stream, job);
}

}  // namespace lkv::cuda
