// Shared memory, addressed by 32-bit offsets.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv::ptx {

// All of a kernel's shared memory. Kernels declare none statically, which is what keeps this aligned.
__device__ __forceinline__ uint8_t* dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

// T is any plain type of 1, 2, 4, 8 or 16 bytes, and the address is a multiple of its size.
template <class T>
__device__ __forceinline__ T load_shared(uint32_t from) {
  if constexpr (sizeof(T) == 16) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return bits_as<T>(v);
  } else if constexpr (sizeof(T) == 8) {
    uint2 v;
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
    return bits_as<T>(v);
  } else if constexpr (sizeof(T) == 4) {
    uint32_t v;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(from) : "memory");
    return bits_as<T>(v);
  } else if constexpr (sizeof(T) == 2) {
    uint32_t v;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(from) : "memory");
    __builtin_assume(v <= 0xffff);  // spares a mask when the caller widens it again
    return bits_as<T>(static_cast<uint16_t>(v));
  } else {
    uint32_t v;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(from) : "memory");
    __builtin_assume(v <= 0xff);
    return bits_as<T>(static_cast<uint8_t>(v));
  }
}

template <class T>
__device__ __forceinline__ void store_shared(uint32_t to, const T& value) {
  if constexpr (sizeof(T) == 16) {
    const auto v = bits_as<uint4>(value);
    asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    const auto v = bits_as<uint2>(value);
    asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(to), "r"(v.x), "r"(v.y) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(bits_as<uint32_t>(value)) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(bits_as<uint16_t>(value)) : "memory");
  } else {
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(to), "r"(uint32_t{bits_as<uint8_t>(value)}) : "memory");
  }
}

}  // namespace lkv::ptx
