// The rows that belong to no work item: those of jobs without tokens, and padding.
#pragma once

#include "gpu/epilogue.cuh"

namespace lkv::gpu {

// Fills rows of the output with a word. Each of the wave's first `count` lanes has the offset of one.
template <class Wave>
struct RowFiller {
  // Eight lanes write a row, so that many stores follow each shuffle. Beside busy waves, a shuffle is slow to return.
  __device__ void operator()(const Problem& problem, int64_t offset, int count, uint32_t word) const {
    constexpr int kRowLanes = 8;
    // Hidden from the optimizer, which would work this out at the kernel's start and hold it in a register.
    const int first = Wave::shuffle(Wave::lane(), Wave::lane()) % kRowLanes;
    LKV_KEEP_ROLLED
    for (int done = 0; done < count; done += Wave::kLanes / kRowLanes) {
      const int row = done + Wave::lane() / kRowLanes;
      auto* to = reinterpret_cast<uint4*>(problem.out.base + Wave::shuffle(offset, row)) + first;
      const int packets = row < count ? problem.cache.latent_dim / kPacketColumns - first : 0;
#pragma unroll
      for (int packet = 0; packet < kMaxRowPackets; packet += kRowLanes) {
        if (packet < packets) to[packet] = uint4{word, word, word, word};
      }
    }
  }
};

// One wave writes `count` rows that attend to nothing: zeros, or NaN for a request with bad indices. Each lane has the
// place of one row, and its `lse`.
template <class Wave>
__device__ __forceinline__ void fill_rows(const Problem& problem, QueryRow row, int count, bool valid, float lse,
                                          auto& filler) {
  if (Wave::lane() < count) write_lse(problem, row, valid ? lse : NAN);
  filler(problem, row.in(problem.out) - problem.out.base, count, valid ? 0 : 0x7fff7fffU);
}

// A lane looks at one job at a time. Where jobs have many rows, several blocks look at the same ones and share them.
template <class Wave, class AnySchedule>
__device__ __forceinline__ void fill_empty_jobs(const Call& call, const AnySchedule& schedule, auto& filler) {
  const Problem& problem = call.problem;
  const int sharers = min(call.job_fillers, Wave::blocks());
  const int step = Wave::blocks() / sharers;
  const int first = Wave::block() / sharers;
  LKV_KEEP_ROLLED
  for (int base = first; first < step && base < schedule.jobs; base += step * Wave::kLanes) {
    const int index = base + step * Wave::lane();
    Job job{.length = 1};
    if (index < schedule.jobs) job = schedule.job(problem, index);
    LKV_KEEP_ROLLED
    for (int lane; (lane = static_cast<int>(Wave::reduce_max(job.length == 0 ? Wave::lane() + 1 : 0)) - 1) >= 0;) {
      const Job empty{.request = Wave::shuffle(job.request, lane),
                      .queries = {Wave::shuffle(job.queries.first_token, lane), Wave::shuffle(job.queries.count, lane)},
                      .valid = Wave::shuffle(int{job.valid}, lane) != 0};
      if (Wave::lane() == lane) job.length = 1;
      const int rows = empty.queries.count * problem.heads;
      const bool has_sink = problem.sink != nullptr && !problem.lse_without_sink;
      LKV_KEEP_ROLLED
      for (int i = (Wave::block() - first * sharers) * kFilledRows; i < rows; i += sharers * kFilledRows) {
        const QueryRow row(call, empty, min(i + Wave::lane(), rows - 1));
        fill_rows<Wave>(problem, row, min(rows - i, int{kFilledRows}), empty.valid,
                        has_sink ? problem.sink[row.head] : -INFINITY, filler);
      }
    }
  }
}

// The query tokens outside qo_indptr's range. `waves` waves call it.
template <class Wave, class Filler = RowFiller<Wave>>
__device__ __forceinline__ void fill_padding(const Call& call, int wave, int waves, Filler&& filler = {}) {
  const Problem& problem = call.problem;
  const QuerySpan used = problem.queries_between(problem.qo_indptr[0], problem.qo_indptr[problem.batch]);
  const int rows = (problem.q_tokens - used.count) * problem.heads;
  LKV_KEEP_ROLLED
  for (int i = wave * Wave::kLanes; i < rows; i += waves * Wave::kLanes) {
    const int token = call.schedule.by_heads(i + Wave::lane());
    const QueryRow row(0, token < used.first_token ? token : token + used.count,
                       i + Wave::lane() - token * problem.heads);
    fill_rows<Wave>(problem, row, min(rows - i, int{Wave::kLanes}), true, -INFINITY, filler);
  }
}

// One wave of every block calls this. Of a ragged call's two launches, the first writes the rows.
template <class Wave, class Filler = RowFiller<Wave>>
__device__ __forceinline__ void fill_idle_rows(const Call& call, const auto& schedule, Filler&& filler = {}) {
  if (schedule.least_rows > 0) return;
  fill_empty_jobs<Wave>(call, schedule, filler);
  if (call.problem.qo_indptr) fill_padding<Wave>(call, Wave::block(), Wave::blocks(), filler);
}

}  // namespace lkv::gpu
