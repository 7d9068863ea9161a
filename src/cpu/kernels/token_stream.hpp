// Finds a task's tokens in the cache, a tile ahead of their use, and prefetches them.
#pragma once

#include "cpu/routines.hpp"

namespace lkv::cpu {

struct RowBytes {
  int64_t latent;
  int64_t rope;
  int64_t scales;
};

LKV_SHARED RowBytes row_bytes(const CacheView& cache) {
  const int64_t latent = cache.latent_dim;
  const int64_t rope = cache.rope_dim;
  switch (cache.format) {
    case Format::kFp32:
      return {4 * latent, 4 * rope, 0};
    case Format::kFp8:
      return {latent, rope, 0};
    case Format::kMxfp4:
      return {latent / 2, rope / 2, (latent + rope) / kMxBlock};
    case Format::kMxfp4Rope16:
      return {latent / 2, 2 * rope, latent / kMxBlock};
    case Format::kFp8DsMla:
      return {latent, 2 * rope, 4 * ceil_div<int64_t>(latent, kDsBlock)};
    default:
      return {2 * latent, 2 * rope, 0};
  }
}

// Kernels call fetch_row at an even pace while they work on a tile, so that memory is busy all the time.
class Prefetcher {
 public:
  LKV_SHARED Prefetcher(const CacheRow* rows, int count, RowBytes bytes)
      : next_(rows), end_(rows + count), bytes_(bytes) {}

  LKV_SHARED void fetch_row() {
    if (next_ == end_) return;
    fetch(next_->latent, bytes_.latent);
    fetch(next_->rope, bytes_.rope);
    fetch(next_->scales, bytes_.scales);
    ++next_;
  }

 private:
  LKV_SHARED static void fetch(const uint8_t* bytes, int64_t count) {
    for (int64_t offset = 0; offset < count; offset += kCacheLine) __builtin_prefetch(bytes + offset, 0, 2);
  }

  const CacheRow* next_;
  const CacheRow* end_;
  RowBytes bytes_;
};

class TokenStream {
 public:
  LKV_SHARED explicit TokenStream(const Task& task)
      : problem_(*task.problem), first_entry_(task.unit->tokens.first_entry), token_(task.begin), end_(task.end) {}

  // Lists the next tokens, `most` of them unless they run out, and returns their number.
  LKV_SHARED int next(CacheRow* rows, int most) {
    return problem_.sparse ? next_slots(rows, most) : next_pages(rows, most);
  }

 private:
  LKV_SHARED int next_pages(CacheRow* rows, int most) {
    const CacheView cache = problem_.cache;
    const int count = smaller(most, end_ - token_);
    int64_t entry = first_entry_ + token_ / cache.page_size;
    int32_t offset = token_ % cache.page_size;
    for (int i = 0; i < count; offset = 0) {
      const int64_t page = problem_.map.page(entry++);
      for (; i < count && offset < cache.page_size; ++offset) rows[i++] = row_at(cache, page, offset);
    }
    token_ += count;
    return count;
  }

  LKV_SHARED int next_slots(CacheRow* rows, int most) {
    const CacheView cache = problem_.cache;
    int count = 0;
    for (; count < most && token_ < end_; ++token_) {
      const int64_t slot = problem_.map.table[first_entry_ + token_];
      if (slot >= 0) rows[count++] = row_at(cache, slot / cache.page_size, slot % cache.page_size);
    }
    return count;
  }

  const Problem& problem_;
  int64_t first_entry_;
  int32_t token_;
  int32_t end_;
};

}  // namespace lkv::cpu
