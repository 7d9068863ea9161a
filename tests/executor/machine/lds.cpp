#include "machine/lds.hpp"

#include <algorithm>

namespace lkv::executor {

Lds::Lds(u32 bytes, int waves, int granule)
    : waves_(waves),
      shift_(granule / 2),
      data_(bytes),
      last_write_((bytes + granule - 1) / granule),
      last_write_is_atomic_(last_write_.size()),
      last_read_(last_write_.size() * waves) {}

void Lds::start_block() {
  std::fill(data_.begin(), data_.end(), kPoison);
  std::fill(last_write_.begin(), last_write_.end(), 0);
  std::fill(last_read_.begin(), last_read_.end(), 0);
  std::fill_n(newest_read_, kMaxWaves, 0);
  std::fill_n(at_barrier_, kStreams, Tickets{});
}

void Lds::pass_barrier(const Wave& wave) {
  for (const Queue queue : {kLdsQueue, kVectorMemoryQueue})
    at_barrier_[stream_of(wave.index, queue)] = wave.queues[queue];
}

void Lds::check_addresses(const LdsAccess& access) const {
  const u32 alignment = std::bit_ceil(access.bytes);
  for_each_lane(access.lanes, [&](int lane) {
    const u32 address = access.addresses[lane];
    if (u64{address} + access.bytes > data_.size())
      fault("a stray address: lane %d touches byte %u of %zu bytes of LDS", lane, address, data_.size());
    if ((address & (alignment - 1)) != 0)
      fault("a misaligned address: lane %d touches %u bytes of LDS at %u", lane, access.bytes, address);
  });
}

// For each stream, the last ticket that is sure to come before what `wave` now issues to `queue`.
void Lds::find_ordered_tickets(const Wave& wave, Queue queue, u32* ordered) const {
  for (u32 stream = 0; stream < kStreams; ++stream) ordered[stream] = at_barrier_[stream].retired;
  for (const Queue own : {kLdsQueue, kVectorMemoryQueue})
    ordered[stream_of(wave.index, own)] = own == queue ? wave.queues[own].issued : wave.queues[own].retired;
}

void Lds::report_race(const Wave& wave, int lane, u32 granule, u32 stream, u32 ticket, bool is_write) const {
  const int other = stream / 2;
  const char* counter = stream % 2 == kLdsQueue ? "lgkmcnt" : "vmcnt";
  const std::string race = format("lane %d touches byte %u of LDS, which wave %d may still be %s", lane,
                                  granule << shift_, other, is_write ? "writing" : "reading");
  if (other == wave.index) fault("a missing s_waitcnt %s: %s", counter, race.c_str());
  if (ticket <= at_barrier_[stream].issued) fault("a missing s_waitcnt %s before a barrier: %s", counter, race.c_str());
  fault("a missing barrier: %s", race.c_str());
}

const u8* Lds::read(const Wave& wave, const LdsAccess& access) {
  check_addresses(access);
  u32 ordered[kStreams];
  find_ordered_tickets(wave, access.queue, ordered);
  const u32 granules = std::max(access.bytes >> shift_, 1U), ticket = access.ticket;
  u32* reads = last_read_.data() + wave.index * last_write_.size();
  for_each_lane(access.lanes, [&](int lane) {
    for (u32 at = access.addresses[lane] >> shift_, end = at + granules; at < end; ++at) {
      const u32 stream = last_write_[at] % kStreams, written = last_write_[at] / kStreams;
      if (written > ordered[stream]) report_race(wave, lane, at, stream, written, true);
      reads[at] = ticket;
    }
  });
  newest_read_[wave.index] = ticket;
  return data_.data();
}

u8* Lds::write(const Wave& wave, const LdsAccess& access, bool is_atomic) {
  check_addresses(access);
  u32 ordered[kStreams];
  find_ordered_tickets(wave, access.queue, ordered);
  const u32 granules = access.bytes >> shift_;
  for (int reader = 0; reader < waves_; ++reader) {
    const u32 stream = stream_of(reader, kLdsQueue);
    if (newest_read_[reader] <= ordered[stream]) continue;
    const u32* reads = last_read_.data() + reader * last_write_.size();
    for_each_lane(access.lanes, [&](int lane) {
      for (u32 at = access.addresses[lane] >> shift_, end = at + granules; at < end; ++at)
        if (reads[at] > ordered[stream]) report_race(wave, lane, at, stream, reads[at], false);
    });
  }
  const u32 record = access.ticket * kStreams + stream_of(wave.index, access.queue);
  for_each_lane(access.lanes, [&](int lane) {
    for (u32 at = access.addresses[lane] >> shift_, end = at + granules; at < end; ++at) {
      const u32 stream = last_write_[at] % kStreams, written = last_write_[at] / kStreams;
      const bool needs_order = !is_atomic || last_write_is_atomic_[at] == 0;
      if (needs_order && written > ordered[stream]) report_race(wave, lane, at, stream, written, true);
      last_write_[at] = record;
      last_write_is_atomic_[at] = is_atomic ? 1 : 0;
    }
  });
  return data_.data();
}

}  // namespace lkv::executor
