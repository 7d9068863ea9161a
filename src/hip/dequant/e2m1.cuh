// e2m1 codes times their block's scale, as bf16. That is exact within float32's normal range. E2m1Block takes
// an e8m0 scale, and ScaledE2m1 a float of up to six significant bits.
#pragma once

#include "hip/dequant/nan_marks.cuh"
#include "hip/isa/convert.cuh"

namespace lkv::hip {

#ifdef __gfx950__

class E2m1Block {
 public:
  // No source confirms what the instruction does with a scale of 255.
  __device__ E2m1Block(uint32_t scale, NanMarks& nans) : scale_(bits_as<float>(scale << 23)) {
    nans.note_scale(scale << 23);
  }

  [[nodiscard]] __device__ Packet widen(uint32_t codes) const {
    return {bf16_pair_from_e2m1<0>(codes, scale_), bf16_pair_from_e2m1<1>(codes, scale_),
            bf16_pair_from_e2m1<2>(codes, scale_), bf16_pair_from_e2m1<3>(codes, scale_)};
  }

 private:
  float scale_;
};

// The instruction takes only a scale's exponent, so the codes go through float32.
class ScaledE2m1 {
 public:
  __device__ explicit ScaledE2m1(float factor) : factor_(factor) {}

  [[nodiscard]] __device__ Packet widen(uint32_t codes) const {
    return {pair<0>(codes), pair<1>(codes), pair<2>(codes), pair<3>(codes)};
  }

 private:
  template <int Byte>
  [[nodiscard]] __device__ uint32_t pair(uint32_t codes) const {
    const Vector<float, 2> values = floats_from_e2m1<Byte>(codes) * factor_;
    return truncated_bf16_pair(values.x, values.y);
  }

  float factor_;
};

#else

// The block's eight magnitudes are worked out once, as a table of low bytes and one of high bytes.
class ScaledE2m1 {
 public:
  __device__ explicit ScaledE2m1(float factor) {
    const Packet magnitudes = {truncated_bf16_pair(0, 0.5F * factor), truncated_bf16_pair(factor, 1.5F * factor),
                               truncated_bf16_pair(2 * factor, 3 * factor),
                               truncated_bf16_pair(4 * factor, 6 * factor)};
    low_bytes_ = {pick_bytes(magnitudes.x, magnitudes.y, 0x06040200),
                  pick_bytes(magnitudes.z, magnitudes.w, 0x06040200)};
    high_bytes_ = {pick_bytes(magnitudes.x, magnitudes.y, 0x07050301),
                   pick_bytes(magnitudes.z, magnitudes.w, 0x07050301)};
  }

  [[nodiscard]] __device__ Packet widen(uint32_t codes) const {
    Packet packet;
    packet.lo = look_up(pick_bytes(codes, codes >> 4, 0x05010400));
    packet.hi = look_up(pick_bytes(codes, codes >> 4, 0x07030602));
    return packet;
  }

 private:
  // Each byte has a code in its low nibble.
  [[nodiscard]] __device__ Words<2> look_up(uint32_t codes) const {
    const uint32_t magnitudes = codes & 0x07070707U;
    const uint32_t low = pick_bytes(low_bytes_.x, low_bytes_.y, magnitudes);
    const uint32_t high = pick_bytes(high_bytes_.x, high_bytes_.y, magnitudes) ^ (codes << 4 & 0x80808080U);
    return {pick_bytes(low, high, 0x05010400), pick_bytes(low, high, 0x07030602)};
  }

  Words<2> low_bytes_;
  Words<2> high_bytes_;
};

class E2m1Block : public ScaledE2m1 {
 public:
  __device__ E2m1Block(uint32_t scale, NanMarks& nans) : ScaledE2m1(bits_as<float>(max(scale << 23, 1U << 22))) {
    nans.note_scale(scale << 23);
  }
};

#endif

}  // namespace lkv::hip
