// e2m1 codes as fp16 operands.
#pragma once

#include "cuda/dequant/half.cuh"

namespace lkv::cuda {

// No GPU before Blackwell converts e2m1. A table lookup makes each code an e5m2 byte with its block's scale folded in,
// and an e5m2 byte is simply the upper half of an fp16.
class E2m1Codes {
 public:
  static constexpr int kBits = 4;
  static constexpr Element kOperand = Element::kF16;
  static constexpr int kUnitExponent = 14;  // the table of this exponent leaves values as they are
  static constexpr int kTopExponent = 27;   // takes 6 to the top of e5m2's range
  static constexpr float kLargest = 6 << (kTopExponent - kUnitExponent);

  __device__ static constexpr int value_in(int pair, int side) { return pair / 2 * 4 + pair % 2 + 2 * side; }

  E2m1Codes() = default;

  // Values come out times 2^(exponent - kUnitExponent), for exponents from 1 to kTopExponent.
  __device__ explicit E2m1Codes(uint32_t exponent)
      : low_(exponent * kLowStep + 0x06040000U), high_(exponent * kHighStep + 0x0e0c0a08U) {}

  // The table of exponent kTopExponent - drop, without the subtraction.
  __device__ static E2m1Codes below_top(uint32_t drop) {
    E2m1Codes table(kTopExponent);
    table.low_ += drop * (0U - kLowStep);
    table.high_ += drop * (0U - kHighStep);
    return table;
  }

  // Eight codes to eight bytes. The logic pipe bounds the kernels, so four of the nine instructions are
  // multiplications.
  __device__ void bytes(uint32_t octet, uint32_t& first, uint32_t& second) const {
    // A byte of a sign mask is 255 or 0, and this times 255 is 128, modulo 2^32.
    constexpr uint32_t kMaskToSign = 0x7f7f7f80U;
    const uint32_t magnitudes = octet & 0x77777777U;
    const uint32_t even_codes_on_top = octet * 16;
    first = ptx::prmt(low_, high_, magnitudes) + kMaskToSign * ptx::prmt(even_codes_on_top, octet, 0xd9c8);
    second =
        ptx::prmt(low_, high_, ptx::upper_f16(magnitudes)) + kMaskToSign * ptx::prmt(even_codes_on_top, octet, 0xfbea);
  }

  __device__ static uint32_t even_bytes(uint32_t bytes) { return ptx::prmt(bytes, 0, 0x2404); }
  __device__ static uint32_t odd_bytes(uint32_t bytes) { return bytes & 0xff00ff00U; }

  __device__ static void pairs_from_bytes(uint32_t first, uint32_t second, uint32_t (&pairs)[4]) {
    pairs[0] = even_bytes(first);
    pairs[1] = odd_bytes(first);
    pairs[2] = even_bytes(second);
    pairs[3] = odd_bytes(second);
  }

  __device__ static void pairs_along_row(const uint32_t* octet, uint32_t (&pairs)[4]) {
    uint32_t first = 0;
    uint32_t second = 0;
    E2m1Codes(kUnitExponent).bytes(*octet, first, second);
    pairs_from_bytes(first, second, pairs);
  }

 private:
  static constexpr uint32_t kLowStep = 0x04040400U;
  static constexpr uint32_t kHighStep = 0x04040404U;

  uint32_t low_;
  uint32_t high_;
};

}  // namespace lkv::cuda
