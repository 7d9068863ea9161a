// Checked addresses, and copies.
#include <cstring>
#include <utility>

#include "state.hpp"

namespace lkv::emulator {
namespace {

Chunk start_chunk(uint32_t to, const void* from, uint32_t size, uint32_t valid, Site at) {
  Chunk chunk{shared_at(to, size, size, at), size, {}};
  if (valid > 0) std::memcpy(chunk.bytes.data(), from, valid);
  std::memset(chunk.to, kPoison, size);
  return chunk;
}

void check_bulk_copy(const void* global, uint32_t bytes, Site at) {
  require_capability(90, at);
  check_global(global, 16, at);
  if (bytes == 0 || bytes % 16 != 0)
    fault(at, text("a bulk copy's size is ", bytes, ", not a positive multiple of 16"));
}

}  // namespace

void pdl_wait() { running->block->may_touch_global = true; }

void check_global(const void* address, size_t alignment, Site at) {
  if (!running->block->may_touch_global) fault(at, "global memory is read before the previous kernel has finished");
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    fault(at, text("global address ", address, " is not a multiple of ", alignment));
  }
}

uint8_t* shared_memory() { return running->block->shared; }

uint32_t shared_address(const void* pointer, Site at) {
  const Block& block = *running->block;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(block.shared);
  if (offset > block.shared_bytes) fault(at, "the pointer is not into shared memory");
  return kSharedBase + static_cast<uint32_t>(offset);
}

uint8_t* shared_at(uint32_t address, size_t bytes, size_t alignment, Site at) {
  const Block& block = *running->block;
  const int64_t offset = int64_t{address} - kSharedBase;
  if (offset < 0 || offset + bytes > block.shared_bytes) {
    fault(at, text(bytes, " bytes at offset ", offset, " are outside the ", block.shared_bytes, " of shared memory"));
  }
  if ((offset & (alignment - 1)) != 0) fault(at, text("shared offset ", offset, " is not a multiple of ", alignment));
  return block.shared + offset;
}

void land(const Chunk& chunk) { std::memcpy(chunk.to, chunk.bytes.data(), chunk.size); }

void land_copies(Thread& thread, size_t end) {
  if (end <= thread.landed) return;
  const auto last = thread.copies.begin() + static_cast<ptrdiff_t>(end - thread.landed);
  for (auto chunk = thread.copies.begin(); chunk != last; ++chunk) land(*chunk);
  thread.copies.erase(thread.copies.begin(), last);
  thread.landed = end;
}

void copy_async(uint32_t to, const void* from, bool zeros, Site at) {
  check_global(from, 16, at);
  running->copies.push_back(start_chunk(to, from, 16, zeros ? 0 : 16, at));
}

void copy_async_commit() { running->group_ends.push_back(running->landed + running->copies.size()); }

void copy_async_wait(size_t pending) {
  const auto& ends = running->group_ends;
  if (ends.size() > pending) land_copies(*running, ends[ends.size() - pending - 1]);
}

void copy_async_arrive(uint32_t barrier, Site at) {
  Mbarrier& state = mbarrier_to_arrive_at(barrier, at);
  state.copiers.emplace_back(running, running->landed + running->copies.size());
  ++state.events;
}

void copy_async_track(uint32_t barrier, Site at) {
  ++mbarrier_at(barrier, at).pending;
  copy_async_arrive(barrier, at);
}

void send(Mbarrier& barrier, uint32_t to, const void* from, Site at) {
  barrier.chunks.push_back(start_chunk(to, from, 16, 16, at));
  ++barrier.events;
}

void send_to_block(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, Site at) {
  const std::vector<Block*>& blocks = running->block->cluster->blocks;
  const uint32_t rank = to / kBlockAddresses;
  if (blocks.size() == 1) fault(at, "st.async needs a cluster of at least two blocks");
  if (rank != barrier / kBlockAddresses) fault(at, "a store and its mbarrier are in different blocks");
  if (rank >= blocks.size() || blocks[rank] == nullptr) fault(at, text("the cluster has no running block ", rank));
  Block* own = std::exchange(running->block, blocks[rank]);  // whose addresses these are
  Mbarrier& state = mbarrier_at(barrier % kBlockAddresses, at);
  state.chunks.push_back(start_chunk(to % kBlockAddresses, from, bytes, bytes, at));
  ++state.events;
  running->block = own;
}

void tma_bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, Site at) {
  check_bulk_copy(from, bytes, at);
  Mbarrier& state = mbarrier_at(barrier, at);
  for (uint32_t i = 0; i < bytes; i += 16) send(state, to + i, static_cast<const uint8_t*>(from) + i, at);
}

void tma_bulk_store(void* to, uint32_t from, uint32_t bytes, Site at) {
  check_bulk_copy(to, bytes, at);
  std::memset(to, kPoison, bytes);
  running->stores.emplace_back(to, std::span(shared_at(from, bytes, 16, at), bytes));
}

void finish_tma_stores() {
  for (const auto& [to, from] : running->stores) std::memcpy(to, from.data(), from.size());
  running->stores.clear();
}

}  // namespace lkv::emulator
