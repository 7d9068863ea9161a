// The state of the threads, warps and blocks that are resident.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/error.hpp"
#include "emulator/products.hpp"
#include "fiber.hpp"

namespace lkv::emulator {

constexpr uint8_t kPoison = 0xff;       // NaN in every float format, and -1 as an index
constexpr uint32_t kSharedBase = 1024;  // as on Hopper, which reserves the first KiB

struct Block;
struct Warp;

// Part of a copy that has yet to land.
struct Chunk {
  uint8_t* to;
  uint32_t size;
  std::array<uint8_t, 16> bytes;
};

struct Thread {
  Fiber fiber;
  Block* block = nullptr;
  Warp* warp = nullptr;
  uint3 index{};
  int lane = 0;
  bool exited = false;

  // It sleeps while *watched == seen.
  const uint32_t* watched = nullptr;
  uint32_t seen = 0;
  Site site;
  const char* waits_for = "its turn";
  uint32_t mbarrier = 0;  // the address, if that is what it waits for

  uint32_t mask = 0;
  Collective collective = nullptr;
  void* operands = nullptr;
  uint32_t meetings = 0;
  uint32_t votes = 0;
  uint32_t cluster_arrivals = 0;
  uint32_t cluster_waits = 0;

  // Its cp.async copies are numbered from 0. `copies` holds those from `landed` on.
  std::vector<Chunk> copies;
  size_t landed = 0;
  std::vector<size_t> group_ends;
  std::vector<std::pair<void*, std::span<const uint8_t>>> stores;  // by TMA, and not yet waited for
};

struct Product {
  ProductForm form;
  Site site;
  std::array<void*, kLanes> sums;
  std::array<std::array<uint32_t, 4>, kLanes> a;
  size_t group;
};

struct Warp {
  std::vector<Thread*> lanes;
  uint32_t live = 0;
  uint32_t meeting = 0;  // the lanes that wait for others
  std::deque<Product> products;
  size_t commits = 0;
  uint64_t product_digest = 0;  // of every wgmma so far: the four warps of a group must agree
};

struct NamedBarrier {
  uint32_t expected = 0;
  uint32_t arrived = 0;
  uint32_t votes = 0;
  uint32_t generation = 0;
  std::vector<Thread*> waiting;
};

struct Mbarrier {
  uint32_t arrivals = 0;
  uint32_t pending = 0;
  int64_t bytes = 0;  // expected, less landed
  uint32_t phase = 0;
  bool end_seen = true;  // of the phase before, by any thread
  uint32_t events = 0;
  std::vector<Chunk> chunks;
  std::vector<std::pair<Thread*, size_t>> copiers;  // each arrives once its copies up to this number have landed
};

struct Cluster {
  std::vector<Block*> blocks;  // null once a block has exited
  size_t arrived = 0;
  uint32_t generation = 0;
};

struct Block {
  Block(uint3 grid_index, const Grid& grid);

  uint3 index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  uint32_t live;
  bool may_touch_global;
  std::shared_ptr<Cluster> cluster;

  GuardedMemory memory;
  uint8_t* shared;
  size_t shared_bytes;
  std::array<NamedBarrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
};

inline Thread* running = nullptr;

// Suspends the running thread until `word` changes.
void sleep_on(const uint32_t& word, const char* what, Site at);

// Releases whatever was waiting only for the running thread, which has just exited.
void release_waiters();

Mbarrier& mbarrier_at(uint32_t address, Site at);
Mbarrier& mbarrier_to_arrive_at(uint32_t address, Site at);
void land(const Chunk& chunk);
void land_copies(Thread& thread, size_t end);

// Starts 16 bytes of a bulk copy.
void send(Mbarrier& barrier, uint32_t to, const void* from, Site at);

}  // namespace lkv::emulator
