// Where a job's tokens and query rows lie.
#pragma once

#include <cmath>

#include "gpu/call.hpp"

namespace lkv::gpu {

struct TokenPlace {
  int64_t page = 0;
  int32_t offset = 0;
  bool live = false;  // only a live token may be read
  bool bad = false;   // its index points outside the cache

  // Added to the token's scores: it masks a token that is not there, and turns a request with a bad index into NaN.
  [[nodiscard]] __device__ float bias() const {
    if (live) return 0;
    return bad ? NAN : -INFINITY;
  }
};

// A token's entry in the page table. Making one only starts the load, so that a thread can have several in flight.
class Lookup {
 public:
  Lookup() = default;
  __device__ Lookup(const Call& call, const Job& job, int token) : within_(token < job.length) {
    const int last = min(token, job.length - 1);
    const int entry = call.by_entry_tokens(last);
    offset_ = last - entry * call.entry_tokens;
    const Indices& table = call.problem.map.table;
    const int64_t index = job.first_entry + entry;
    entry_ = bits_as<int2>(index);
    if (!table) return;
    // Extending an int32 here would wait for it.
    const int32_t* words = static_cast<const int32_t*>(table.data) + (index << int{table.wide});
    entry_.x = words[0];
    if (table.wide) entry_.y = words[1];
  }

  [[nodiscard]] __device__ TokenPlace place(const Call& call) const {
    const CacheView& cache = call.problem.cache;
    const Indices& table = call.problem.map.table;
    const int64_t entry = table && !table.wide ? entry_.x : bits_as<int64_t>(entry_);
    TokenPlace place{entry, offset_, within_, false};
    if (call.problem.sparse) {
      place.live &= entry >= 0;
      const int64_t slot = max<int64_t>(entry, 0);
      place.page = slot <= INT32_MAX ? call.by_page_size(static_cast<int32_t>(slot)) : slot / cache.page_size;
      place.offset = static_cast<int32_t>(slot - place.page * cache.page_size);
    }
    place.bad = place.live && static_cast<uint64_t>(place.page) >= static_cast<uint64_t>(cache.pages);
    place.live &= !place.bad;
    return place;
  }

 private:
  int2 entry_;
  int32_t offset_;
  bool within_;
};

// The job has tokens, though this one may lie past them.
__device__ __forceinline__ TokenPlace locate(const Call& call, const Job& job, int token) {
  return Lookup(call, job, token).place(call);
}

// A row of a job's queries: its heads lie side by side, token after token.
struct QueryRow {
  int32_t request;
  int32_t token;
  int32_t head;

  __device__ QueryRow(const Call& call, const Job& job, int row)
      : request(job.request), token(call.schedule.by_heads(row)), head(row - token * call.problem.heads) {
    token += job.queries.first_token;
  }
  __device__ QueryRow(int32_t request, int32_t token, int32_t head) : request(request), token(token), head(head) {}

  [[nodiscard]] __device__ uint8_t* in(const HeadRows& rows) const { return rows.row(request, token, head); }

  // How many of the job's tokens it sees.
  [[nodiscard]] __device__ int seen(const Problem& problem, const Job& job) const {
    if (problem.sparse) return job.length;
    return problem.seen_by(request, job.queries, token - job.queries.first_token, job.length);
  }
};

}  // namespace lkv::gpu
