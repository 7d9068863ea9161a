// Runs a grid: which blocks are resident, which warp goes next, and what to say when none can.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>

#include "state.hpp"

namespace lkv::emulator {
namespace {

// Rounds of the scheduler in which spin loops may see nothing happen.
constexpr int kPatience = 50000;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : otherwise;
}

uint3 unravel(uint64_t i, dim3 sizes) {
  return {static_cast<uint32_t>(i % sizes.x), static_cast<uint32_t>(i / sizes.x % sizes.y),
          static_cast<uint32_t>(i / sizes.x / sizes.y)};
}

std::string name_of(Site site) {
  const char* slash = std::strrchr(site.file, '/');
  return text(slash != nullptr ? slash + 1 : site.file, ":", site.line);
}

std::string name_of(const Warp& warp) {
  const Block& block = *warp.lanes[0]->block;
  return text("block (", block.index.x, ", ", block.index.y, ", ", block.index.z, ") warp ",
              &warp - block.warps.data());
}

std::string state_of(const Thread& thread) {
  std::string state = text("waits for ", thread.waits_for, " at ", name_of(thread.site));
  if (thread.mbarrier == 0) return state;
  const Mbarrier& barrier = thread.block->mbarriers.at(thread.mbarrier);
  return text(state, " (offset ", thread.mbarrier - kSharedBase, ", in phase ", barrier.phase, ", lacking ",
              barrier.pending, " arrivals and ", barrier.bytes, " bytes)");
}

// What must hold once a block's last thread has exited.
void check_finished(const Block& block) {
  const Site at = running->site;
  if (!block.may_touch_global) fault(at, "a block of a dependent launch never waited for the previous kernel");
  for (const auto& [address, barrier] : block.mbarriers) {
    if (!barrier.chunks.empty()) fault(at, "the block exits with a copy that nothing waited for");
  }
  for (size_t w = 0; w < block.warps.size(); ++w) {
    if (!block.warps[w].products.empty()) fault(block.warps[w].products[0].site, "nothing waited for this wgmma");
    if (block.warps[w].product_digest != block.warps[w / 4 * 4].product_digest) {
      fault(at, text("the warps of warpgroup ", w / 4, " did not all issue the same wgmma instructions"));
    }
  }
  if (std::any_of(block.shared + block.shared_bytes, block.memory.end(), [](uint8_t b) { return b != kPoison; })) {
    fault(at, "the block wrote past the end of its shared memory");
  }
}

class Scheduler {
 public:
  static inline Scheduler* active = nullptr;

  Scheduler(const Grid& grid, const std::function<void()>& kernel, uint32_t seed)
      : grid_(grid), kernel_(kernel), random_(seed) {
    waiting_.resize(uint64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z / grid.cluster_blocks);
    std::iota(waiting_.begin(), waiting_.end(), 0);
    std::shuffle(waiting_.begin(), waiting_.end(), random_);
    // Other kernels may hold any number of SMs, so only a cooperative launch can count on more than one block.
    const int blocks = setting("LATENTKV_EMULATOR_RESIDENT", 1 + static_cast<int>(random_() % std::min(sm_count(), 8)));
    room_ = grid.cooperative ? waiting_.size() : static_cast<size_t>(std::max(blocks, 1));
  }

  std::string run() {
    blockDim = grid_.threads;
    gridDim = grid_.blocks;
    for (admit(); !resident_.empty() && error_.empty(); admit()) {
      std::shuffle(warps_.begin(), warps_.end(), random_);
      bool moved = false;
      polled_ = false;
      for (Warp* warp : warps_) moved |= run_slice(*warp);
      idle_rounds_ += polled_ ? 1 : 0;
      if (error_.empty() && (!moved || idle_rounds_ > kPatience)) return deadlock_report();
    }
    return error_;
  }

  void stop(std::string error) { error_ = std::move(error); }
  void note_progress() { idle_rounds_ = 0; }
  void note_poll() { polled_ = slice_over_ = true; }

 private:
  static void thread_main() {
    active->kernel_();
    Thread& self = *running;
    self.exited = true;
    release_waiters();
    if (self.block->live == 0) {
      check_finished(*self.block);
      std::ranges::replace(self.block->cluster->blocks, self.block, nullptr);
    }
    active->note_progress();
    self.fiber.suspend();
  }

  void admit() {
    const size_t finished = std::erase_if(resident_, [](const auto& block) { return block->live == 0; });
    if (finished == 0 && !resident_.empty()) return;
    for (; resident_.size() < room_ && !waiting_.empty(); waiting_.pop_back()) {
      const auto cluster = std::make_shared<Cluster>();
      for (uint32_t rank = 0; rank < grid_.cluster_blocks; ++rank) {
        const uint3 index = unravel(waiting_.back() * grid_.cluster_blocks + rank, grid_.blocks);
        Block& block = *resident_.emplace_back(std::make_unique<Block>(index, grid_));
        block.cluster = cluster;
        cluster->blocks.push_back(&block);
        for (Thread& thread : block.threads) thread.fiber.start(thread_main);
      }
    }
    warps_.clear();
    for (const auto& block : resident_) {
      for (Warp& warp : block->warps) warps_.push_back(&warp);
    }
  }

  // Slices of very different lengths let one warp get far ahead, and lanes go in either order: both show races.
  bool run_slice(const Warp& warp) {
    const uint32_t choice = random_();
    const size_t count = warp.lanes.size();
    bool moved = false;
    slice_over_ = false;
    for (int passes = 1 << (choice / 2 % 10); passes > 0 && !slice_over_; --passes) {
      bool any = false;
      for (size_t i = 0; i < count && error_.empty(); ++i)
        any |= resume(*warp.lanes[choice % 2 == 0 ? i : count - 1 - i]);
      if (!any) break;
      moved = true;
    }
    return moved;
  }

  static bool resume(Thread& thread) {
    if (thread.exited || (thread.watched != nullptr && *thread.watched == thread.seen)) return false;
    thread.watched = nullptr;
    running = &thread;
    threadIdx = thread.index;
    blockIdx = thread.block->index;
    thread.fiber.resume();
    return true;
  }

  [[nodiscard]] std::string deadlock_report() const {
    std::map<std::string, std::map<std::string, int>> states;
    for (const Warp* warp : warps_) {
      for (const Thread* thread : warp->lanes) {
        if (!thread->exited) ++states[name_of(*warp)][state_of(*thread)];
      }
    }
    std::string report = text("deadlock, with ", waiting_.size() * grid_.cluster_blocks, " blocks not yet resident");
    for (const auto& [warp, counts] : states) {
      for (const auto& [state, lanes] : counts) report += text("\n  ", warp, " (", lanes, " lanes) ", state);
    }
    return report;
  }

  const Grid& grid_;
  const std::function<void()>& kernel_;
  std::mt19937 random_;
  std::vector<uint64_t> waiting_;  // clusters
  std::vector<std::unique_ptr<Block>> resident_;
  std::vector<Warp*> warps_;
  size_t room_;
  int idle_rounds_ = 0;
  bool polled_ = false;
  bool slice_over_ = false;
  std::string error_;
};

}  // namespace

Block::Block(uint3 grid_index, const Grid& grid)
    : index(grid_index),
      threads(size_t{grid.threads.x} * grid.threads.y * grid.threads.z),
      warps((threads.size() + kLanes - 1) / kLanes),
      live(static_cast<uint32_t>(threads.size())),
      may_touch_global(!grid.dependent),
      memory(grid.shared_bytes),
      shared(memory.end() - (grid.shared_bytes + 1023) / 1024 * 1024),
      shared_bytes(grid.shared_bytes) {
  std::fill(shared, memory.end(), kPoison);
  for (size_t i = 0; i < threads.size(); ++i) {
    Thread& thread = threads[i];
    thread.block = this;
    thread.warp = &warps[i / kLanes];
    thread.index = unravel(i, grid.threads);
    thread.lane = static_cast<int>(i % kLanes);
    thread.warp->lanes.push_back(&thread);
    thread.warp->live |= 1U << thread.lane;
  }
}

std::string launch(const Grid& grid, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  static uint32_t next_seed = setting("LATENTKV_EMULATOR_SEED", 1);
  const std::scoped_lock lock(one_at_a_time);
  const uint32_t seed = next_seed++;
  Scheduler scheduler(grid, kernel, seed);
  Scheduler::active = &scheduler;
  const std::string error = scheduler.run();
  Scheduler::active = nullptr;
  return error.empty() ? error : text("emulator (seed ", seed, "): ", error);
}

int sm_count() {
  static const int count = std::max(setting("LATENTKV_EMULATOR_SMS", 6), 1);
  return count;
}

int capability() {
  static const int number = setting("LATENTKV_EMULATOR_CAPABILITY", 90);
  return number;
}

void fault(Site at, const std::string& message) {
  Scheduler::active->stop(
      text(message, " (", name_of(at), ", ", name_of(*running->warp), " lane ", running->lane, ")"));
  running->fiber.suspend();
  std::abort();  // nothing resumes a thread after a fault
}

void require_capability(int least, Site at) {
  if (capability() < least)
    fault(at, text("this instruction needs sm_", least, ", and the device is sm_", capability()));
}

void sleep_on(const uint32_t& word, const char* what, Site at) {
  Thread& self = *running;
  self.watched = &word;
  self.seen = word;
  self.waits_for = what;
  self.site = at;
  self.fiber.suspend();
}

void poll(Site at) {
  running->waits_for = "a value in global memory";
  running->site = at;
  Scheduler::active->note_poll();
  running->fiber.suspend();
}

void note_progress() { Scheduler::active->note_progress(); }

}  // namespace lkv::emulator
