// Runs a divided decode call on a team of threads, and turns its sums into outputs.
#include <omp.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/backend.hpp"
#include "cpu/arena.hpp"
#include "cpu/division.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

// Longer work items are summed in runs of this many tokens, so that rounding errors don't build up with the length.
constexpr int32_t kRunTokens = 6144;

// Kept from call to call, since fresh pages would cost more than a short call does.
uint8_t* memory_of_this_caller(size_t bytes) {
  struct Release {
    void operator()(void* memory) const { backend().free(memory, 0); }
  };
  thread_local std::unique_ptr<void, Release> memory;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    memory.reset(backend().allocate(bytes, 0));
    capacity = bytes;
  }
  return static_cast<uint8_t*>(memory.get());
}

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
  Call(const Problem& problem, const InstructionSet& set)
      : problem_(problem),
        kernel_(choose_kernel(set, problem)),
        routines_(set.routines->rows),
        threads_(threads()),
        row_tiles_(list_row_tiles(problem, kernel_.max_rows)),
        waves_(problem.batch_invariant ? divide_invariantly(row_tiles_, threads_)
                                       : divide_evenly(row_tiles_, threads_)) {
    for (const RowTile& row_tile : row_tiles_) rows_ = max(rows_, ceil_div(row_tile.rows, kGroup) * kGroup);
    if (waves_.front().range_ends.size() <= 1 && waves_.size() == 1) threads_ = 1;
    Arena measure(nullptr);
    lay_out(measure);
    Arena arena(memory_of_this_caller(measure.used()));
    lay_out(arena);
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
    const auto scratch_bytes = static_cast<int64_t>(kernel_.scratch_bytes(problem_.cache, rows_));
    workers_.resize(threads_);
    for (Worker& worker : workers_) worker = {arena.take<uint8_t>(scratch_bytes), take_sums(), take_sums()};
    for (const Wave& wave : waves_) slots_.resize(max<size_t>(slots_.size(), wave.slots));
    for (Sums& slot : slots_) slot = take_sums();
  }

  void attend(const WorkItem& item, const Worker& worker) const {
    const RowTile& row_tile = row_tiles_[item.row_tile];
    const Sums& sums = item.slot == kWhole ? worker.item : slots_[item.slot];
    const auto attend_run = [&](int32_t begin, const Sums& target) {
      kernel_.attend({&problem_, &row_tile, begin, min(begin + kRunTokens, item.end), worker.scratch, target});
    };
    attend_run(item.begin, sums);
    for (int32_t begin = item.begin + kRunTokens; begin < item.end; begin += kRunTokens) {
      attend_run(begin, worker.run);
      for (int32_t row = 0; row < row_tile.rows; ++row) fold(sums, worker.run, row);
    }
    if (item.slot != kWhole) return;
    for (int32_t row = 0; row < row_tile.rows; ++row) finish(row_tile, sums, row);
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
    if (problem_.lse.base != nullptr) write_lse(row_tile.row_in(problem_.lse, row, problem_.heads), whole.lse());
  }

  const Problem& problem_;
  const DecodeKernel& kernel_;
  const RowRoutines& routines_;
  int threads_;
  std::vector<RowTile> row_tiles_;
  std::vector<Wave> waves_;
  int32_t rows_ = kGroup;  // of the largest row tile, in whole groups
  std::vector<Worker> workers_;
  std::vector<Sums> slots_;
};

}  // namespace

void decode(const Problem& problem, const InstructionSet& set) {
  const Call call(problem, set);
  write_padding(problem);
  call.run();
}

}  // namespace lkv::cpu
