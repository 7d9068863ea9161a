// Stands in for src/cuda/ptx/cluster.cuh.
#pragma once

#include <cstring>

#include "core/portable.hpp"
#include "emulator/machine.hpp"

namespace lkv::ptx {

using emulator::cluster_rank;
using emulator::cluster_size;

inline void cluster_arrive(emulator::Site at = {}) { emulator::cluster_arrive(at); }
inline void cluster_wait(emulator::Site at = {}) { emulator::cluster_wait(at); }

inline uint32_t remote_address(uint32_t address, uint32_t rank, emulator::Site at = {}) {
  return emulator::remote_address(address, rank, at);
}

template <class T>
T load_remote(uint32_t from, emulator::Site at = {}) {
  T value;
  std::memcpy(&value, emulator::remote_at(from, sizeof(T), at), sizeof(T));
  return value;
}

template <class T>
void store_remote(uint32_t to, const T& value, emulator::Site at = {}) {
  std::memcpy(emulator::remote_at(to, sizeof(T), at), &value, sizeof(T));
}

}  // namespace lkv::ptx
