// Copying a group of rows into a stage with cp.async: the path for queries, and for tokens that no TMA box covers.
#pragma once

#include "cuda/decode/hopper_wide/tiles.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::wide {

constexpr uint32_t kAllRows = (1U << kGroupRows) - 1;

// One row's latent part, rope part or scales in global memory. It may be read only if the row is present.
struct Source {
  const uint8_t* bytes = nullptr;
  bool present = false;
};

// That part of all rows of a group. Lane first_lane + r holds the pointer for row r.
struct Sources {
  const uint8_t* mine;
  int first_lane;
  uint32_t present;  // a bit for each row

  [[nodiscard]] __device__ Source of(uint32_t row) const {
    const auto* part = bits_as<const uint8_t*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(mine), first_lane + row));
    __builtin_assume(__isGlobal(part));
    return {part, (present >> row & 1) != 0};
  }
};

// Eight lanes start copying Bytes of a row, one 128-byte line at a time. An absent row is filled with zeros, because it
// still enters the products, where a stale NaN would survive a weight of zero.
template <int Bytes>
__device__ __forceinline__ void copy_part(StageTile to, uint32_t row, const Source& source) {
  const uint32_t chunk = lane() % 8;
  if (16 * chunk >= Bytes) return;
#pragma unroll
  for (int line = 0; line * kLineBytes < Bytes; ++line) {
    ptx::copy_async_or_zero(to.from(Octet{row, chunk}).at(Slab{line}), source.bytes + 16 * chunk + line * kLineBytes,
                            source.present);
  }
}

// All shuffles are issued before the first copy, since they would otherwise queue behind the copies.
template <int LatentBits, int RopeBits>
__device__ __forceinline__ void copy_rows(StageTile group, const Sources& latent, Sources rope, bool has_rope) {
  if (!has_rope) rope.present = 0;
  const uint32_t rows[2] = {lane() / 8, lane() / 8 + 4};
  const Source latents[2] = {latent.of(rows[0]), latent.of(rows[1])};
  const Source ropes[2] = {rope.of(rows[0]), rope.of(rows[1])};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    copy_part<kLatent * LatentBits / 8>(Landing<LatentBits>::latent(group), rows[i], latents[i]);
    copy_part<kSlabColumns * RopeBits / 8>(Landing<RopeBits>::rope(group), rows[i], ropes[i]);
  }
}

}  // namespace lkv::cuda::wide
