// How copies bring rows from the cache into the ring in shared memory, and where the rows lie there. The host
// works that out for each call.
#pragma once

#include "core/schedule/schedule.hpp"
#include "cuda/decode/tensor_maps.hpp"

namespace lkv::cuda::narrow {

constexpr int kWarpTokens = 16;  // of a tile, in each warp of a score warpgroup

struct RowCopy {
  int32_t latent_bytes = 0;   // of a row's latent part, and of its rope part too if `joined`
  int32_t latent_stride = 0;  // in the ring. If it exceeds latent_bytes, rows lie in pairs, with padding after each
  int32_t rope_offset = 0;    // of the first row's rope part, from the start of the ring
  int32_t rope_stride = 0;
  int32_t row_bytes = 0;
  int32_t ring_rows = 0;
  int32_t run_limit = 0;     // rows that are contiguous in the cache: a page, or a tile of one-token pages in order
  int32_t run_tokens = 0;    // rows that are contiguous in the ring, a power of two
  uint32_t quad_rows = 0;    // a nibble for each quad of a score warp: which of eight rows it takes
  bool joined = false;       // a row's rope part follows its latent part, so one copy takes both
  bool runs = false;         // a page's rows lie back to back, so one copy takes a run of several
  bool rereads = false;      // many query tokens of a sparse call list the same rows, so those should stay in L2
  bool whole_tiles = false;  // a full tile lies in one page, and its scales can be read by words

  [[nodiscard]] LKV_SHARED int32_t latent_offset(int32_t row) const {
    return (row & ~1) * latent_stride + (row & 1) * latent_bytes;
  }
};

// Assigns rows to quads (groups of four lanes) so as to avoid bank conflicts. In the score product, two neighbouring
// quads load together, so their rows should start 64 bytes apart in the banks. In the value product, the rows of every
// second quad are loaded together, and should start 32 bytes apart.
inline uint32_t quad_rows(int32_t row_stride) {
  if (row_stride % 32 != 0) return 0x37156240;
  return row_stride % 64 != 0 ? 0x53427160 : 0x67542310;
}

// For swizzled rows, whose runs are the boxes of the tensor maps. T is the kernel's Traits.
template <class T>
RowCopy row_copy(const Problem& problem, const TensorMaps& maps) {
  RowCopy copy;
  copy.runs = maps.usable;
  copy.whole_tiles = copy.runs && problem.cache.page_size % kTileTokens == 0;
  copy.row_bytes = problem.cache.rope_dim > 0 ? T::kRowBytes : T::kLatentBytes;
  // Having a third tile in flight pays where rows are copied one by one, or where a tile is slow to multiply. Otherwise
  // its copies only delay those of the first two.
  copy.ring_rows = T::kWraps && copy.runs && T::kRows == 16 ? 2 * kTileTokens : T::kRingRows;
  copy.quad_rows = 0x76543210;
  return copy;
}

struct NoMaps {};

// For rows of codes.
template <class T>
RowCopy row_copy(const Problem& problem, NoMaps /*maps*/) {
  static_assert(!T::kWraps, "a run must not wrap around the ring");
  const CacheView& cache = problem.cache;
  const int32_t rope_bytes = cache.rope_dim * T::Rope::kBits / 8;
  RowCopy copy;
  copy.row_bytes = T::kLatentBytes + rope_bytes;
  copy.joined = rope_bytes == 0 || cache.rope.follows(cache.latent, T::kLatentBytes);
  copy.latent_bytes = copy.latent_stride = copy.joined ? copy.row_bytes : T::kLatentBytes;
  copy.rope_stride = copy.joined ? copy.row_bytes : rope_bytes;
  if (rope_bytes > 0) copy.rope_offset = T::kLatentBytes * (copy.joined ? 1 : T::kRingRows);

  const bool in_order = cache.page_size > 1 ? cache.page_size % 2 == 0 : !problem.map.table;
  copy.runs = !problem.sparse && in_order && cache.latent.row_stride == copy.latent_bytes &&
              (copy.joined || cache.rope.row_stride == copy.rope_stride);
  copy.rereads = problem.sparse && problem.q_tokens > 256;
  copy.run_limit = cache.page_size > 1 ? cache.page_size : kTileTokens;
  copy.whole_tiles = copy.runs && cache.page_size % kTileTokens == 0 && cache.pages > 0;
  if constexpr (T::kMxScales) copy.whole_tiles &= T::Scales::pairs_are_aligned(cache);

  copy.ring_rows = T::kRingRows;
  copy.run_tokens = kTileTokens;
  // fp8 rows without a rope part would all start in the same bank. Those conflicts cost more than the slower TMA copies
  // that padding causes.
  if (T::Latent::kBits == 8 && copy.row_bytes % 128 == 0) {
    copy.latent_stride += 16;
    copy.run_tokens = 2;
  }
  copy.quad_rows = quad_rows(copy.latent_stride);
  return copy;
}

}  // namespace lkv::cuda::narrow
