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

template <Element A, Element B = A, Major MajorB = Major::kK, class Sum, int Count>
void wgmma(Sum (&d)[Count], const uint32_t (&a)[4], Descriptor b, bool add, emulator::Site at = {}) {
  check_wgmma<A, B, Major::kK, MajorB, Sum, Count>();
  emulator::wgmma_start({2 * Count, A, B, Major::kK, MajorB, false, add, 0, bits_as<uint64_t>(b)}, d, a, at);
}

template <Element A, Element B = A, Major MajorA = Major::kK, Major MajorB = Major::kK, class Sum, int Count>
void wgmma_shared(Sum (&d)[Count], Descriptor a, Descriptor b, bool add, emulator::Site at = {}) {
  check_wgmma<A, B, MajorA, MajorB, Sum, Count>();
  emulator::wgmma_start({2 * Count, A, B, MajorA, MajorB, true, add, bits_as<uint64_t>(a), bits_as<uint64_t>(b)}, d,
                        nullptr, at);
}

}  // namespace lkv::ptx
