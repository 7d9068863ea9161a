// Stands in for src/cuda/ptx/global.cuh.
#pragma once

#include <cstring>

#include "core/portable.hpp"
#include "emulator/builtins.hpp"

namespace lkv::ptx {

inline uint32_t load_byte(const uint8_t* from, emulator::Site at = {}) { return __ldg(from, at); }
template <int Words>
void load_words(uint32_t* to, const uint8_t* from, emulator::Site at = {}) {
  emulator::check_global(from, sizeof(uint32_t) * Words, at);
  std::memcpy(to, from, sizeof(uint32_t) * Words);
}

inline void prefetch(const void* byte, emulator::Site at = {}) { emulator::check_global(byte, 1, at); }
inline void prefetch_to_l2(const void* byte, emulator::Site at = {}) { prefetch(byte, at); }

inline uint32_t load_acquire(const uint32_t* from, emulator::Site at = {}) {
  emulator::poll(at);
  return __ldg(from, at);
}
inline void add_release(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
inline void fence_acq_rel() {}

}  // namespace lkv::ptx
