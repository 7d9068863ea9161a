// Stands in for src/cuda/ptx/control.cuh.
#pragma once

#include "emulator/machine.hpp"

namespace lkv::ptx {

inline void pdl_launch_dependents() {}
inline void pdl_wait() { emulator::pdl_wait(); }
inline void pause(uint32_t /*clocks*/) {}

// Not lane 0, so that no kernel comes to count on it.
inline bool elect(emulator::Site at = {}) {
  emulator::require_capability(90, at);
  emulator::meet(~0U, nullptr, nullptr, at);
  return emulator::lane() == 5;
}

template <int Registers>
void raise_registers() {
  static_assert(Registers % 8 == 0 && Registers >= 24 && Registers <= 256);
}
template <int Registers>
void lower_registers() {
  raise_registers<Registers>();
}

}  // namespace lkv::ptx
