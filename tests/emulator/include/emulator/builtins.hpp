// CUDA's built-in device functions, for a host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "emulator/machine.hpp"

// ---- Bits and numbers

inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int32_t x) { return std::bit_cast<float>(x); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline int32_t __float_as_int(float x) { return std::bit_cast<int32_t>(x); }
inline int __popc(uint32_t x) { return std::popcount(x); }
inline int __clz(uint32_t x) { return std::countl_zero(x); }
inline int __ffs(uint32_t x) { return __builtin_ffs(static_cast<int>(x)); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return static_cast<uint32_t>(uint64_t{a} * b >> 32); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (shift % 32));
}
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) << (shift % 32) >> 32);
}
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xffff, b & 0xffff);
}
inline uint32_t __vminu2(uint32_t a, uint32_t b) { return ~__vmaxu2(~a, ~b); }
inline uint32_t __vsubus4(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  for (uint32_t byte = 0xff; byte != 0; byte <<= 8) result |= (a & byte) > (b & byte) ? (a & byte) - (b & byte) : 0;
  return result;
}
inline uint32_t __vimax3_u16x2(uint32_t a, uint32_t b, uint32_t c) { return __vmaxu2(__vmaxu2(a, b), c); }
inline uint32_t __vimin3_u16x2(uint32_t a, uint32_t b, uint32_t c) { return __vminu2(__vminu2(a, b), c); }
inline uint32_t __viaddmax_s16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    return static_cast<uint16_t>(
        std::max(static_cast<int16_t>((a >> shift) + (b >> shift)), static_cast<int16_t>(c >> shift)));
  };
  return uint32_t{half(16)} << 16 | half(0);
}
inline int __ffsll(int64_t x) { return __builtin_ffsll(x); }
inline float __fadd_ru(float a, float b) {
  const float sum = a + b;
  return sum < static_cast<long double>(a) + b ? std::nextafter(sum, INFINITY) : sum;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline int __float2int_rn(float x) { return static_cast<int>(std::lrint(x)); }

template <class A, class B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
constexpr auto max(A a, B b) {
  if constexpr (std::is_floating_point_v<A>)
    return std::fmax(a, b);
  else
    return std::max<std::common_type_t<A, B, int>>(a, b);
}
template <class A, class B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
constexpr auto min(A a, B b) {
  if constexpr (std::is_floating_point_v<A>)
    return std::fmin(a, b);
  else
    return std::min<std::common_type_t<A, B, int>>(a, b);
}
using std::isfinite;
using std::isinf;
using std::isnan;

// ---- Memory

inline bool __isGlobal(const void*) { return true; }

template <class T>
T __ldg(const T* from, lkv::emulator::Site at = {}) {
  lkv::emulator::check_global(from, sizeof(T), at);
  return *from;
}
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(uint32_t /*nanoseconds*/, lkv::emulator::Site at = {}) { lkv::emulator::poll(at); }
[[noreturn]] inline void __trap(lkv::emulator::Site at = {}) { lkv::emulator::fault(at, "trap"); }

#define LKV_ATOMIC(NAME, RESULT)                      \
  template <class T>                                  \
  T NAME(T* address, std::type_identity_t<T> value) { \
    const T old = *address;                           \
    *address = RESULT;                                \
    lkv::emulator::note_progress();                   \
    return old;                                       \
  }
LKV_ATOMIC(atomicAdd, old + value)
LKV_ATOMIC(atomicMax, std::max(old, value))
LKV_ATOMIC(atomicMin, std::min(old, value))
LKV_ATOMIC(atomicOr, old | value)
LKV_ATOMIC(atomicExch, value)
LKV_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef LKV_ATOMIC

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value, lkv::emulator::Site at = {}) {
  lkv::emulator::poll(at);
  return *address == expected ? atomicExch(address, value) : *address;
}

// ---- Warps and blocks

namespace lkv::emulator {

template <class T>
T shuffle(uint32_t mask, T value, int source, Site at) {
  struct Lane {
    T value;
    int source;
    T result;
  } mine{value, source, {}};
  const Collective collective = [](const Operands& lanes, Site /*at*/) {
    for (void* operands : lanes) {
      if (operands == nullptr) continue;
      auto& to = *static_cast<Lane*>(operands);
      const auto* from = static_cast<const Lane*>(lanes[to.source]);
      if (from != nullptr)
        to.result = from->value;
      else
        std::memset(&to.result, 0xff, sizeof(T));
    }
  };
  meet(mask, collective, &mine, at);
  return mine.result;
}

template <class T, class Combine>
T reduce(uint32_t mask, T value, Site at, Combine /*combine*/) {
  const Collective collective = [](const Operands& lanes, Site /*at*/) {
    T result{};
    bool first = true;
    for (void* operand : lanes) {
      if (operand == nullptr) continue;
      result = first ? *static_cast<T*>(operand) : Combine{}(result, *static_cast<T*>(operand));
      first = false;
    }
    for (void* operand : lanes) {
      if (operand != nullptr) *static_cast<T*>(operand) = result;
    }
  };
  meet(mask, collective, &value, at);
  return value;
}

}  // namespace lkv::emulator

// A source outside the lane's own group of `width` leaves it its own value.
#define LKV_SHUFFLE(NAME, SOURCE)                                                               \
  template <class T>                                                                            \
  auto NAME(uint32_t mask, T value, int operand, int width = 32, lkv::emulator::Site at = {}) { \
    const int lane = lkv::emulator::lane();                                                     \
    const int source = SOURCE;                                                                  \
    const bool inside = source >= 0 && source / width == lane / width;                          \
    return lkv::emulator::shuffle(mask, +value, inside ? source : lane, at);                    \
  }
LKV_SHUFFLE(__shfl_sync, lane / width * width + (operand & (width - 1)))
LKV_SHUFFLE(__shfl_xor_sync, lane ^ operand)
LKV_SHUFFLE(__shfl_up_sync, lane - operand)
LKV_SHUFFLE(__shfl_down_sync, lane + operand)
#undef LKV_SHUFFLE

#define LKV_REDUCE(NAME, RESULT)                                                         \
  template <std::integral T>                                                             \
    requires(sizeof(T) == 4)                                                             \
  T NAME(uint32_t mask, T value, lkv::emulator::Site at = {}) {                          \
    return lkv::emulator::reduce(mask, value, at, [](T a, T b) -> T { return RESULT; }); \
  }
LKV_REDUCE(__reduce_add_sync, static_cast<uint32_t>(a) + static_cast<uint32_t>(b))
LKV_REDUCE(__reduce_max_sync, std::max(a, b))
LKV_REDUCE(__reduce_min_sync, std::min(a, b))
LKV_REDUCE(__reduce_or_sync, a | b)
LKV_REDUCE(__reduce_and_sync, (a & b))
#undef LKV_REDUCE

inline uint32_t __ballot_sync(uint32_t mask, int vote, lkv::emulator::Site at = {}) {
  return __reduce_or_sync(mask, vote != 0 ? 1U << lkv::emulator::lane() : 0U, at);
}
inline int __any_sync(uint32_t mask, int vote, lkv::emulator::Site at = {}) {
  return __ballot_sync(mask, vote, at) != 0;
}
inline int __all_sync(uint32_t mask, int vote, lkv::emulator::Site at = {}) {
  return __ballot_sync(mask, vote == 0, at) == 0;
}
inline void __syncwarp(uint32_t mask = lkv::emulator::kWholeWarp, lkv::emulator::Site at = {}) {
  lkv::emulator::meet(mask, nullptr, nullptr, at);
}

inline int __syncthreads_count(int vote, lkv::emulator::Site at = {}) {
  return static_cast<int>(lkv::emulator::barrier(0, 0, true, vote != 0, at));
}
inline void __syncthreads(lkv::emulator::Site at = {}) { __syncthreads_count(0, at); }
inline int __syncthreads_or(int vote, lkv::emulator::Site at = {}) { return __syncthreads_count(vote, at) != 0; }
inline int __syncthreads_and(int vote, lkv::emulator::Site at = {}) { return __syncthreads_count(vote == 0, at) == 0; }
