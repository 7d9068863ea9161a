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

__device__ __forceinline__ void write_e4m3(const Octet& scaled, Target to, Place place) {
  const Packet<2> codes = scaled.pack<8>([](float x, float y) { return ptx::e4m3x2_from_floats(x, y); });
  store_packet(to.values + place.column, codes, place.count);
}

__device__ __forceinline__ void write_block_fp8(const Octet& octet, Target to, Place place) {
  const float scale = ds_mla_scale(largest_of<kDsBlock>(octet, [](float x) { return finite_magnitude_bits(x); }));
  if (!to.wanted) return;
  const float inverse = ptx::rcp(scale);  // exact, for a power of two
  write_e4m3(Octet::of([&](int i) { return octet.value[i] * inverse; }), to, place);
  if (place.column % kDsBlock == 0) {
    store_packet(to.scales + sizeof(float) * (place.column / kDsBlock), bits_as<Packet<1>>(scale));
  }
}

__device__ __forceinline__ void write_mxfp4(const Octet& octet, Target to, Place place, int32_t latent_dim) {
  const uint8_t scale = mxfp4_scale(largest_of<kMxBlock>(octet, [](float x) { return magnitude_bits(x); }));
  if (!to.wanted) return;
  const auto encode_pair = [&](float x, float y) { return to_mxfp4(x, scale) | uint32_t{to_mxfp4(y, scale)} << 4; };
  store_packet(to.values + place.column / 2, octet.pack<4>(encode_pair));
  if (place.column % kMxBlock == 0) to.scales[place.mx_block(latent_dim)] = scale;
}

__global__ __launch_bounds__(32 * kMaxRowWarps) void append_rows(const __grid_constant__ AppendJob job) {
  const CacheView& cache = job.cache;
  ptx::launch_dependents();
  for_each_octet(job.rows.count, cache.latent_dim, cache.rope_dim, [&](int64_t row, Place place) {
    const PlainOctet source = load_source(job.rows, row, place);
    const int64_t slot = job.slots ? job.slots[row] : row;
    // The shuffle keeps this load beside the other two. Left alone, it would start only once the slot has come.
    float tensor_scale = __shfl_sync(~0U, cache.tensor_scale.get(), 0);
    if (slot < 0 || slot >= cache.slots()) return;
    if (job.must_fit && !fp8_scale_fits(row_peak(job.rows, row, kLeastNanBits), tensor_scale)) tensor_scale = NAN;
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
    } else if (to.wanted && coding == Coding::kTensorFp8) {
      write_e4m3(Octet::of([&](int i) { return octet.value[i] / tensor_scale; }), to, place);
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
