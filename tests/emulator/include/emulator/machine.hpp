// What the substitute headers ask of the emulated machine. All but `launch` act for the running thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "cuda.h"
#include "emulator/types.hpp"

namespace lkv::emulator {

constexpr int kLanes = 32;
constexpr uint32_t kWholeWarp = ~0U;

// As a default argument, this is the caller's place in the source.
struct Site {
  const char* file;
  int line;
  Site(const char* in = __builtin_FILE(), int on = __builtin_LINE()) : file(in), line(on) {}
};

// ---- Launches

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool dependent = false;       // may start before the previous kernel ends
  bool cooperative = false;     // all blocks are resident at once
  uint32_t cluster_blocks = 1;  // neighbours along x
};

// Runs every thread to its end. Returns what went wrong, or nothing.
std::string launch(const Grid& grid, const std::function<void()>& kernel);

int sm_count();
int capability();  // 90 for 9.0

// Ends the launch.
[[noreturn]] void fault(Site at, const std::string& message);
void require_capability(int least, Site at);

// Lets other warps run, from what may be a spin loop.
void poll(Site at);
// Tells the deadlock detector that what such a loop waits for may have happened.
void note_progress();

void pdl_wait();
void check_global(const void* address, size_t alignment, Site at);

// ---- Shared memory

uint8_t* shared_memory();
uint32_t shared_address(const void* pointer, Site at);
uint8_t* shared_at(uint32_t address, size_t bytes, size_t alignment, Site at);

// ---- Warps

// Each lane's operands; null for a lane that is outside the mask or has exited.
using Operands = std::array<void*, kLanes>;
using Collective = void (*)(const Operands& lanes, Site at);

// Waits for the lanes of `mask`. The last to come runs `collective` for them all.
void meet(uint32_t mask, Collective collective, void* operands, Site at);
int lane();

// Meets the whole warp, none of which may have exited, and calls Work{}(lanes, at) with lanes[i] a T*.
template <class T, class Work>
void with_whole_warp(T& operands, Site at, Work /*work*/) {
  const Collective collective = [](const Operands& lanes, Site site) {
    std::array<T*, kLanes> typed;
    for (int i = 0; i < kLanes; ++i) {
      if (lanes[i] == nullptr) fault(site, "this instruction needs all 32 lanes");
      typed[i] = static_cast<T*>(lanes[i]);
    }
    Work{}(typed, site);
  };
  meet(kWholeWarp, collective, &operands, at);
}

// ---- Barriers

// `threads` of 0 means all that have not exited. Returns how many voted true.
uint32_t barrier(uint32_t id, uint32_t threads, bool wait, bool vote, Site at);

void mbarrier_init(uint32_t address, uint32_t arrivals, Site at);
void mbarrier_expect(uint32_t address, uint32_t bytes, Site at);
void mbarrier_arrive(uint32_t address, Site at);
bool mbarrier_test(uint32_t address, uint32_t parity, Site at);
void mbarrier_wait(uint32_t address, uint32_t parity, Site at);

// ---- Clusters

constexpr uint32_t kBlockAddresses = 1 << 24;  // from one block's shared memory to that of the next in its cluster

void cluster_arrive(Site at);
void cluster_wait(Site at);
void send_to_block(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, Site at);

// ---- Copies. Each poisons its destination when it starts, and lands only when it is waited for.

void copy_async(uint32_t to, const void* from, bool zeros, Site at);
void copy_async_commit();
void copy_async_wait(size_t pending);
void copy_async_arrive(uint32_t barrier, Site at);
void copy_async_track(uint32_t barrier, Site at);
void tma_bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, Site at);
void tma_bulk_store(void* to, uint32_t from, uint32_t bytes, Site at);  // which reads its source only then
void finish_tma_stores();
void tma_tensor_copy(uint32_t to, const CUtensorMap* opaque, const int32_t* corner, int rank, uint32_t barrier,
                     Site at);

}  // namespace lkv::emulator
