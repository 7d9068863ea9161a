// A lane's run of neighbouring codes, from memory to 16-bit operands.
#pragma once

#include "hip/dequant/e2m1.cuh"
#include "hip/dequant/fp8.cuh"

namespace lkv::hip {

// `Packets` times eight codes of a segment. They lie within one block of its scales.
template <Segment Stored, int Packets>
struct Codes {
  static constexpr int kPacketBytes = Stored.code_bytes(8);
  static constexpr int kBytes = Packets * kPacketBytes;
  static constexpr int kWords = kBytes / 4;
  static constexpr bool kHasE8m0 = Stored.scale == ScaleKind::kE8m0Blocks;

  Words<kWords> words;
  uint32_t e8m0;

  // Only starts the loads.
  __device__ void load(const uint8_t* codes, const uint8_t* scale) {
    if constexpr (kHasE8m0) e8m0 = load_global<uint8_t>(scale);
    words = load_global<Words<kWords>>(codes);
  }

  __device__ void wait() const { wait_for<uint32_t>(words[0]); }

  // Applies an e8m0 scale, and leaves any other to the caller, as it does unit_of(codec).
  __device__ void widen(Packet (&packets)[Packets], NanMarks& nans) const {
    if constexpr (Stored.coding == Coding::kE8m0BlockE2m1) {
      const E2m1Block block(e8m0, nans);
#pragma unroll
      for (int i = 0; i < Packets; ++i) packets[i] = block.widen(words[i]);
    } else if constexpr (Stored.codec == Codec::kE4m3 || Stored.codec == Codec::kFnuz) {
#pragma unroll
      for (int i = 0; i < Packets; ++i)
        packets[i] = widen_fp8<Stored.codec>(Words<2>{words[2 * i], words[2 * i + 1]}, nans);
    } else {
      static_assert(Stored.coding == Coding::kPlain && Stored.bits() == 16, "this coding has no reader");
#pragma unroll
      for (int i = 0; i < Packets; ++i) {
        packets[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
      }
    }
  }
};

}  // namespace lkv::hip
