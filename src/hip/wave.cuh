// The wave of 64 lanes, as a Wave for the code in src/gpu.
#pragma once

#include <cstdint>

#include "core/format/codec.hpp"
#include "gpu/wave.cuh"
#include "hip/amdgcn.hpp"

namespace lkv::hip {

// Moves a value on which all lanes agree to a scalar register.
__device__ __forceinline__ int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

struct Wave {
  static constexpr int kLanes = 64;

  __device__ static int lane() { return thread_index() % kLanes; }
  __device__ static int index() { return uniform(thread_index() / kLanes); }
  __device__ static int count() { return hidden_arguments()->group_size[0] / kLanes; }
  __device__ static int block() { return block_index(); }
  __device__ static int blocks() { return hidden_arguments()->block_count[0]; }

  template <class Value>
  __device__ static Value shuffle(Value value, int lane) {
    if constexpr (sizeof(Value) == 8) {
      const auto halves = bits_as<int2>(value);
      return bits_as<Value>(int2{shuffle(halves.x, lane), shuffle(halves.y, lane)});
    } else {
      return bits_as<Value>(__builtin_amdgcn_ds_bpermute(4 * lane, bits_as<int>(value)));
    }
  }
  template <class Value>
  __device__ static Value shuffle_xor(Value value, int bits) {
    return shuffle(value, lane() ^ bits);
  }
  __device__ static uint32_t reduce_max(uint32_t bits) {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) bits = max(bits, shuffle_xor(bits, step));
    return bits;
  }
  __device__ static const uint8_t* pinned(const uint8_t* pointer) { return pointer; }

  __device__ static int floor_log2(int x) { return 31 - __builtin_clz(x); }
  __device__ static float ex2(float x) { return __builtin_amdgcn_exp2f(x); }
  __device__ static float lg2(float x) { return __builtin_amdgcn_logf(x); }
  __device__ static float rcp(float x) { return __builtin_amdgcn_rcpf(x); }

  // The codecs' own rounding gives the CPU's bytes on both targets, NaN included. No main loop comes here, and gfx942
  // has no instruction for bf16 or e4m3fn.
  __device__ static uint32_t f16x2_from_floats(float low, float high) { return fp16(low) | fp16(high) << 16; }
  __device__ static uint32_t bf16x2_from_floats(float low, float high) {
    return to_bf16(low) | uint32_t{to_bf16(high)} << 16;
  }
  __device__ static uint32_t e4m3x2_from_floats(float low, float high) {
    return to_e4m3(low) | uint32_t{to_e4m3(high)} << 8;
  }
  __device__ static float2 floats_from_f16x2(uint32_t pair) {
    const auto halves = bits_as<Vector<_Float16, 2>>(pair);
    return {static_cast<float>(halves.x), static_cast<float>(halves.y)};
  }

  // A kernel starts only once the stream's previous one has ended.
  __device__ static void pdl_wait() {}
  __device__ static void pdl_launch_dependents() {}

 private:
  __device__ static uint32_t fp16(float value) {
    return __builtin_isnan(value) ? kNan16 : bits_as<uint16_t>(static_cast<_Float16>(value));
  }
};

// The sum of the values of this lane and those below it.
__device__ __forceinline__ int64_t sum_through_lane(int64_t value) {
#pragma unroll
  for (int step = 1; step < Wave::kLanes; step *= 2) {
    const int64_t below = Wave::shuffle(value, max(Wave::lane() - step, 0));
    if (Wave::lane() >= step) value += below;
  }
  return value;
}

}  // namespace lkv::hip
