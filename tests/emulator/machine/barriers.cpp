// The ways in which threads wait for each other.
#include <bit>

#include "state.hpp"

namespace lkv::emulator {
namespace {

constexpr int64_t kMbarrierLimit = 1 << 20;

// Runs `first`'s collective if all the lanes that it names have come.
bool try_meeting(const Thread& first) {
  Warp& warp = *first.warp;
  const uint32_t members = first.mask & warp.live;
  if ((warp.meeting & members) != members) return false;
  Operands operands{};
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    const Thread& other = *warp.lanes[std::countr_zero(rest)];
    if (other.mask != first.mask) return false;
    if (other.collective != first.collective) {
      fault(first.site, text("lane ", other.lane, " is at another warp-wide instruction, on line ", other.site.line));
    }
    operands[other.lane] = other.operands;
  }
  if (first.collective != nullptr) first.collective(operands, first.site);
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) ++warp.lanes[std::countr_zero(rest)]->meetings;
  warp.meeting &= ~members;
  return true;
}

bool try_barrier(NamedBarrier& barrier, const Block& block) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected == 0 ? block.live : barrier.expected)) return false;
  for (Thread* thread : barrier.waiting) thread->votes = barrier.votes;
  barrier.waiting.clear();
  barrier.arrived = barrier.votes = 0;
  ++barrier.generation;
  return true;
}

void try_phase(Mbarrier& barrier) {
  ++barrier.events;
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
  barrier.end_seen = false;
}

void count_arrival(Mbarrier& barrier, Site at) {
  if (barrier.pending == 0)
    fault(at, text("an mbarrier gets more than its ", barrier.arrivals, " arrivals in one phase"));
  --barrier.pending;
  try_phase(barrier);
}

// Copies land at the last moment: when nothing else keeps the phase from ending.
bool try_landing(Mbarrier& barrier, Site at) {
  if (barrier.pending > barrier.copiers.size() || (barrier.chunks.empty() && barrier.copiers.empty())) return false;
  for (const Chunk& chunk : barrier.chunks) {
    land(chunk);
    barrier.bytes -= chunk.size;
  }
  barrier.chunks.clear();
  try_phase(barrier);
  for (const auto& [thread, end] : barrier.copiers) {
    land_copies(*thread, end);
    count_arrival(barrier, at);
  }
  barrier.copiers.clear();
  return true;
}

}  // namespace

int lane() { return running->lane; }

void meet(uint32_t mask, Collective collective, void* operands, Site at) {
  Thread& self = *running;
  if (((mask >> self.lane) & 1) == 0) fault(at, "a lane is missing from its own mask");
  self.mask = mask;
  self.collective = collective;
  self.operands = operands;
  self.site = at;
  self.warp->meeting |= 1U << self.lane;
  if (!try_meeting(self)) sleep_on(self.meetings, "the rest of its warp", at);
}

uint32_t barrier(uint32_t id, uint32_t threads, bool wait, bool vote, Site at) {
  Block& block = *running->block;
  if (id >= block.barriers.size() || threads % kLanes != 0 || threads > block.warps.size() * kLanes) {
    fault(at, text("there is no barrier ", id, " for ", threads, " threads"));
  }
  if (threads != 0) meet(kWholeWarp, nullptr, nullptr, at);  // the hardware counts whole warps
  NamedBarrier& state = block.barriers[id];
  if (state.arrived != 0 && state.expected != threads) {
    fault(at, text("barrier ", id, " is in use for ", state.expected, " threads, not ", threads));
  }
  state.expected = threads;
  state.votes += vote ? 1 : 0;
  ++state.arrived;
  if (wait) state.waiting.push_back(running);
  if (!try_barrier(state, block) && wait)
    sleep_on(state.generation, threads == 0 ? "__syncthreads" : "a named barrier", at);
  return running->votes;
}

void release_waiters() {
  Warp& warp = *running->warp;
  Block& block = *running->block;
  warp.live &= ~(1U << running->lane);
  --block.live;
  for (size_t i = 0; i < warp.lanes.size() && warp.meeting != 0; ++i) {
    if (((warp.meeting >> i) & 1) != 0) try_meeting(*warp.lanes[i]);
  }
  try_barrier(block.barriers[0], block);
}

void cluster_arrive(Site at) {
  require_capability(90, at);
  meet(kWholeWarp, nullptr, nullptr, at);
  Cluster& cluster = *running->block->cluster;
  if (running->cluster_arrivals++ != running->cluster_waits)
    fault(at, "a thread arrives at its cluster's barrier twice");
  if (++cluster.arrived < cluster.blocks.size() * running->block->threads.size()) return;
  cluster.arrived = 0;
  ++cluster.generation;
}

void cluster_wait(Site at) {
  const Cluster& cluster = *running->block->cluster;
  if (cluster.generation == running->cluster_waits) sleep_on(cluster.generation, "its cluster", at);
  ++running->cluster_waits;
}

Mbarrier& mbarrier_at(uint32_t address, Site at) {
  const auto found = running->block->mbarriers.find(address);
  if (found == running->block->mbarriers.end()) fault(at, "the mbarrier has not been initialized");
  return found->second;
}

// PTX leaves an arrival undefined until some wait has seen the phase before it end.
Mbarrier& mbarrier_to_arrive_at(uint32_t address, Site at) {
  Mbarrier& state = mbarrier_at(address, at);
  if (!state.end_seen)
    fault(at, text("an mbarrier gets an arrival, but nothing waited for its phase ", state.phase - 1));
  return state;
}

void mbarrier_init(uint32_t address, uint32_t arrivals, Site at) {
  shared_at(address, 8, 8, at);
  if (arrivals == 0 || arrivals >= kMbarrierLimit) fault(at, text("an mbarrier can't expect ", arrivals, " arrivals"));
  Mbarrier& state = running->block->mbarriers[address];
  if (!state.chunks.empty() || !state.copiers.empty())
    fault(at, "an mbarrier with copies in flight is initialized again");
  state = {};
  state.arrivals = state.pending = arrivals;
}

void mbarrier_expect(uint32_t address, uint32_t bytes, Site at) {
  require_capability(90, at);
  Mbarrier& state = mbarrier_at(address, at);
  state.bytes += bytes;
  if (state.bytes >= kMbarrierLimit) fault(at, text("an mbarrier can't expect ", state.bytes, " bytes"));
}

void mbarrier_arrive(uint32_t address, Site at) { count_arrival(mbarrier_to_arrive_at(address, at), at); }

bool mbarrier_test(uint32_t address, uint32_t parity, Site at) {
  Mbarrier& state = mbarrier_at(address, at);
  const bool over = state.phase % 2 != parity % 2;
  if (over) state.end_seen = true;
  return over;
}

void mbarrier_wait(uint32_t address, uint32_t parity, Site at) {
  Mbarrier& state = mbarrier_at(address, at);
  running->mbarrier = address;
  while (state.phase % 2 == parity % 2) {
    if (!try_landing(state, at)) sleep_on(state.events, "an mbarrier", at);
  }
  state.end_seen = true;
  running->mbarrier = 0;
}

}  // namespace lkv::emulator
