// How rows get from the cache into the ring of stages, and where they lie there. The host works that out for each call.
#pragma once

#include "core/schedule/schedule.hpp"

namespace lkv::cuda::narrow {

constexpr int kWarpTokens = 16;  // of a tile, in each warp of a score warpgroup

struct RowCopy {
  int32_t latent_bytes = 0;   // that one row's first copy takes
  int32_t latent_stride = 0;  // in the ring. If it is larger, rows lie in pairs, and the gap follows each pair
  int32_t rope_offset = 0;
  int32_t rope_stride = 0;
  int32_t row_bytes = 0;
  int32_t ring_rows = 0;
  int32_t run_limit = 0;     // the rows that follow one at offset 0. Pages of one token that are in order count as one
  int32_t run_tokens = 0;    // a power of two: so many lie together in the ring
  uint32_t quad_rows = 0;    // a nibble for each quad of a score warp: which of eight rows it takes
  bool joined = false;       // a row's rope part follows its latent part, so one copy takes both
  bool runs = false;         // a page's rows lie back to back, so one copy takes several
  bool whole_tiles = false;  // a full tile lies in one page, and its scales can be read by words

  [[nodiscard]] LKV_SHARED int32_t latent_offset(int32_t row) const {
    return (row & ~1) * latent_stride + (row & 1) * latent_bytes;
  }
};

// Two quads load together, so their rows should start 64 bytes apart in the banks. So do every second quad's in the
// value product, where they should start 32 bytes apart.
inline uint32_t quad_rows(int32_t row_stride, bool staggers) {
  if (row_stride % 32 != 0) return 0x37156240;
  return row_stride % 64 != 0 || staggers ? 0x53427160 : 0x67542310;
}

// T is the kernel's Traits.
template <class T>
RowCopy row_copy(const Problem& problem) {
  const CacheView& cache = problem.cache;
  const int32_t rope_bytes = cache.rope_dim * T::Rope::kBits / 8;
  RowCopy copy;
  copy.row_bytes = T::kLatentBytes + rope_bytes;
  copy.joined = rope_bytes == 0 || (cache.rope.base == cache.latent.base + T::kLatentBytes &&
                                    cache.rope.page_stride == cache.latent.page_stride &&
                                    cache.rope.row_stride == cache.latent.row_stride);
  copy.latent_bytes = copy.latent_stride = copy.joined ? copy.row_bytes : T::kLatentBytes;
  copy.rope_stride = copy.joined ? copy.row_bytes : rope_bytes;
  if (rope_bytes > 0) copy.rope_offset = T::kLatentBytes * (copy.joined ? 1 : T::kRingRows);

  const bool in_order = cache.page_size > 1 ? cache.page_size % 2 == 0 : !problem.map.table;
  copy.runs = !problem.sparse && in_order && cache.latent.row_stride == copy.latent_bytes &&
              (copy.joined || cache.rope.row_stride == copy.rope_stride);
  copy.run_limit = cache.page_size > 1 ? cache.page_size : kTileTokens;
  copy.whole_tiles = copy.runs && cache.page_size % kTileTokens == 0 && cache.pages > 0;
  if constexpr (T::kMxScales) copy.whole_tiles &= T::Scales::pairs_are_aligned(cache);

  // A third tile under way pays where rows come one by one, or a tile is slow to multiply. Otherwise it only delays the
  // first two.
  copy.ring_rows = T::kWraps && copy.runs && T::kRows == 16 ? 2 * kTileTokens : T::kRingRows;
  copy.run_tokens = copy.ring_rows % kTileTokens == 0 ? kTileTokens : kWarpTokens;
  // fp8 rows without a rope part would all start in one bank, which costs more than copies that shift them.
  if (T::Latent::kBits == 8 && copy.row_bytes % 128 == 0) {
    copy.latent_stride += 16;
    copy.run_tokens = 2;
  }
  copy.quad_rows = quad_rows(copy.latent_stride, T::kStaggers);
  return copy;
}

}  // namespace lkv::cuda::narrow
