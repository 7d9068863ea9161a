// Bringing a team's steps into shared memory. Each warp copies four rows of every step with cp.async, and its lanes
// look up those of eight steps at once.
#pragma once

#include "cuda/decode/hopper_cluster/layout.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/thread_copy.cuh"

namespace lkv::cuda::cluster {

// An element of an int32 or int64 array. Making one only starts the loads.
class PendingIndex {
 public:
  PendingIndex() = default;
  __device__ PendingIndex(const uint8_t* element, uint32_t bytes) {
    ptx::load_words<1>(&low_, element);
    ptx::load_words<1>(&high_, element + (bytes - 4));
  }

  // One that doesn't fit 32 bits becomes -1 or INT32_MAX.
  [[nodiscard]] __device__ int32_t saturated(uint32_t bytes) const {
    const auto low = static_cast<int32_t>(low_);
    const auto high = static_cast<int32_t>(high_);
    if (bytes == 4 || high == low >> 31) return low;
    return high < 0 ? -1 : INT32_MAX;
  }

 private:
  uint32_t low_ = 0;
  uint32_t high_ = 0;
};

template <class T>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, const Call& call, JobPlace job, Place place)
      : arguments_(arguments),
        call_(call),
        job_(job),
        first_row_(kWarpRows * place.slab),
        first_step_(place.first_step(arguments)) {}

  // Asks for the first table entries together with the lengths, which saves a trip to memory.
  __device__ void start_lookups() {
    first_entry_ = look_up(first_step_);
#pragma unroll
    for (int i = 0; i < T::kCaches; ++i) {
      const JobRows& lengths = arguments_.sources[i].lengths;
      if (lengths.base != nullptr) given_lengths_[i] = {job_.row_in(lengths), lengths.element_bytes};
    }
  }

  // Returns whether they are valid.
  __device__ bool read_lengths() {
    bool valid = true;
#pragma unroll
    for (int i = 0; i < T::kCaches; ++i) {
      const Source& source = arguments_.sources[i];
      lengths_[i] =
          source.lengths.base != nullptr ? given_lengths_[i].saturated(source.lengths.element_bytes) : source.capacity;
      valid &= static_cast<uint32_t>(lengths_[i]) <= static_cast<uint32_t>(source.capacity);
    }
    end_step_ = steps_of(lengths_[0]);
    if (T::kCaches == 2 && lengths_[T::kCaches - 1] > 0) {
      end_step_ = arguments_.second_step + steps_of(lengths_[T::kCaches - 1]);
    }
    if (!valid) end_step_ = 0;
    return valid;
  }

  [[nodiscard]] __device__ int length() const { return lengths_[0]; }
  [[nodiscard]] __device__ int end_step() const { return end_step_; }
  [[nodiscard]] __device__ int step_in(uint32_t turn) const { return first_step_ + static_cast<int>(turn) * stride(); }
  [[nodiscard]] __device__ const Source& source(int step) const { return arguments_.sources[is_second(step)]; }

  // Starts the copies of the team's step in that turn, if it has one. Either way they are one commit group.
  template <bool IsFirst = false>
  __device__ void load(uint32_t turn, uint32_t stage) {
    const int step = step_in(turn);
    const auto place = static_cast<int>(turn % kBatchSteps);
    if (step < end_step_) {
      if (place == 0) resolve_rows(step, IsFirst ? first_entry_ : look_up(step));
      T::with_layout(source(step), [&]<class Layout>(Layout) { copy_rows<Layout>(step, kWarpRows * place, stage); });
    }
    ptx::copy_async_commit();
  }

 private:
  static constexpr int kWarpRows = kStepTokens / kSlabs;
  static constexpr int kRowLanes = 32 / kWarpRows;
  static constexpr int kBatchSteps = 32 / kWarpRows;

  // An absent row's offset is what is added to its scores, as a float: -inf, or NaN for an index outside the cache.
  static constexpr int kMasked = static_cast<int>(0xff800000U);
  static constexpr int kBad = -1;

  struct Row {
    int page;
    int offset;
  };

  __device__ static int steps_of(int tokens) { return static_cast<int>(ceil_div<uint32_t>(tokens, kStepTokens)); }

  [[nodiscard]] __device__ int stride() const { return kTeams * arguments_.blocks; }
  [[nodiscard]] __device__ bool is_second(int step) const { return T::kCaches == 2 && step >= arguments_.second_step; }
  [[nodiscard]] __device__ int first_token(int step) const {
    return (step - (is_second(step) ? arguments_.second_step : 0)) * kStepTokens;
  }
  [[nodiscard]] __device__ int lane_step(int first_step) const {
    return first_step + lane_index() / kWarpRows * stride();
  }

  // For a step that differs between lanes. Arguments are slow to read at such a place.
  [[nodiscard]] __device__ auto of_step(int step, auto find) const {
    const auto first = find(arguments_.sources[0]);
    const auto second = find(arguments_.sources[1]);
    return is_second(step) ? second : first;
  }

  // For the lane's row in the batch of steps from `first_step`.
  [[nodiscard]] __device__ PendingIndex look_up(int first_step) const {
    struct Entry {
      const uint8_t* address;
      uint32_t bytes;
      bool exists;
    };
    const int step = lane_step(first_step);
    const int token = first_token(step) + first_row_ + lane_index() % kWarpRows;
    const Entry entry = of_step(step, [&](const Source& in) {
      const auto index = static_cast<uint32_t>(in.by_entry_tokens(token));
      return Entry{job_.row_in(in.table) + uint64_t{index} * in.table.element_bytes, in.table.element_bytes,
                   token < in.capacity};
    });
    return entry.exists ? PendingIndex(entry.address, entry.bytes) : PendingIndex();
  }

  __device__ void resolve_rows(int first_step, PendingIndex pending) {
    const int step = lane_step(first_step);
    const int token = first_token(step) + first_row_ + lane_index() % kWarpRows;
    const bool is_listed = token < (is_second(step) ? lengths_[T::kCaches - 1] : lengths_[0]);
    row_ = of_step(step, [&](const Source& in) {
      const int entry = pending.saturated(in.table.element_bytes);
      const int page = in.by_page_entries(entry);
      const int offset = entry - page * in.page_entries + (token - in.by_entry_tokens(token) * in.entry_tokens);
      const int absent = entry < in.least_entry ? kMasked : kBad;
      return Row{page, static_cast<uint32_t>(entry) < in.entries ? offset : absent};
    });
    if (!is_listed) row_.offset = kMasked;
  }

  // Eight lanes copy a row. An absent one becomes zeros, since it still enters the products.
  template <class Layout>
  __device__ void copy_rows(int step, int first_lane, uint32_t stage) const {
    const Source& in = source(step);
    const int row = first_row_ + lane_index() / kRowLanes;
    const int lane = lane_index() % kRowLanes;
    const uint32_t page = Warp::shuffle(row_.page, first_lane + lane_index() / kRowLanes);
    const int offset = Warp::shuffle(row_.offset, first_lane + lane_index() / kRowLanes);
    const bool live = offset >= 0;
    const auto row_in = [&](const ShortPlane& plane) {
      return plane.base + uint64_t{page} * plane.page_stride +
             uint64_t{static_cast<uint32_t>(offset)} * plane.row_stride;
    };
    const bool lacks_rope = Layout::kWidths.rope > 0 && call_.problem.cache.rope_dim == 0;

    const StagedRow to = Layout::row(stage, row);
    copy_codes<Layout::kLatentBytes>(to.latent + 16 * lane, row_in(in.latent) + 16 * lane, lane, live);
    if (!lacks_rope) copy_codes<Layout::kRopeBytes>(to.rope + 16 * lane, row_in(in.rope) + 16 * lane, lane, live);
    const uint8_t* scales = row_in(in.scales);
    const int shift = Layout::kShiftsScales ? static_cast<int>(bits_as<uint64_t>(scales) % 4) : 0;
    const int end = live ? shift + (lacks_rope ? Layout::kLatentScaleBytes : Layout::kScaleBytes) : 0;
#pragma unroll
    for (int first = 0; first < Layout::kScaleStride; first += 4 * kRowLanes) {
      const int byte = first + 4 * lane;
      if (byte < Layout::kScaleStride) {
        ptx::copy_async_word(to.scales + byte, scales + (byte - shift), clamp(end - byte, 0, 4));
      }
    }
    if (lane != 0) return;
    ptx::store_shared(stage + row * sizeof(float), live ? 0 : offset);
    if (Layout::kShiftsScales) ptx::store_shared(stage + Layout::kShifts + row, static_cast<uint8_t>(shift));
  }

  // `to` and `from` are the lane's own 16 bytes of the first line.
  template <int Bytes>
  __device__ static void copy_codes(uint32_t to, const uint8_t* from, int lane, bool live) {
    constexpr int kLines = Bytes / 128;
    ptx::copy_lines_or_zeros<kLines>(to, from, live);
    if (16 * lane < Bytes % 128) ptx::copy_async_or_zero<128 * kLines>(to, from, live);
  }

  const Arguments& arguments_;
  const Call& call_;
  JobPlace job_;
  int first_row_;  // of this warp's, in a step
  int first_step_;
  int end_step_ = 0;
  PendingIndex given_lengths_[T::kCaches];
  int lengths_[T::kCaches];
  PendingIndex first_entry_;
  Row row_{};  // the lane's, in this batch of steps
};

}  // namespace lkv::cuda::cluster
