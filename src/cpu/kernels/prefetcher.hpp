// Fetches the next tile while a kernel works on this one.
#pragma once

#include "cpu/routines.hpp"

namespace lkv::cpu {

// Whole cache lines.
struct LineSpan {
  uintptr_t begin;
  uintptr_t end;
};

// A core can wait on only a dozen or two lines at once, and stalls at the next. So kernels fetch a few lines at a time
// from their inner loops, which also keeps memory busy throughout.
class Prefetcher {
 public:
  LKV_SHARED Prefetcher(const LineSpan* spans, int count) : next_(spans), last_(spans + count) {}

  LKV_SHARED void fetch_line() {
    if (__builtin_expect(span_.begin == span_.end, 0) && !take_span()) return;
    fetch(span_.begin);
    span_.begin += kCacheLine;
  }

  // Sets the pace at which this many calls of `step` fetch everything.
  LKV_SHARED void spread_over(int64_t steps) {
    uintptr_t bytes = 0;
    for (const LineSpan* span = next_; span != last_; ++span) bytes += span->end - span->begin;
    step_bytes_ = ceil_div<uintptr_t>(bytes / kCacheLine, steps) * kCacheLine;
  }

  LKV_SHARED void step() {
    for (uintptr_t left = step_bytes_; left > 0 && (span_.begin != span_.end || take_span());) {
      const uintptr_t end = min(span_.begin + left, span_.end);
      for (uintptr_t line = span_.begin; line != end; line += kCacheLine) fetch(line);
      left -= end - span_.begin;
      span_.begin = end;
    }
  }

 private:
  LKV_SHARED static void fetch(uintptr_t line) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(performance-no-int-to-ptr)
  }

  LKV_SHARED bool take_span() {
    if (next_ == last_) return false;
    span_ = *next_++;
    return true;
  }

  LineSpan span_{0, 0};
  const LineSpan* next_;
  const LineSpan* last_;
  uintptr_t step_bytes_ = 0;
};

}  // namespace lkv::cpu
