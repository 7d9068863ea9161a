// Stands in for src/cuda/ptx/global.cuh.
#pragma once

#include <cstring>

#include "core/portable.hpp"
#include "emulator/builtins.hpp"

namespace lkv::ptx {

inline void prefetch_l2(const void* /*address*/) {}
inline void bulk_prefetch_l2(const void* address, uint32_t bytes, emulator::Site at = {}) {
  emulator::require_capability(90, at);
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0)
    emulator::fault(at, "a bulk prefetch is not aligned to 16 bytes");
}

template <class T>
T load_l2(const T* from, emulator::Site at = {}) {
  return __ldg(from, at);
}

inline uint32_t load_acquire(const uint32_t* from, emulator::Site at = {}) {
  emulator::poll(at);
  return __ldg(from, at);
}
inline void store_release(uint32_t* to, uint32_t value) { atomicExch(to, value); }
inline void add_release(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
inline uint32_t fetch_add_acq_rel(uint32_t* to, uint32_t value) { return atomicAdd(to, value); }
inline uint32_t fetch_inc_acq_rel(uint32_t* to, uint32_t last) { return atomicInc(to, last); }
inline void fence_acq_rel() {}

}  // namespace lkv::ptx
