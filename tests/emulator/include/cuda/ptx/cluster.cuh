// Stands in for src/cuda/ptx/cluster.cuh.
#pragma once

#include "emulator/machine.hpp"

namespace lkv::ptx {

inline void cluster_arrive(emulator::Site at = {}) { emulator::cluster_arrive(at); }
inline void cluster_wait(emulator::Site at = {}) { emulator::cluster_wait(at); }

inline uint32_t in_block(uint32_t address, uint32_t rank) { return address + rank * emulator::kBlockAddresses; }

template <class Words>
void send(uint32_t to, Words words, uint32_t barrier, emulator::Site at = {}) {
  emulator::send_to_block(to, &words, sizeof(words), barrier, at);
}

}  // namespace lkv::ptx
