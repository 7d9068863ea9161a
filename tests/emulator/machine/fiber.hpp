// Stacks, and the switch between them. ucontext would make a system call at every switch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lkv::emulator {

// Page-aligned memory with a page that faults at either end.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  [[nodiscard]] uint8_t* end() const { return end_; }

 private:
  uint8_t* end_;
  size_t bytes_;
};

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // The next `resume` calls `entry`, which must never return.
  void start(void (*entry)());
  void resume();
  void suspend();

 private:
  GuardedMemory* stack_;
  void* mine_ = nullptr;
  void* resumer_ = nullptr;
};

}  // namespace lkv::emulator
