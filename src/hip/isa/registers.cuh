// Groups of registers, and what steers the compiler's use of them.
#pragma once

#include "core/format/table.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

#if defined(__gfx950__)
constexpr bool kIsGfx950 = true;
#elif defined(__gfx942__)
constexpr bool kIsGfx950 = false;
#endif

template <int Count>
using Words = Vector<uint32_t, Count>;
using Floats4 = Vector<float, 4>;

// Eight 16-bit values of neighbouring columns.
using Packet = Words<4>;

__device__ __forceinline__ bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

__device__ __forceinline__ int count_lanes(bool condition) {
  return __builtin_popcountll(__builtin_amdgcn_ballot_w64(condition));
}
__device__ __forceinline__ int count_lower_lanes(bool condition) {
  const uint64_t lanes = __builtin_amdgcn_ballot_w64(condition);
  return static_cast<int>(__builtin_amdgcn_mbcnt_hi(lanes >> 32, __builtin_amdgcn_mbcnt_lo(lanes, 0)));
}

// The compiler moves no instruction across this, so loads stay as far ahead of their uses as they are written.
__device__ __forceinline__ void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// A use that costs no instruction. It gives a batch of loads one wait, where each would otherwise get its own.
template <class Value>
__device__ __forceinline__ void wait_for(const Value& last_loaded) {
  asm volatile("" : : "v"(last_loaded));
  keep_order();
}

// Moves a value to the half of the registers that only loads and the matrix cores can use, which leaves the other half
// to arithmetic.
template <class Value>
__device__ __forceinline__ void keep_in_agprs(Value& value) {
  asm volatile("" : "+a"(value));
}

// The same value, from which nothing can be worked out ahead. Otherwise the compiler keeps what follows from a thread's
// number in registers throughout the main loop.
__device__ __forceinline__ int fresh(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// For a pointer whose origin the compiler can't see. It would otherwise use a flat load, which also waits as LDS does.
template <class Value>
__device__ __forceinline__ Value load_global(const uint8_t* address) {
  return *(const __attribute__((address_space(1))) Value*)address;  // only this cast changes an address space
}

// The kernel's one parameter, to be read anew. Otherwise the compiler loads every field at the kernel's start, and has
// too few scalar registers to keep them.
template <class Arguments>
__device__ __forceinline__ const Arguments& fresh_arguments() {
  auto* address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Arguments*)address;
}

}  // namespace lkv::hip
