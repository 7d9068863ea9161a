// A row's three parts in shared memory, for a RowReader.
#pragma once

#include "cuda/decode/pipeline.cuh"

namespace lkv::cuda {

struct StagedRow {
  using Address = uint32_t;
  static constexpr bool kMayBeUnaligned = false;

  Address latent;
  Address rope;
  Address scales;

  // A kernel reads a rope part that the row lacks only over e2m1 codes, all of which are finite.
  [[nodiscard]] __device__ Address padding() const { return latent; }

  __device__ static uint32_t load_byte(Address from) { return ptx::load_shared<uint8_t>(from); }
  template <int Words>
  __device__ static void load_words(uint32_t* to, Address from) {
    cuda::load_words(*reinterpret_cast<uint32_t (*)[Words]>(to), from);
  }
};

}  // namespace lkv::cuda
