// A row's three parts in shared memory, for a RowReader.
#pragma once

#include "cuda/decode/pipeline.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

// The scales may have stayed in global memory.
template <class ScalesAddress>
struct StagedCodes {
  using Address = uint32_t;
  static constexpr bool kMayBeUnaligned = false;

  Address latent;
  Address rope;
  ScalesAddress scales;

  // A kernel fetches a rope part that the row lacks only over e2m1 codes, all of which are finite.
  [[nodiscard]] __device__ Address padding() const { return latent; }

  __device__ static uint32_t load_byte(Address from) { return ptx::load_shared<uint8_t>(from); }
  __device__ static uint32_t load_byte(const uint8_t* from) { return ptx::load_byte(from); }
  template <int Words>
  __device__ static void load_words(uint32_t* to, Address from) {
    cuda::load_words(*reinterpret_cast<uint32_t (*)[Words]>(to), from);
  }
};

using StagedRow = StagedCodes<uint32_t>;

}  // namespace lkv::cuda
