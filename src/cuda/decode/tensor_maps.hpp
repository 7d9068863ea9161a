// How TMA brings a cache's rows into shared memory in the 128-byte swizzle. Rows come in groups of eight, and each
// 128-byte line of a group lands as one atom of 1 KB, in which row r keeps its 16-byte chunk c at position c ^ r.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace lkv::cuda {

constexpr int kGroupRows = 8;
constexpr int kLineBytes = 128;
constexpr int kAtomBytes = kGroupRows * kLineBytes;

// The cache's TMA tensor maps. A box is one group of rows.
struct TensorMaps {
  CUtensorMap latent;
  CUtensorMap rope;
  bool usable = false;  // no group of a request's tokens straddles two pages that lie apart
  bool joined = false;  // the first map's box takes the rope part too, which only 16-bit values allow
};

TensorMaps tensor_maps_of(const Problem& problem);

}  // namespace lkv::cuda
