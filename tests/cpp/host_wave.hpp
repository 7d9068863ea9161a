// A Wave of host threads, on which the code in src/gpu runs at either width.
#pragma once

#include <array>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#include "../emulator/include/emulator/types.hpp"
#include "core/format/codec.hpp"

namespace lkv::test {

// It is the only wave of the only block.
template <int Lanes>
class HostWave {
 public:
  static constexpr int kLanes = Lanes;

  template <class Kernel>
  static void run(Kernel kernel) {
    std::vector<std::jthread> lanes(Lanes);
    for (int i = 0; i < Lanes; ++i) {
      lanes[i] = std::jthread([&, i] {
        own_lane() = i;
        kernel();
      });
    }
  }

  static int lane() { return own_lane(); }
  static int index() { return 0; }
  static int count() { return 1; }
  static int block() { return 0; }
  static int blocks() { return 1; }

  template <class Value>
  static Value shuffle(Value value, int from) {
    static std::array<Value, Lanes> values;
    static std::barrier all_lanes(Lanes);
    values[lane()] = value;
    all_lanes.arrive_and_wait();
    value = values.at(from);
    all_lanes.arrive_and_wait();
    return value;
  }
  template <class Value>
  static Value shuffle_xor(Value value, int bits) {
    return shuffle(value, lane() ^ bits);
  }
  static uint32_t reduce_max(uint32_t value) {
    for (int bit = 1; bit < Lanes; bit *= 2) value = max(value, shuffle_xor(value, bit));
    return value;
  }
  static const uint8_t* pinned(const uint8_t* pointer) { return pointer; }

  static int floor_log2(int x) { return 31 - std::countl_zero(static_cast<uint32_t>(x)); }
  static float ex2(float x) { return std::exp2(x); }
  static float lg2(float x) { return std::log2(x); }
  static float rcp(float x) { return 1 / x; }
  static uint32_t f16x2_from_floats(float low, float high) { return to_fp16(low) | uint32_t{to_fp16(high)} << 16; }
  static uint32_t bf16x2_from_floats(float low, float high) { return to_bf16(low) | uint32_t{to_bf16(high)} << 16; }
  static uint32_t e4m3x2_from_floats(float low, float high) { return to_e4m3(low) | uint32_t{to_e4m3(high)} << 8; }
  static float2 floats_from_f16x2(uint32_t pair) { return {from_fp16(pair & 0xFFFF), from_fp16(pair >> 16)}; }

  static void pdl_wait() {}
  static void pdl_launch_dependents() {}

 private:
  static int& own_lane() {
    thread_local int lane = 0;
    return lane;
  }
};

}  // namespace lkv::test
