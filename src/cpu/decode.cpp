// Runs a divided decode call on a team of threads, and turns its sums into outputs.
#include <omp.h>

#include <algorithm>
#include <cstring>

#include "core/backend.hpp"
#include "cpu/arena.hpp"
#include "cpu/division.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

// Longer work items are summed in runs of this many tokens, so that rounding errors don't build up with the length.
constexpr int32_t kRunTokens = 6144;

void write_lse(uint8_t* target, float lse) { std::memcpy(target, &lse, sizeof lse); }

// Query tokens that qo_indptr gives to no request.
void write_padding(const Problem& problem) {
  if (!problem.qo_indptr) return;
  const auto clear = [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int32_t head = 0; head < problem.heads; ++head) {
        std::fill_n(problem.out.row(0, token, head), problem.cache.latent_dim * bytes_of(problem.out_type), 0);
        if (problem.lse.base != nullptr) write_lse(problem.lse.row(0, token, head), -INFINITY);
      }
    }
  };
  clear(0, problem.qo_indptr[0]);
  clear(problem.qo_indptr[problem.batch], problem.q_tokens);
}

class Call {
 public:
  Call(const DecodeJob& job, const InstructionSet& set)
      : problem_(job.problem),
        extra_(job.extra ? &*job.extra : nullptr),
        kernel_(choose_kernel(set, problem_)),
        extra_kernel_(job.extra ? choose_kernel(set, *job.extra) : kernel_),
        routines_(set.routines->rows),
        threads_(threads()),
        row_tiles_(list_row_tiles(job, min(kernel_.max_rows, extra_kernel_.max_rows))),
        waves_(problem_.batch_invariant ? divide_invariantly(row_tiles_, threads_)
                                        : divide_evenly(row_tiles_, threads_)) {
    for (const RowTile& row_tile : row_tiles_) rows_ = max(rows_, ceil_div(row_tile.rows, kGroup) * kGroup);
    if (waves_.front().range_ends.size() <= 1 && waves_.size() == 1) threads_ = 1;
    lay_out_in_own_memory([this](Arena& arena) { lay_out(arena); });
  }

  void run() const {
    if (threads_ == 1) return run_team();
    lead_team([this] { run_team(); });
  }

 private:
  void run_team() const {
#pragma omp parallel num_threads(threads_) if (threads_ > 1)
    {
      const Worker& worker = workers_[omp_get_thread_num()];
      for (const Wave& wave : waves_) {
#pragma omp for schedule(dynamic) nowait
        for (size_t range = 0; range < wave.range_ends.size(); ++range) {
          const size_t first = range == 0 ? 0 : wave.range_ends[range - 1];
          for (size_t i = first; i < wave.range_ends[range]; ++i) attend(wave.items[i], worker);
        }
        if (wave.splits.empty()) continue;
#pragma omp barrier
#pragma omp for schedule(static) nowait
        for (size_t i = 0; i < wave.splits.size() * rows_; ++i) {
          merge_split(wave.splits[i / rows_], static_cast<int32_t>(i % rows_));
        }
        if (&wave != &waves_.back()) {
#pragma omp barrier
        }
      }
    }
  }

  struct Worker {
    uint8_t* scratch;
    Sums item;
    Sums run;
  };

  void lay_out(Arena& arena) {
    // One line of padding keeps a group's rows out of each other's cache sets.
    const int64_t stride = problem_.cache.latent_dim + kLineFloats;
    const auto take_sums = [&] {
      return Sums{arena.take<float>(rows_ * stride), stride, arena.take<SoftmaxState>(rows_)};
    };
    const auto scratch_bytes =
        static_cast<int64_t>(max(kernel_.scratch_bytes(problem_.cache, rows_),
                                 extra_ != nullptr ? extra_kernel_.scratch_bytes(extra_->cache, rows_) : 0));
    workers_.resize(threads_);
    for (Worker& worker : workers_) worker = {arena.take<uint8_t>(scratch_bytes), take_sums(), take_sums()};
    for (const Wave& wave : waves_) slots_.resize(max<size_t>(slots_.size(), wave.slots));
    for (Sums& slot : slots_) slot = take_sums();
  }

  void attend(const WorkItem& item, const Worker& worker) const {
    const RowTile& row_tile = row_tiles_[item.row_tile];
    const Sums& sums = item.slot == kWhole ? worker.item : slots_[item.slot];
    for (int32_t done = attend_run(row_tile, item.begin, item.end, worker, sums); done < item.end;) {
      done = attend_run(row_tile, done, item.end, worker, worker.run);
      for (int32_t row = 0; row < row_tile.rows; ++row) fold(sums, worker.run, row);
    }
    if (item.slot != kWhole) return;
    for (int32_t row = 0; row < row_tile.rows; ++row) finish(row_tile, sums, row);
  }

  // Attends a row tile's tokens from `begin` on, as far as one run in one cache goes, and returns where it stopped.
  [[nodiscard]] int32_t attend_run(const RowTile& row_tile, int32_t begin, int32_t end, const Worker& worker,
                                   const Sums& target) const {
    end = min(end, begin + kRunTokens);
    const int32_t extra_begin = row_tile.reach - row_tile.extra_tokens.length;
    if (begin >= extra_begin && begin < end) {
      extra_kernel_.attend({extra_, &row_tile, row_tile.extra_tokens.first_entry, begin - extra_begin,
                            end - extra_begin, worker.scratch, target});
      return end;
    }
    end = min(end, extra_begin);
    kernel_.attend({&problem_, &row_tile, row_tile.tokens.first_entry, row_tile.start + begin, row_tile.start + end,
                    worker.scratch, target});
    return end;
  }

  void merge_split(const SplitRowTile& split, int32_t row) const {
    const RowTile& row_tile = row_tiles_[split.row_tile];
    if (row >= row_tile.rows) return;
    const Sums& first = slots_[split.first_slot];
    for (int32_t i = 1; i < split.slots; ++i) fold(first, slots_[split.first_slot + i], row);
    finish(row_tile, first, row);
  }

  void fold(const Sums& total, const Sums& part, int32_t row) const {
    if (part.states[row].empty()) return;
    const MergeWeights weights = total.states[row].merge(part.states[row]);
    const int32_t width = problem_.cache.latent_dim;
    float* values = total.row(row);
    if (weights.mine != 1) {
      routines_.store_scaled(values, width, weights.mine, Scalar::kFp32, reinterpret_cast<uint8_t*>(values));
    }
    routines_.add_scaled(Scalar::kFp32, reinterpret_cast<const uint8_t*>(part.row(row)), width, weights.theirs, values);
  }

  void finish(const RowTile& row_tile, const Sums& sums, int32_t row) const {
    const SoftmaxState tokens = sums.states[row];
    SoftmaxState whole = tokens;
    if (problem_.sink != nullptr) {
      whole.merge(SoftmaxState::from_lse(problem_.sink[(row_tile.first_row + row) % problem_.heads]));
    }
    const int32_t width = problem_.cache.latent_dim;
    if (tokens.empty()) std::fill_n(sums.row(row), width, 0.0F);  // its zero weights may have met another row's NaN
    routines_.store_scaled(sums.row(row), width, tokens.share_of(whole), problem_.out_type,
                           row_tile.row_in(problem_.out, row, problem_.heads));
    if (problem_.lse.base == nullptr) return;
    write_lse(row_tile.row_in(problem_.lse, row, problem_.heads), (problem_.lse_without_sink ? tokens : whole).lse());
  }

  const Problem& problem_;
  const Problem* extra_;  // null where there is one cache
  const DecodeKernel& kernel_;
  const DecodeKernel& extra_kernel_;
  const RowRoutines& routines_;
  int threads_;
  std::vector<RowTile> row_tiles_;
  std::vector<Wave> waves_;
  int32_t rows_ = kGroup;  // of the largest row tile, in whole groups
  std::vector<Worker> workers_;
  std::vector<Sums> slots_;
};

}  // namespace

void decode(const DecodeJob& job, const InstructionSet& set) {
  const Call call(job, set);
  write_padding(job.problem);
  call.run();
}

}  // namespace lkv::cpu
