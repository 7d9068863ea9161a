// Stands in for src/cuda/ptx/thread_copy.cuh.
#pragma once

#include <cstring>

#include "emulator/machine.hpp"

namespace lkv::ptx {

// Unlike the others, this one lands at once.
inline void copy_async_word(uint32_t to, const void* from, uint32_t bytes = 4, emulator::Site at = {}) {
  emulator::check_global(from, 4, at);
  uint8_t* word = emulator::shared_at(to, 4, 4, at);
  std::memset(word, 0, 4);
  if (bytes > 0) std::memcpy(word, from, bytes);
}

inline void copy_async_cached(uint32_t to, const void* from, emulator::Site at = {}) {
  emulator::copy_async(to, from, false, at);
}

inline void copy_async(uint32_t to, const void* from, uint64_t /*policy*/, emulator::Site at = {}) {
  emulator::copy_async(to, from, false, at);
}

}  // namespace lkv::ptx
