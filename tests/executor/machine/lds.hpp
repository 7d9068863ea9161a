// A block's LDS, which knows who last wrote and read each part of it.
//
// A wave's access is ordered before another wave's only if the first waited for it, and both then passed a barrier.
#pragma once

#include <vector>

#include "machine/wave.hpp"

namespace lkv::executor {

// One instruction's accesses: `bytes` at each active lane's address.
struct LdsAccess {
  const u32* addresses;
  u64 lanes;
  u32 bytes;
  Queue queue;
  u32 ticket;
};

class Lds {
 public:
  // No write may be smaller than `granule` bytes, which is 1, 2 or 4.
  Lds(u32 bytes, int waves, int granule);

  void start_block();
  // What `wave` has waited for is from now on ordered before all that other waves do.
  void pass_barrier(const Wave& wave);

  // These check and record an access, and return the memory for the caller to make it.
  const u8* read(const Wave& wave, const LdsAccess& access);
  // Atomic writes need no order among themselves.
  u8* write(const Wave& wave, const LdsAccess& access, bool is_atomic = false);

 private:
  // A stream is one queue of one wave. A write is remembered as its ticket * kStreams + its stream.
  static constexpr u32 kStreams = 2 * kMaxWaves;
  static u32 stream_of(int wave, Queue queue) { return 2 * wave + queue; }

  void check_addresses(const LdsAccess& access) const;
  void find_ordered_tickets(const Wave& wave, Queue queue, u32* ordered) const;
  [[noreturn]] void report_race(const Wave& wave, int lane, u32 granule, u32 stream, u32 ticket, bool is_write) const;

  int waves_, shift_;
  std::vector<u8> data_;
  std::vector<u32> last_write_;
  std::vector<u8> last_write_is_atomic_;
  std::vector<u32> last_read_;  // a ticket for each wave and granule
  u32 newest_read_[kMaxWaves] = {};
  Tickets at_barrier_[kStreams];
};

}  // namespace lkv::executor
