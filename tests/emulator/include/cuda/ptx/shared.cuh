// Stands in for src/cuda/ptx/shared.cuh.
#pragma once

#include <cstring>

#include "core/portable.hpp"
#include "emulator/machine.hpp"

namespace lkv::ptx {

inline uint8_t* dynamic_shared() { return emulator::shared_memory(); }
inline uint32_t shared_address(const void* pointer, emulator::Site at = {}) {
  return emulator::shared_address(pointer, at);
}

inline void* shared_pointer(uint32_t address) {
  return dynamic_shared() + (address - shared_address(dynamic_shared()));
}

template <class T>
T load_shared(uint32_t from, emulator::Site at = {}) {
  T value;
  std::memcpy(&value, emulator::shared_at(from, sizeof(T), sizeof(T), at), sizeof(T));
  return value;
}

template <class T>
void store_shared(uint32_t to, const T& value, emulator::Site at = {}) {
  std::memcpy(emulator::shared_at(to, sizeof(T), sizeof(T), at), &value, sizeof(T));
}

}  // namespace lkv::ptx
