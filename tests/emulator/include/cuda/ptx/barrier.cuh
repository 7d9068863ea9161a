// Stands in for src/cuda/ptx/barrier.cuh.
#pragma once

#include "emulator/machine.hpp"

namespace lkv::ptx {

inline void barrier_sync(uint32_t id, uint32_t threads, emulator::Site at = {}) {
  emulator::barrier(id, threads, true, false, at);
}
inline void barrier_sync_unaligned(uint32_t id, uint32_t threads, emulator::Site at = {}) {
  barrier_sync(id, threads, at);
}
inline void barrier_arrive(uint32_t id, uint32_t threads, emulator::Site at = {}) {
  emulator::barrier(id, threads, false, false, at);
}
inline bool barrier_any(uint32_t id, uint32_t threads, bool mine, emulator::Site at = {}) {
  return emulator::barrier(id, threads, true, mine, at) != 0;
}

inline void mbarrier_init(uint32_t barrier, uint32_t arrivals, emulator::Site at = {}) {
  emulator::mbarrier_init(barrier, arrivals, at);
}
inline void mbarrier_arrive(uint32_t barrier, emulator::Site at = {}) { emulator::mbarrier_arrive(barrier, at); }
inline void mbarrier_wait(uint32_t barrier, uint32_t parity, emulator::Site at = {}) {
  emulator::mbarrier_wait(barrier, parity, at);
}
inline bool mbarrier_test(uint32_t barrier, uint32_t parity, emulator::Site at = {}) {
  return emulator::mbarrier_test(barrier, parity, at);
}
inline void mbarrier_expect(uint32_t barrier, uint32_t bytes, emulator::Site at = {}) {
  emulator::mbarrier_expect(barrier, bytes, at);
}
inline void mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes, emulator::Site at = {}) {
  emulator::mbarrier_expect(barrier, bytes, at);
  emulator::mbarrier_arrive(barrier, at);
}
inline void async_proxy_fence(emulator::Site at = {}) { emulator::require_capability(90, at); }

}  // namespace lkv::ptx
