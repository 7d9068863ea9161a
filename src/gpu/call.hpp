// What every decode kernel is given.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/schedule/plain_schedule.hpp"
#include "core/schedule/schedule.hpp"
#include "gpu/workspace.hpp"

namespace lkv::gpu {

// The fields are in the order in which the prologue needs them.
struct Call {
  const int32_t* row_lengths = nullptr;  // one for each job, where a plain call has them so
  int32_t row_tokens = 0;                // that a row of the table has room for
  bool has_wide_lengths = false;         // they are int64
  bool plain = false;                    // see is_plain
  bool has_lengths = true;  // or else the schedule follows from the shapes, and need not wait for any input
  bool rehearses = false;   // see cuda::queue_rehearsal
  Schedule schedule;
  EvenDivision even;
  Problem problem;
  Divider by_page_size;
  Divider by_entry_tokens;
  int32_t entry_tokens = 1;  // that one entry of the table stands for
  int32_t job_fillers = 1;   // blocks that share the rows of a job without tokens
  uint32_t* counters = nullptr;
  uint8_t* partials = nullptr;
  const uint8_t* scales_end = nullptr;  // just past the last block scale
  bool is_redo = false;                 // see cuda::is_redo_wanted
};

inline Indices row_lengths_of(const Problem& problem) {
  const bool are_all_it_takes = problem.sparse ? problem.batch == 1 || problem.visible_stride == problem.q_len
                                               : !problem.map.indptr && !problem.visible;
  if (!are_all_it_takes) return {};
  return problem.sparse ? problem.visible : problem.map.lengths;
}

inline int32_t entry_tokens_of(const Problem& problem) { return problem.sparse ? 1 : problem.cache.page_size; }

inline int32_t row_tokens_of(const Problem& problem) {
  return static_cast<int32_t>(min(min(problem.map.entries, kMaxLength) * entry_tokens_of(problem), kMaxLength));
}

inline const uint8_t* scales_end_of(const CacheView& cache) {
  const int64_t bytes = format_row(cache.format).tensor_scale_bytes(cache.latent_dim, cache.rope_dim);
  return bytes > 0 && cache.pages > 0 ? cache.scales.row(cache.pages - 1, cache.page_size - 1) + bytes : nullptr;
}

constexpr int kFilledRows = 16;  // that a block takes at a time

// One for each kFilledRows, as long as no block has more than 64 jobs to look at.
inline int32_t job_fillers(const Problem& problem, const Schedule& schedule) {
  const int64_t wanted = int64_t{problem.heads} * (problem.sparse ? 1 : problem.q_len) / kFilledRows;
  return static_cast<int32_t>(clamp<int64_t>(wanted, 1, max(64 * schedule.blocks() / max(schedule.jobs, 1), 1)));
}

// `spare_groups` may be left idle.
inline Call describe_call(const Problem& problem, const Schedule& schedule, int32_t spare_groups, void* workspace) {
  const CacheView& cache = problem.cache;
  const int32_t entry_tokens = entry_tokens_of(problem);
  const Indices row_lengths = row_lengths_of(problem);
  return {.row_lengths = static_cast<const int32_t*>(row_lengths.data),
          .row_tokens = row_tokens_of(problem),
          .has_wide_lengths = row_lengths.wide,
          .plain = is_plain(problem, schedule),
          .has_lengths = !problem.sparse || static_cast<bool>(problem.visible),
          .schedule = schedule,
          .even = EvenDivision(problem, schedule, spare_groups),
          .problem = problem,
          .by_page_size = Divider(cache.page_size),
          .by_entry_tokens = Divider(entry_tokens),
          .entry_tokens = entry_tokens,
          .job_fillers = job_fillers(problem, schedule),
          .counters = static_cast<uint32_t*>(workspace),
          .partials = workspace == nullptr ? nullptr : static_cast<uint8_t*>(workspace) + kCounterBytes,
          .scales_end = scales_end_of(cache)};
}

}  // namespace lkv::gpu
