// How threads share out the rows of a cache: a block takes a row at a time, and a warp 256 values of one of its parts.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "cuda/launch.hpp"
#include "cuda/ops/octet.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {

// Enough to fill an SM twice over. Each block loops, so no grid limit bounds a call.
constexpr int kBlocksPerSm = 64;
constexpr int kMaxRowWarps = 4;

enum class Coding : uint8_t { kPlain, kTensorFp8, kBlockFp8, kMxfp4 };

// One thread's octet of a row.
struct Place {
  int32_t column;  // in its part
  int32_t count;   // values from there to the end of the part; 0 or less past it
  bool rope;

  [[nodiscard]] __device__ __forceinline__ uint8_t* row_in(const Plane& latent, const Plane& rope_plane, int64_t page,
                                                           int64_t offset) const {
    return rope ? rope_plane.row(page, offset) : latent.row(page, offset);
  }

  [[nodiscard]] __device__ __forceinline__ Coding coding(Format format) const {
    if (format == Format::kFp8) return Coding::kTensorFp8;
    if (format == Format::kMxfp4 || (format == Format::kMxfp4Rope16 && !rope)) return Coding::kMxfp4;
    return format == Format::kFp8DsMla && !rope ? Coding::kBlockFp8 : Coding::kPlain;
  }

  [[nodiscard]] __device__ __forceinline__ int32_t mx_block(int32_t latent_dim) const {
    return ((rope ? latent_dim : 0) + column) / kMxBlock;
  }
};

// The type of a format's unquantized parts.
__device__ __forceinline__ Scalar plain_type(Format format) {
  if (format == Format::kFp32) return Scalar::kFp32;
  return format == Format::kFp16 ? Scalar::kFp16 : Scalar::kBf16;
}

LKV_SHARED int32_t warps_for(int32_t values) { return ceil_div(values, int32_t{kWarpValues}); }

inline LaunchShape row_shape(int64_t rows, int32_t latent_dim, int32_t rope_dim, const DeviceInfo& device) {
  const auto blocks = static_cast<uint32_t>(smaller(rows, int64_t{kBlocksPerSm} * device.sm_count));
  return {dim3(blocks), dim3(32, smaller(warps_for(latent_dim) + warps_for(rope_dim), kMaxRowWarps))};
}

// Calls work(row, place) in whole warps, so lanes past the end of a part come too.
template <class Work>
__device__ __forceinline__ void for_each_octet(int64_t rows, int32_t latent_dim, int32_t rope_dim, Work work) {
  const int32_t latent_warps = warps_for(latent_dim);
  for (uint32_t warp = threadIdx.y; warp < static_cast<uint32_t>(latent_warps + warps_for(rope_dim));
       warp += blockDim.y) {
    const bool rope = static_cast<int32_t>(warp) >= latent_warps;
    const auto column = static_cast<int32_t>((warp - (rope ? latent_warps : 0)) * kWarpValues + threadIdx.x * kOctet);
    const Place place{column, (rope ? rope_dim : latent_dim) - column, rope};
    for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) work(row, place);
  }
}

// Zeros past the end of the part. It waits for the stream's previous kernel, but only once it has the address.
__device__ __forceinline__ PlainOctet load_source(const SourceRows& rows, int64_t row, Place place) {
  const uint8_t* from = place.row_in(rows.latent, rows.rope, row / rows.page_size, row % rows.page_size);
  ptx::wait_for_previous_kernel();
  return place.count > 0 ? PlainOctet::load(from, place.column, rows.type, place.count) : PlainOctet{};
}

// The largest bits_of(value) among the `Values` that this lane shares with its neighbours.
template <int Values, class Bits>
__device__ __forceinline__ uint32_t largest_of(const Octet& octet, Bits bits_of) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : octet.value) largest = larger(largest, bits_of(value));
#pragma unroll
  for (int step = 1; step < Values / kOctet; step *= 2) largest = larger(largest, __shfl_xor_sync(~0U, largest, step));
  return largest;
}

// The largest finite_magnitude_bits(value, limit) of a whole row, by one warp.
__device__ __forceinline__ uint32_t row_peak(const SourceRows& rows, int64_t row, uint32_t limit) {
  uint32_t peak = 0;
  LKV_KEEP_ROLLED
  for (auto column = static_cast<int32_t>(threadIdx.x * kOctet); column < rows.latent_dim + rows.rope_dim;
       column += kWarpValues) {
    const bool rope = column >= rows.latent_dim;
    const Octet octet = load_source(rows, row, {column - (rope ? rows.latent_dim : 0), kOctet, rope}).decode(rows.type);
    peak = larger(peak, largest_of<kOctet>(octet, [&](float x) { return finite_magnitude_bits(x, limit); }));
  }
  return __reduce_max_sync(~0U, peak);
}

}  // namespace lkv::cuda
