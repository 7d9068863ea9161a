// One checked description of a decode call. Shapes, dtypes and strides are known to be good; the contents of the index
// arrays are not, so whatever reads them here also says whether they are valid.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "core/views.hpp"

namespace lkv {

// These keep a request's token and row numbers within 32 bits.
constexpr int64_t kMaxLength = int64_t{1} << 30;     // tokens of one request, of one page, or of one top-k list
constexpr int64_t kMaxQueryRows = int64_t{1} << 30;  // query tokens times heads in one call; also the batch

// A request's tokens: token t is row t % page_size of the page at table entry first_entry + t / page_size.
struct TokenSpan {
  int64_t first_entry = 0;
  int32_t length = 0;  // 0 where not valid
  bool valid = true;
};

struct TokenRange {
  int32_t begin = 0;
  int32_t end = 0;
};

// A request's query tokens, in the numbering that HeadRows takes. Even a span that is not valid lies within q.
struct QuerySpan {
  int32_t first_token = 0;
  int32_t count = 0;
  bool valid = true;
};

// All the ways to address a cache, as one.
struct PageMap {
  Indices table;             // block_table, kv_indices or the sparse slots. Absent: entry i is page i
  Indices indptr;            // absent: a request has one row of the table
  Indices lengths;           // absent: a request fills its pages
  int64_t entries = 0;       // of one table row (top-k, where sparse); under indptr, of the whole table
  int64_t table_stride = 0;  // entries from one request's row to the next
  int64_t token_stride = 0;  // sparse: entries from one query token's row to the next

  // Not yet compared with the cache's size.
  [[nodiscard]] LKV_SHARED int64_t page(int64_t entry) const { return table ? table[entry] : entry; }
};

struct Problem {
  CacheView cache;
  PageMap map;
  HeadRows q_latent;
  HeadRows q_rope;
  HeadRows out;
  HeadRows lse;                // base is null where it is not wanted
  Indices qo_indptr;           // query tokens that it gives to no request are padding, with nothing to attend
  Indices visible;             // where sparse, the length of each query token's list
  int64_t visible_stride = 0;  // entries from one request to the next; 0 under qo_indptr
  const float* sink = nullptr;
  Factor q_scale;
  float sm_scale = 0;
  int32_t batch = 0;
  int32_t heads = 0;
  int32_t q_len = 0;     // of every request; under qo_indptr only an estimate of the longest, to choose a kernel by
  int32_t q_tokens = 0;  // of the whole batch
  Scalar q_type = Scalar::kBf16;
  Scalar out_type = Scalar::kBf16;
  bool causal = true;   // never where sparse
  bool sparse = false;  // each query token has its own row of slots in map.table. Never with qo_indptr or a window
  bool batch_invariant = false;
  bool lse_without_sink = false;  // only where there is a sink
  bool may_be_ragged = false;     // under qo_indptr, unless max_q_len says that all requests have as many query tokens
  int32_t window = 0;             // 0: none

  // A job is what has one list of tokens: a request or, in a sparse call, a query token.
  [[nodiscard]] LKV_SHARED int32_t jobs() const { return sparse ? q_tokens : batch; }

  // Dense calls only. A caller that knows lengths and indptr to be int32 saves instructions by saying so.
  template <bool MayBeWide = true>
  [[nodiscard]] LKV_SHARED TokenSpan tokens_of(int32_t request) const {
    int64_t first = request * map.table_stride;
    int64_t pages = map.entries;
    const int64_t given = map.lengths ? map.lengths.at<MayBeWide>(request) : 0;
    if (map.indptr) {
      first = map.indptr.at<MayBeWide>(request);
      const int64_t last = map.indptr.at<MayBeWide>(request + 1);
      if (first < 0 || last < first || last > map.entries) return {0, 0, false};
      pages = last - first;
    }
    const int64_t capacity = min(pages, kMaxLength + 1) * cache.page_size;
    const int64_t length = map.lengths ? given : capacity;
    if (length < 0 || length > capacity || length > kMaxLength) return {0, 0, false};
    return {first, static_cast<int32_t>(length), true};
  }

  [[nodiscard]] LKV_SHARED QuerySpan queries_of(int32_t request) const {
    if (!qo_indptr) return {0, q_len, true};
    return queries_between(qo_indptr[request], qo_indptr[request + 1]);
  }

  // From two neighbouring entries of qo_indptr.
  template <class Entry>
  [[nodiscard]] LKV_SHARED QuerySpan queries_between(Entry first, Entry last) const {
    const auto begin = static_cast<int32_t>(clamp<Entry>(first, 0, q_tokens));
    const auto end = static_cast<int32_t>(clamp<Entry>(last, begin, q_tokens));
    return {begin, end - begin, begin == first && end == last};
  }

  // How many of a request's `length` tokens its i-th query token sees; negative where `visible` is outside 0..length.
  [[nodiscard]] LKV_SHARED int32_t seen_by(int32_t request, QuerySpan queries, int32_t i, int32_t length) const {
    if (visible) {
      const int64_t seen = visible[request * visible_stride + queries.first_token + i];
      return seen < 0 || seen > length ? -1 : static_cast<int32_t>(seen);
    }
    return causal ? max(length - (queries.count - 1 - i), 0) : length;
  }

  // The first token that a query token attends, if it sees those before `seen`.
  [[nodiscard]] LKV_SHARED int32_t window_start(int32_t seen) const { return window == 0 ? 0 : max(seen - window, 0); }

  // From the first token that any of a request's query tokens begin..end - 1 attends, to just past the last.
  [[nodiscard]] LKV_SHARED TokenRange attended_by(int32_t request, QuerySpan queries, int32_t begin, int32_t end,
                                                  int32_t length) const {
    TokenRange range{length, 0};
    if (!visible && begin < end) {
      return {window_start(seen_by(request, queries, begin, length)), seen_by(request, queries, end - 1, length)};
    }
    LKV_KEEP_ROLLED
    for (int32_t i = begin; i < end; ++i) {
      const int32_t seen = seen_by(request, queries, i, length);
      if (seen > 0) range = {min(range.begin, window_start(seen)), max(range.end, seen)};
    }
    return range.end == 0 ? TokenRange{} : range;
  }
};

}  // namespace lkv
