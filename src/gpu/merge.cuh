// `merge`, of a caller's partial results. A block takes a row at a time, and a lane an octet of it.
#pragma once

#include "gpu/merge_arguments.hpp"
#include "gpu/partial.cuh"
#include "gpu/rows.cuh"

namespace lkv::gpu {

struct RowIndex {
  int64_t request;
  int64_t token;
  int64_t head;

  [[nodiscard]] __device__ __forceinline__ uint8_t* in(const HeadRows& rows) const {
    return rows.row(request, token, head);
  }
  [[nodiscard]] __device__ __forceinline__ float& lse(const Partial& part) const {
    return *reinterpret_cast<float*>(in(part.lse));
  }
};

// Adds `count` parts, up to a Batch, whose loads are in flight together. Lane i has the addresses of part i % Batch.
template <class Wave, Scalar Type, int Batch, class Merged>
__device__ __forceinline__ void add_parts(Merged& merged, const uint8_t* lanes_row, const float* lanes_lse, int count,
                                          int32_t column, int32_t width) {
  const float lse = Wave::lane() % Batch < count ? lse_of_part(*lanes_lse) : -INFINITY;
  PlainOctet stored[Batch];
#pragma unroll
  for (int i = 0; i < Batch; ++i) {
    const auto* row = bits_as<const uint8_t*>(Wave::shuffle(bits_as<uint64_t>(lanes_row), i));
    if (i < count) stored[i] = PlainOctet::load(row, column, Type, width - column);
  }
  merged.raise_to(fmaxf(merged.state.row_max, max_over_lanes<Wave>(lse, 1, Batch)));
#pragma unroll
  for (int i = 0; i < Batch; ++i) {
    const float theirs = Wave::shuffle(lse, i);
    if (theirs != -INFINITY) merged.add(theirs, stored[i].template decode<Wave>(Type).value);
  }
}

template <class Wave, Scalar Type, int Batch>
__device__ __forceinline__ void merge_row(const MergeShape& shape, const Partial* parts, const Partial& result,
                                          RowIndex row) {
  uint8_t* out = row.in(result.out);
  int32_t first_column = Wave::index() * kWaveValues<Wave>;
  do {
    const int32_t column = first_column + Wave::lane() * kOctet;
    MergedPacket<Wave, CallersLog<Wave>> merged;
    LKV_KEEP_ROLLED
    for (int64_t first = 0; first < shape.parts; first += Batch) {
      const auto count = static_cast<int>(min<int64_t>(shape.parts - first, Batch));
      const Partial& part = parts[first + min(Wave::lane() % Batch, count - 1)];
      const uint8_t* from = row.in(part.out);
      const float* lse = &row.lse(part);
      Wave::pdl_wait();
      add_parts<Wave, Type, Batch>(merged, from, lse, count, column, shape.width);
    }
    const float normalizer = merged.state.normalizer();
    const Octet values = Octet::of([&](int k) { return merged.values[k] * normalizer; });
    PlainOctet::encode<Wave>(values, Type).store(out, column, Type, shape.width - column);
    if (column == 0 && result.lse.base != nullptr) row.lse(result) = merged.state.lse();
    first_column += Wave::count() * kWaveValues<Wave>;
  } while (first_column < shape.width);
}

template <class Wave, Scalar Type, int Batch>
__device__ __forceinline__ void merge(const MergeShape& shape, const Partial* parts, const Partial& result) {
  for (int64_t row = Wave::block(); row < shape.rows; row += Wave::blocks()) {
    const RowIndex index{row / shape.heads / shape.tokens, row / shape.heads % shape.tokens, row % shape.heads};
    merge_row<Wave, Type, Batch>(shape, parts, result, index);
  }
}

}  // namespace lkv::gpu
