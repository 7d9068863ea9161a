// Stands in for src/cuda/ptx/global.cuh.
#pragma once

#include <cstring>

#include "core/portable.hpp"
#include "emulator/builtins.hpp"

namespace lkv::ptx {

inline void prefetch(const void* byte, emulator::Site at = {}) { emulator::check_global(byte, 1, at); }

inline uint32_t load_acquire(const uint32_t* from, emulator::Site at = {}) {
  emulator::poll(at);
  return __ldg(from, at);
}
inline void add_release(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
inline void fence_acq_rel() {}

}  // namespace lkv::ptx
