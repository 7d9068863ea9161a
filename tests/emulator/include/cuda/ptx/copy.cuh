// Stands in for src/cuda/ptx/copy.cuh.
#pragma once

#include "emulator/machine.hpp"

namespace lkv::ptx {

template <int ToOffset = 0, int FromOffset = ToOffset>
void copy_async_or_zero(uint32_t to, const void* from, uint32_t copy, emulator::Site at = {}) {
  emulator::copy_async(to + ToOffset, static_cast<const uint8_t*>(from) + FromOffset, copy == 0, at);
}
template <int Lines, int Stride = 128>
void copy_lines_or_zeros(uint32_t to, const void* from, uint32_t copy, emulator::Site at = {}) {
  for (int i = 0; i < Lines; ++i)
    copy_async_or_zero(to + Stride * i, static_cast<const uint8_t*>(from) + 128 * i, copy, at);
}
inline void copy_async_commit() { emulator::copy_async_commit(); }
template <int Pending>
void copy_async_wait() {
  emulator::copy_async_wait(Pending);
}
inline void copy_async_arrive(uint32_t barrier, emulator::Site at = {}) { emulator::copy_async_arrive(barrier, at); }
inline void copy_async_track(uint32_t barrier, emulator::Site at = {}) { emulator::copy_async_track(barrier, at); }

inline uint64_t evict_first_policy() { return 0; }
inline uint64_t evict_normal_policy() { return 0; }

inline void tma_bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, uint64_t /*policy*/,
                          emulator::Site at = {}) {
  emulator::tma_bulk_copy(to, from, bytes, barrier, at);
}

inline void tma_bulk_store(void* to, uint32_t from, uint32_t bytes, uint64_t /*policy*/, emulator::Site at = {}) {
  emulator::tma_bulk_store(to, from, bytes, at);
}
inline void finish_tma_stores() { emulator::finish_tma_stores(); }

inline void tma_tensor_copy(uint32_t to, const CUtensorMap* map, const int32_t (&corner)[4], uint32_t barrier,
                            uint64_t /*policy*/, emulator::Site at = {}) {
  emulator::tma_tensor_copy(to, map, corner, 4, barrier, at);
}
inline void prefetch_tensor_map(const CUtensorMap* /*map*/) {}

}  // namespace lkv::ptx
