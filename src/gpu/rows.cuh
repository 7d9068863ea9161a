// How threads share out the rows of a cache: a block takes a row at a time, and a lane an octet of one of its segments.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "gpu/octet.cuh"
#include "gpu/row_coding.hpp"
#include "gpu/wave.cuh"

namespace lkv::gpu {

constexpr int kMaxRowWaves = 4;  // of a block

template <class Wave>
constexpr int kWaveValues = Wave::kLanes * kOctet;

template <class Wave>
LKV_SHARED int32_t waves_for(int32_t values) {
  return ceil_div(values, int32_t{kWaveValues<Wave>});
}

// One thread's octet of a row.
struct Place {
  int32_t column;  // in its segment
  int32_t count;   // values from there to the end of the segment; 0 or less past it
  bool rope;

  [[nodiscard]] __device__ __forceinline__ uint8_t* row_in(const Plane& latent, const Plane& rope_plane, int64_t page,
                                                           int64_t offset) const {
    return rope ? rope_plane.row(page, offset) : latent.row(page, offset);
  }

  [[nodiscard]] __device__ __forceinline__ Segment segment_in(Segments segments) const {
    return rope ? segments.rope : segments.latent;
  }

  [[nodiscard]] __device__ __forceinline__ int32_t column_in_row(int32_t latent_width) const {
    return (rope ? latent_width : 0) + column;
  }
};

// Calls work(row, place) in whole waves, so lanes past the end of a segment come too.
template <class Wave, class Work>
__device__ __forceinline__ void for_each_octet(int64_t rows, int32_t latent_dim, int32_t rope_dim, Work work) {
  const int32_t latent_waves = waves_for<Wave>(latent_dim);
  for (int32_t wave = Wave::index(); wave < latent_waves + waves_for<Wave>(rope_dim); wave += Wave::count()) {
    const bool rope = wave >= latent_waves;
    const int32_t column = (wave - (rope ? latent_waves : 0)) * kWaveValues<Wave> + Wave::lane() * kOctet;
    const Place place{column, (rope ? rope_dim : latent_dim) - column, rope};
    for (int64_t row = Wave::block(); row < rows; row += Wave::blocks()) work(row, place);
  }
}

// Zeros past the end of the segment. It waits for the stream's previous kernel, but only once it has the address.
template <class Wave>
__device__ __forceinline__ PlainOctet load_source(const SourceRows& rows, int64_t row, Place place) {
  const uint8_t* from = place.row_in(rows.latent, rows.rope, row / rows.page_size, row % rows.page_size);
  Wave::pdl_wait();
  return place.count > 0 ? PlainOctet::load(from, place.column, rows.type) : PlainOctet{};
}

// The largest bits_of(value) among the `values` that this lane shares with its neighbours.
template <class Wave, class Bits>
__device__ __forceinline__ uint32_t largest_of(const Octet& octet, int values, Bits bits_of) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : octet.value) largest = max(largest, bits_of(value));
#pragma unroll
  for (int step = 1; step < kLargestBlock / kOctet; step *= 2) {
    if (step < values / kOctet) largest = max(largest, Wave::shuffle_xor(largest, step));
  }
  return largest;
}

// The largest finite_magnitude_bits(value, limit) of a whole row, by one wave.
template <class Wave>
__device__ __forceinline__ uint32_t row_peak(const SourceRows& rows, int64_t row, uint32_t limit) {
  uint32_t peak = 0;
  LKV_KEEP_ROLLED
  for (int32_t column = Wave::lane() * kOctet; column < rows.latent_dim + rows.rope_dim; column += kWaveValues<Wave>) {
    const bool rope = column >= rows.latent_dim;
    const PlainOctet stored = load_source<Wave>(rows, row, {column - (rope ? rows.latent_dim : 0), kOctet, rope});
    const auto bits_of = [&](float x) { return finite_magnitude_bits(x, limit); };
    peak = max(peak, largest_of<Wave>(stored.decode<Wave>(rows.type), kOctet, bits_of));
  }
  return Wave::reduce_max(peak);
}

}  // namespace lkv::gpu
