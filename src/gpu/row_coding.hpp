// What the row kernels know of a format and of a cache's pages, and what append's is given.
#pragma once

#include "core/jobs.hpp"
#include "core/schedule/schedule.hpp"
#include "core/views.hpp"

namespace lkv::gpu {

struct RowCoding {
  Segments segments;
  BlockScales blocks;
  int32_t value_tail = 0;

  static RowCoding of(const FormatRow& format) { return {format.segments(), format.blocks, format.value_tail}; }

  // How many values each segment stores.
  [[nodiscard]] LKV_SHARED int32_t latent_width(const CacheView& cache) const { return cache.latent_dim - value_tail; }
  [[nodiscard]] LKV_SHARED int32_t rope_width(const CacheView& cache) const { return cache.rope_dim + value_tail; }
};

// Finds a slot's page and offset, without a 64-bit division in all but the largest caches.
class SlotDivider {
 public:
  struct Place {
    int64_t page;
    int32_t offset;
  };

  explicit SlotDivider(int32_t page_size) : page_size_(page_size), by_page_size_(page_size) {}

  // `slot` is not negative.
  [[nodiscard]] LKV_SHARED Place operator()(int64_t slot) const {
    const int64_t page = slot <= INT32_MAX ? by_page_size_(static_cast<int32_t>(slot)) : slot / page_size_;
    return {page, static_cast<int32_t>(slot - page * page_size_)};
  }

 private:
  int32_t page_size_;
  Divider by_page_size_;
};

struct AppendCall {
  AppendJob job;
  RowCoding coding;
  SlotDivider by_page_size;

  explicit AppendCall(const AppendJob& given)
      : job(given), coding(RowCoding::of(format_row(given.cache.format))), by_page_size(given.cache.page_size) {}
};

}  // namespace lkv::gpu
