// Stands in for src/cuda/ptx/wgmma.cuh.
#pragma once

#include "core/portable.hpp"
#include "emulator/products.hpp"

namespace lkv::ptx {

inline void wgmma_fence() {}
inline void wgmma_commit(emulator::Site at = {}) { emulator::wgmma_commit(at); }
template <int Pending>
void wgmma_wait(emulator::Site at = {}) {
  emulator::wgmma_wait(Pending, at);
}

template <class T>
void pin(T& /*registers*/) {}

template <Element Type, Major MajorB = Major::kK, int Count>
void wgmma(float (&d)[Count], const uint32_t (&a)[4], Descriptor b, bool add, emulator::Site at = {}) {
  emulator::wgmma_start({2 * Count, Type, Major::kK, MajorB, false, add, 0, b.base + b.step}, d, a, at);
}

template <Element Type, Major MajorA = Major::kK, Major MajorB = Major::kK, int Count>
void wgmma_shared(float (&d)[Count], Descriptor a, Descriptor b, bool add, emulator::Site at = {}) {
  emulator::wgmma_start({2 * Count, Type, MajorA, MajorB, true, add, a.base + a.step, b.base + b.step}, d, nullptr, at);
}

template <Element TypeA, int Count>
void wgmma_fp8(float (&d)[Count], const uint32_t (&a)[4], Descriptor b, bool add, emulator::Site at = {}) {
  static_assert(is_fp8(TypeA));
  wgmma<TypeA>(d, a, b, add, at);
}

}  // namespace lkv::ptx
