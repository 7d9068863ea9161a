// A lane's run of neighbouring codes, from memory to 16-bit operands.
#pragma once

#include "hip/dequant/e2m1.cuh"
#include "hip/dequant/fp8.cuh"

namespace lkv::hip {

// Is read in place of what isn't there: a masked token, or the columns or heads that a query lacks.
alignas(32) __device__ const uint8_t kZeros[1024] = {};

// `Packets` times eight codes of a segment. They lie within one block of its scales, or are whole blocks.
template <Segment Stored, int Packets, BlockScales Blocks = {}>
struct Codes {
  static constexpr int kPacketBytes = Stored.code_bytes(8);
  static constexpr int kBytes = Packets * kPacketBytes;
  static constexpr int kWords = kBytes / 4;
  static constexpr bool kHasScaleBytes = Stored.has_block_scales() && Stored.scale != ScaleKind::kFloatBlocks;
  static constexpr int kBlockPackets = kHasScaleBytes ? min(Blocks.block / 8, Packets) : Packets;
  static constexpr int kScales = Packets / kBlockPackets;

  Words<kWords> words;
  uint32_t scales[kScales];

  // Only starts the loads.
  __device__ void load(const uint8_t* codes, const uint8_t* first_scale) {
    if constexpr (kHasScaleBytes) {
#pragma unroll
      for (int i = 0; i < kScales; ++i)
        scales[i] = load_global<uint8_t>(first_scale + Blocks.index_of(i * Blocks.block));
    }
    words = load_global<Words<kWords>>(codes);
  }

  __device__ void wait() const { wait_for<uint32_t>(words[0]); }

  // A float scale, of a block or of the tensor, is left to the caller, and so is unit_of(codec) with it.
  __device__ void widen(Packet (&packets)[Packets], NanMarks& nans) const {
#pragma unroll
    for (int block = 0; block < kScales; ++block) {
      const auto fill = [&](const auto& packet_at) {
#pragma unroll
        for (int i = block * kBlockPackets; i < (block + 1) * kBlockPackets; ++i) packets[i] = packet_at(i);
      };
      if constexpr (Stored.coding == Coding::kE8m0BlockE2m1) {
        const E2m1Block reader(scales[block], nans);
        fill([&](int i) { return reader.widen(words[i]); });
      } else if constexpr (Stored.coding == Coding::kE4m3BlockE2m1) {
        const ScaledE2m1 reader(widen_e4m3_scale(scales[block], nans));
        fill([&](int i) { return reader.widen(words[i]); });
      } else if constexpr (Stored.bits() == 8) {
        const float factor = fp8_factor(block, nans);
        fill([&](int i) { return widen_fp8<Stored.codec>(Words<2>{words[2 * i], words[2 * i + 1]}, nans, factor); });
      } else {
        static_assert(Stored.coding == Coding::kPlain && Stored.bits() == 16, "this coding has no reader");
        fill([&](int i) { return Packet{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]}; });
      }
    }
  }

 private:
  __device__ float fp8_factor(int block, NanMarks& nans) const {
    if constexpr (Stored.coding == Coding::kE8m0BlockE4m3) return e4m3_factor(scales[block], nans);
    return Stored.coding == Coding::kUnscaledE4m3 ? unit_of(Stored.codec) : 1;
  }
};

}  // namespace lkv::hip
