// A value warp's group of rows in a stage, and how rows are copied there.
//
// Every 128 bytes of the rows fill an atom. The latent part's atoms end where the rope part's begins, so 16-bit values
// land in their places, and quantized codes can be widened from the group's start without overwriting any that are
// still to be read.
#pragma once

#include "cuda/decode/hopper_wide/layout.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::wide {

constexpr uint32_t kAllRows = (1U << kGroupRows) - 1;
constexpr uint32_t kRopeLanding = kRopeSlab * kAtomBytes;
template <int Bits>
constexpr uint32_t kLatentLanding = kRopeLanding - kGroupRows * kLatent * Bits / 8;

// A lane widens a quarter of one row. Eight neighbouring lanes then touch each bank once.
__device__ __forceinline__ uint32_t group_row() { return lane() % kGroupRows; }
__device__ __forceinline__ uint32_t quarter() { return lane() / kGroupRows; }

// A part of a row, which may be read only if it is there.
struct Source {
  const uint8_t* bytes = nullptr;
  bool there = false;
};

// The same part of all the group's rows. Each of eight neighbouring lanes knows where one lies.
struct Sources {
  const uint8_t* mine;
  int first_lane;
  uint32_t there;  // a bit for each row

  [[nodiscard]] __device__ Source of(uint32_t row) const {
    const auto* part = bits_as<const uint8_t*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(mine), first_lane + row));
    __builtin_assume(__isGlobal(part));
    return {part, (there >> row & 1) != 0};
  }
};

// Eight lanes start copying Bytes of a row, a line at a time. What is not there becomes zeros: it still enters the
// products.
template <int Bytes>
__device__ __forceinline__ void copy_part(uint32_t to, uint32_t row, const Source& source) {
  const uint32_t chunk = lane() % 8;
  if (16 * chunk >= Bytes) return;
#pragma unroll
  for (int line = 0; line * kLineBytes < Bytes; ++line) {
    ptx::copy_async_or_zero(to + octet_offset(row, chunk) + line * kAtomBytes,
                            source.bytes + 16 * chunk + line * kLineBytes, source.there);
  }
}

// All shuffles come first, since they would queue behind the copies.
template <int LatentBits, int RopeBits>
__device__ __forceinline__ void copy_rows(uint32_t group, const Sources& latent, Sources rope, bool has_rope) {
  if (!has_rope) rope.there = 0;
  const uint32_t rows[2] = {lane() / 8, lane() / 8 + 4};
  const Source latents[2] = {latent.of(rows[0]), latent.of(rows[1])};
  const Source ropes[2] = {rope.of(rows[0]), rope.of(rows[1])};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    copy_part<kLatent * LatentBits / 8>(group + kLatentLanding<LatentBits>, rows[i], latents[i]);
    copy_part<kSlabColumns * RopeBits / 8>(group + kRopeLanding, rows[i], ropes[i]);
  }
}

}  // namespace lkv::cuda::wide
