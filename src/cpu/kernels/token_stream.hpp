// Finds a task's tokens in the cache, a tile at a time.
#pragma once

#include "cpu/kernels/prefetcher.hpp"

namespace lkv::cpu {

template <int Tile>
struct TileTokens {
  CacheRow rows[Tile];
  LineSpan spans[3 * Tile];  // the memory that the rows lie in
  int count;
  int span_count;
};

template <int Tile>
class TokenStream {
 public:
  // Tokens [begin, end) of those that start at a table entry.
  LKV_SHARED TokenStream(const Problem& problem, int64_t first_entry, int32_t begin, int32_t end)
      : problem_(problem), first_entry_(first_entry), token_(begin), end_(end) {
    const CacheView& cache = problem_.cache;
    const FormatRow& format = format_row(cache.format);
    const Widths stored = format.stored(cache.widths());
    const bool scales_come_first = format.blocks.place == ScalePlace::kAfterLatent;
    add_part(cache.latent, format.latent.code_bytes(stored.latent));
    if (scales_come_first) add_part(cache.scales, format.scale_bytes(cache.widths()));
    add_part(cache.rope, format.rope.code_bytes(stored.rope));
    if (!scales_come_first) add_part(cache.scales, format.scale_bytes(cache.widths()));
  }

  // Lists the next tokens. Only the last tile is short.
  LKV_SHARED void next(TileTokens<Tile>& tile) {
    const int32_t page_size = problem_.cache.page_size;
    tile.count = tile.span_count = 0;
    while (tile.count < Tile && token_ < end_) {
      if (problem_.sparse) {
        const int64_t slot = problem_.map.table[first_entry_ + token_++];
        if (slot >= 0) add_rows(tile, slot / page_size, slot % page_size, 1);
      } else {
        const int32_t offset = token_ % page_size;
        const int count = min(min(Tile - tile.count, end_ - token_), page_size - offset);
        add_rows(tile, problem_.map.page(first_entry_ + token_ / page_size), offset, count);
        token_ += count;
      }
    }
  }

 private:
  // Consecutive bytes of every row.
  struct Part {
    Plane plane;
    int64_t bytes;
  };

  LKV_SHARED void add_part(const Plane& plane, int64_t bytes) {
    if (bytes == 0) return;
    Part& last = parts_[max(part_count_ - 1, 0)];
    if (part_count_ > 0 && last.plane.base + last.bytes == plane.base && last.plane.row_stride == plane.row_stride) {
      last.bytes += bytes;
    } else {
      parts_[part_count_++] = {plane, bytes};
    }
  }

  LKV_SHARED void add_rows(TileTokens<Tile>& tile, int64_t page, int64_t offset, int count) const {
    const CacheView cache = problem_.cache;
    CacheRow* rows = tile.rows + tile.count;
    for (int i = 0; i < count; ++i) rows[i] = row_at(cache, page, offset + i);
    tile.count += count;
    for (int part = 0; part < part_count_; ++part) {
      const auto& [plane, bytes] = parts_[part];
      const bool packed = plane.row_stride >= 0 && plane.row_stride < bytes + kCacheLine;
      const int rows_a_span = packed ? count : 1;
      for (int i = 0; i < count; i += rows_a_span) {
        const auto begin = reinterpret_cast<uintptr_t>(plane.row(page, offset + i));
        const uintptr_t end = begin + (rows_a_span - 1) * plane.row_stride + bytes;
        tile.spans[tile.span_count++] = {begin / kCacheLine * kCacheLine,
                                         ceil_div<uintptr_t>(end, kCacheLine) * kCacheLine};
      }
    }
  }

  const Problem& problem_;
  int64_t first_entry_;
  int32_t token_;
  int32_t end_;
  Part parts_[3] = {};
  int part_count_ = 0;
};

}  // namespace lkv::cpu
