// Adding up partial results, eight columns of a row at a time. Split-KV's combine and `merge` both do it with this.
#pragma once

#include <cfloat>

#include "core/schedule/softmax_state.hpp"
#include "gpu/wave.cuh"
#include "gpu/workspace.hpp"

namespace lkv::gpu {

using Columns = float[kPacketColumns];

// The decode kernels work in base 2.
template <class Wave>
struct BinaryLog {
  static constexpr float kNoScore = gpu::kNoScore;
  __device__ static float ratio(float from, float to) { return Wave::ex2(from - to); }
  __device__ static float log(float value) { return Wave::lg2(value); }
  __device__ static float reciprocal(float value) { return Wave::rcp(value); }
};

// A caller's parts come in base e. Only their differences are converted, which keeps the bits of a large `lse`.
template <class Wave>
struct CallersLog : BinaryLog<Wave> {
  static constexpr float kNoScore = -FLT_MAX;
  __device__ static float ratio(float from, float to) { return Wave::ex2((from - to) * kLog2E); }
  __device__ static float log(float value) { return Wave::lg2(value) * kLn2; }
};

// A packet as the workspace holds it. It has no default values, since nvcc 13.0 applies those only to the first row of
// a two-dimensional array.
struct StoredPacket {
  uint4 values;
  uint32_t exponent;
  float log_sum;
};

// One packet's running sum over partial results.
template <class Wave, class Log = BinaryLog<Wave>>
struct MergedPacket {
  Columns values = {};
  BasicSoftmaxState<Log> state;

  __device__ void raise_to(float target) {
    const float rescale = state.raise_to(target);
#pragma unroll
    for (float& value : values) value *= rescale;
  }

  // A normalized part, whose values are `scale` times those given.
  __device__ void add(float log_sum, const Columns& part, float scale = 1) {
    const float factor = state.add(log_sum) * scale;
#pragma unroll
    for (int i = 0; i < kPacketColumns; ++i) values[i] += factor * part[i];
  }

  __device__ void add(const StoredPacket& stored) {
    const uint32_t words[4] = {stored.values.x, stored.values.y, stored.values.z, stored.values.w};
    Columns part;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Wave::floats_from_f16x2(words[i]);
      part[2 * i] = pair.x;
      part[2 * i + 1] = pair.y;
    }
    add(stored.log_sum, part, bits_as<float>(stored.exponent << 23));
  }

  // Adds the first `count` packets. The lanes that lie a multiple of `lane_step` apart take the same row max.
  template <bool First, int Count>
  __device__ void add(const StoredPacket (&packets)[Count], int count, int lane_step) {
    float target = state.row_max;
#pragma unroll
    for (const StoredPacket& packet : packets) target = fmaxf(target, packet.log_sum);
#pragma unroll
    for (int bit = Wave::kLanes / 2; bit > 0 && bit >= lane_step; bit /= 2)
      target = fmaxf(target, Wave::shuffle_xor(target, bit));
    if (!First) raise_to(target);
    state.row_max = target;
#pragma unroll
    for (int i = 0; i < Count - 1; ++i) add(packets[i]);
    if (count >= Count) add(packets[Count - 1]);
  }

  __device__ void add_lanes(int lane_step) {
    LKV_KEEP_ROLLED
    for (int bit = lane_step; bit < Wave::kLanes; bit *= 2) {
      state.sum += Wave::shuffle_xor(state.sum, bit);
#pragma unroll
      for (float& value : values) value += Wave::shuffle_xor(value, bit);
    }
  }
};

}  // namespace lkv::gpu
