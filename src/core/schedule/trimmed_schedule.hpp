// A schedule whose jobs have only the tokens that they attend: those of a window, or the live entries of a sparse
// call's lists. With a second cache, a job's tiles are those of its first list and then those of its second.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "core/schedule/schedule.hpp"

namespace lkv {

// The tokens of a work item that lie in one cache.
struct Stretch {
  Job job;  // as that cache's own problem has it
  TokenRange tokens;

  [[nodiscard]] LKV_SHARED bool empty() const { return tokens.begin >= tokens.end; }
};

LKV_SHARED int32_t whole_tiles(int32_t tokens) { return ceil_div(tokens, int32_t{kTileTokens}) * kTileTokens; }

// The problem that a TrimmedSchedule goes with: its lists are as long as both caches' together.
inline Problem with_joined_lists(Problem problem, const DecodeJob& job) {
  if (job.extra) {
    problem.map.entries = whole_tiles(static_cast<int32_t>(job.problem.map.entries)) + job.extra->map.entries;
  }
  return problem;
}

class TrimmedSchedule : public Schedule {
 public:
  TrimmedSchedule() = default;
  TrimmedSchedule(const Schedule& untrimmed, const DecodeJob& job)
      : Schedule(untrimmed), first_(job.problem), second_(job.extra ? Lists(*job.extra) : Lists()) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): callers are templates, since a GPU has no vtable
  [[nodiscard]] LKV_SHARED Job job(const Problem& problem, int32_t index) const {
    Job job = problem.sparse ? sparse_job(problem, index) : Schedule::job(problem, index);
    if (problem.sparse) {
      const int32_t first = first_.length(job);
      const int32_t second = second_.length(job);
      job.valid = first >= 0 && second >= 0;
      job.length = second > 0 ? whole_tiles(first) + second : first;
      if (!job.valid) job.length = 0;
    } else if (problem.window != 0) {
      const TokenRange window = window_of(problem, job);
      job.length = window.end - window.begin;
    }
    return job;
  }

  // Of a sparse job's first list.
  [[nodiscard]] LKV_SHARED int32_t first_length(const Job& job) const { return first_.length(job); }

  [[nodiscard]] LKV_SHARED Stretch first_stretch(const Problem& problem, const WorkItem& item) const {
    if (problem.sparse) return first_.stretch(item, 0);
    if (problem.window == 0) return {item.job, tokens_of(item, 0, item.job.length)};
    const Job whole = Schedule::job(problem, item.job_index);
    const TokenRange window = window_of(problem, whole);
    return {whole, tokens_of(item, window.begin, window.end)};
  }

  [[nodiscard]] LKV_SHARED Stretch second_stretch(const WorkItem& item) const {
    return second_.entries == 0 ? Stretch{} : second_.stretch(item, -whole_tiles(first_.length(item.job)));
  }

 private:
  // The lists of one cache.
  struct Lists {
    Indices lengths;
    int64_t lengths_stride = 0;
    int64_t request_stride = 0;
    int64_t token_stride = 0;
    int32_t entries = 0;

    constexpr Lists() = default;
    explicit Lists(const Problem& problem) {
      if (!problem.sparse) return;
      lengths = problem.visible;
      lengths_stride = problem.visible_stride;
      request_stride = problem.map.table_stride;
      token_stride = problem.map.token_stride;
      entries = static_cast<int32_t>(problem.map.entries);
    }

    // Negative where it is not valid.
    [[nodiscard]] LKV_SHARED int32_t length(const Job& job) const {
      if (!lengths) return entries;
      const int64_t given = lengths[job.request * lengths_stride + job.queries.first_token];
      return given < 0 || given > entries ? -1 : static_cast<int32_t>(given);
    }

    [[nodiscard]] LKV_SHARED Stretch stretch(const WorkItem& item, int32_t origin) const {
      Job job = item.job;
      job.first_entry = job.request * request_stride + job.queries.first_token * token_stride;
      job.length = length(job);
      return {job, tokens_of(item, origin, job.length)};
    }
  };

  LKV_SHARED static TokenRange window_of(const Problem& problem, const Job& job) {
    return problem.attended_by(job.request, job.queries, 0, job.queries.count, job.length);
  }

  // `origin` is the token at which the job's tiles start.
  LKV_SHARED static TokenRange tokens_of(const WorkItem& item, int32_t origin, int32_t end) {
    return {max(origin + item.first_tile * kTileTokens, 0), min(origin + item.end_tile * kTileTokens, end)};
  }

  Lists first_;
  Lists second_;
};

}  // namespace lkv
