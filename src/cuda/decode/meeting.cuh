// How the blocks that share a pass come together, inside the kernel, to merge it.
#pragma once

#include "cuda/decode/merge.cuh"
#include "cuda/decode/ring.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

// A block's part in the merge of one pass.
struct Duty {
  Piece piece;
  Split split;
};

// A block shares at most two passes with others: the one that it continues, and the one that it leaves unfinished.
struct Duties {
  Duty of[2];
  int count;
  uint64_t known;

  __device__ void prepare() {
    count = 0;
    ptx::mbarrier_init(ptx::shared_address(&known), 1);
  }
  __device__ void add(const Piece& piece, const Split& split) { of[count++] = {piece, split}; }

  [[nodiscard]] __device__ int wait_for_count() {
    wait(known, 0);
    return uniform(count);
  }
};

// The blocks of a split meet at a counter. Nothing guarantees that they are all resident at once, so a block waits only
// so long, then leaves its slice undone and says so. The last to leave sweeps up, and resets the counter.
class Meeting {
 public:
  // Only thread 0 goes. Were its address known to be the same for all, ptxas would pool the warp's atomics, and wait
  // for their result at once.
  __device__ Meeting(const Call& call, const Split& split, uint32_t thread)
      : counter_(call.counters + (static_cast<uint32_t>(split.first_slot) / 2 * kCounterStride + thread)),
        count_(split.count) {}

  // Comes after a barrier with the threads that wrote the block's partial result.
  __device__ void arrive() const { ptx::add_release(counter_, kArrival); }

  // Gives up once it has waited about as long as a sweep would take.
  [[nodiscard]] __device__ bool wait_for_all() const {
    LKV_KEEP_ROLLED
    for (uint32_t polls = 16 + 4 * count_; polls > 0; --polls) {
      if (ptx::load_acquire(counter_) % kDeparture == count_) return true;
    }
    return false;
  }

  // Returns the counter as it was.
  [[nodiscard]] __device__ uint32_t leave(bool does_its_slice) const {
    return atomicAdd(counter_, does_its_slice ? kDeparture : kDeparture + kUndone);
  }

  // Returns whether this block must merge every slice.
  [[nodiscard]] __device__ bool close(uint32_t before, bool did_its_slice) const {
    if (before % kUndone / kDeparture != count_ - 1) return false;
    *counter_ = 0;
    if (before < kUndone && did_its_slice) return false;
    ptx::fence_acq_rel();
    return true;
  }

 private:
  static constexpr uint32_t kArrival = 1;
  static constexpr uint32_t kDeparture = 1U << 10;
  static constexpr uint32_t kUndone = 1U << 20;

  uint32_t* counter_;
  uint32_t count_;
};

// Threads threads do one duty. Once they have their addresses they all call announce(), in which thread 0 must arrive
// at the meeting, unless it has before.
template <int Threads, class Announce>
__device__ __forceinline__ void perform(const Call& call, PartialLayout layout, const Duty& duty, int thread,
                                        uint32_t barrier, Announce announce) {
  const Meeting meeting(call, duty.split, kept(thread));
  uint32_t before = 0;
  bool all_there = false;
  LKV_KEEP_ROLLED
  for (bool sweeping = false;; sweeping = true) {
    const int first = sweeping ? 0 : duty.split.index;
    const int end = sweeping ? duty.split.count : first + 1;
    merge_slices<Threads>(call, layout, duty.piece, duty.split, first, end, thread, [&] {
      if (sweeping) return true;
      announce(meeting);
      all_there = ptx::barrier_any(barrier, Threads, thread == 0 && meeting.wait_for_all());
      if (thread == 0) before = meeting.leave(all_there);
      return all_there;
    });
    if (sweeping || !ptx::barrier_any(barrier, Threads, thread == 0 && meeting.close(before, all_there))) return;
  }
}

// The Threads threads that wrote the block's partial results call this after its last piece.
template <int Threads>
__device__ __forceinline__ void merge_splits(const Call& call, PartialLayout layout, Duties& duties, int thread,
                                             uint32_t barrier) {
  const int count = duties.wait_for_count();
  if (count == 0) return;
  ptx::barrier_sync(barrier, Threads);
  LKV_KEEP_ROLLED
  for (int i = 0; i < count && thread == 0; ++i) Meeting(call, duties.of[i].split, 0).arrive();
  LKV_KEEP_ROLLED
  for (int i = 0; i < count; ++i) perform<Threads>(call, layout, duties.of[i], thread, barrier, [](const Meeting&) {});
}

}  // namespace lkv::cuda
