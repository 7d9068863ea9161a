// Copying a group of rows in a format of fixed widths into a stage, and dequantizing them there.
//
// The latent codes land at the end of the slabs that they will fill, so dequantizing from slab 0 upwards overwrites
// none that is still to be read. A bf16 tail lands in its final place. The rope slab takes the rope codes and then the
// scales, and is rewritten last.
#pragma once

#include "cuda/decode/hopper_wide/copy_rows.cuh"
#include "cuda/decode/hopper_wide/dequantize.cuh"
#include "cuda/ptx/thread_copy.cuh"

namespace lkv::cuda::wide {

template <Format Id>
class FixedRows {
 public:
  // The operands are the values over 2 to this. That leaves room for one bf16 factor to undo an e2m1 code's bias and
  // apply any e4m3 scale. A bf16 tail is not multiplied at all.
  static constexpr int kLiftExponent = format_row(Id).value_tail > 0 ? 0 : 8;

  // Lane first_lane + r has the addresses of row r.
  __device__ static void copy(StageTile group, const uint8_t* codes, const uint8_t* scales, int first_lane) {
    const uint32_t rows[2] = {lane() / 8, lane() / 8 + 4};
    const Sources all_codes{codes, first_lane, kAllRows};
    const Sources all_scales{scales, first_lane, kAllRows};
    const uint8_t* sources[2][2] = {{all_codes.of(rows[0]).bytes, all_scales.of(rows[0]).bytes},
                                    {all_codes.of(rows[1]).bytes, all_scales.of(rows[1]).bytes}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto copy_bytes = [&]<int Bytes>(int slab, int offset) {
        if constexpr (Bytes > 0) copy_part<Bytes>(group.from(Slab{slab}), rows[i], {sources[i][0] + offset, true});
      };
      constexpr int kWholeLines = kLatentBytes / kLineBytes;
      copy_bytes.template operator()<kWholeLines * kLineBytes>(kLandingSlab, 0);
      copy_bytes.template operator()<kLatentBytes % kLineBytes>(kLandingSlab + kWholeLines, kWholeLines * kLineBytes);
      copy_bytes.template operator()<kRopeBytes>(kCodedSlabs, kLatentBytes);
      const uint32_t word = lane() % 8;
      if (4 * word >= kScaleBytes) continue;
      const uint32_t to = group.from(Slab{kRopeSlab}).at(Octet{rows[i], kScaleOffset / kOctetBytes + word / 4});
      ptx::copy_async_word(to + word % 4 * 4, sources[i][1] + 4 * word);
    }
  }

  // A lane makes 16 values of each slab. The __syncwarp() keeps it from overwriting what another has yet to load.
  __device__ static void dequantize(StageTile group) {
    Codes next = load(group, 0);
#pragma unroll
    for (int slab = 0; slab < kCodedSlabs; ++slab) {
      const Codes codes = next;
      __syncwarp();
      if (slab + 1 < kCodedSlabs) next = load(group, slab + 1);
      const uint32_t scale = scale_pair(codes.scale);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) store(group, slab, octet, widen(codes, octet, scale));
    }
    constexpr uint32_t kUnitScale = (127 - kLiftExponent) * kBf16Exponents;
    uint4 rope = {};
    if constexpr (kHasRope) rope = ptx::load_shared<uint4>(group.at(Slab{kRopeSlab}) + swizzled_byte(16 * quarter()));
    __syncwarp();
    store(group, kRopeSlab, 0, kHasRope ? widen_e4m3(rope.x, rope.y, kUnitScale) : uint4{});
    store(group, kRopeSlab, 1, kHasRope ? widen_e4m3(rope.z, rope.w, kUnitScale) : uint4{});
  }

 private:
  static constexpr int kBits = format_row(Id).latent.bits();
  static constexpr int kCodedSlabs = kRopeSlab - format_row(Id).value_tail / kSlabColumns;
  static constexpr int kSlabBytes = kSlabColumns * kBits / 8;
  static constexpr int kLatentBytes = kCodedSlabs * kSlabBytes;
  static constexpr int kLandingSlab = kCodedSlabs - ceil_div(kLatentBytes, kLineBytes);
  static constexpr bool kHasRope = format_row(Id).fixed.rope > 0;
  static constexpr int kRopeBytes = format_row(Id).rope.code_bytes(format_row(Id).stored(format_row(Id).fixed).rope);
  static constexpr int kScaleOffset = kLineBytes / 2;  // in the rope slab
  static constexpr int kScaleBytes = format_row(Id).scale_bytes(format_row(Id).fixed);
  static constexpr ScaleKind kScaleKind = format_row(Id).latent.scale;
  static constexpr uint8_t kBlock = format_row(Id).blocks.block;
  static constexpr bool kTransposedScales = format_row(Id).blocks.transposed;
  static_assert(format_row(Id).rope.codec == (kHasRope ? Codec::kE4m3 : Codec::kBf16) || kRopeBytes == 0);

  struct Codes {
    uint32_t words[kBits / 2];
    uint32_t scale;
  };

  __device__ static Codes load(StageTile group, int slab) {
    const BlockScales blocks{.block = kBlock, .transposed = kTransposedScales};
    const int byte = slab * kSlabBytes;
    Codes codes;
    load_words(codes.words, group.at(Slab{kLandingSlab + byte / kLineBytes}) +
                                (swizzled_byte(kSlabBytes / 4 * quarter()) ^ byte % kLineBytes));
    const uint32_t own_scale = swizzled_byte(kScaleOffset + blocks.index_of(static_cast<int>(16 * quarter())));
    codes.scale =
        ptx::load_shared<uint8_t>(group.at(Slab{kRopeSlab}) + (own_scale ^ blocks.index_of(slab * kSlabColumns)));
    return codes;
  }

  // What takes widened codes to operands, as a bf16 pair.
  __device__ static uint32_t scale_pair(uint32_t stored) {
    if constexpr (kScaleKind == ScaleKind::kE8m0Blocks) {
      static_assert(kBits == 8);
      return stored == kE8m0Nan ? kNan16 * 0x10001U
                                : (max<uint32_t>(stored, kLiftExponent) - kLiftExponent) * kBf16Exponents;
    } else {
      static_assert(kScaleKind == ScaleKind::kE4m3Blocks && kBits == 4);
      const float scale = ptx::floats_from_f16x2(ptx::f16x2_from_e4m3x2(stored)).x * power_of_two(126 - kLiftExponent);
      return round_to<Element::kBf16>({scale, scale});
    }
  }

  __device__ static uint4 widen(const Codes& codes, int octet, uint32_t scale) {
    if constexpr (kBits == 8) {
      return widen_e4m3(codes.words[2 * octet], codes.words[2 * octet + 1], scale);
    } else {
      return dequantize_e2m1<Element::kBf16>(codes.words[octet],
                                             [=](uint32_t tiny) { return ptx::mul_bf16x2(tiny, scale); });
    }
  }

  __device__ static uint4 widen_e4m3(uint32_t first, uint32_t second, uint32_t scale) {
    return dequantize_e4m3(first, second, [=](uint32_t codes) { return ptx::mul_bf16x2(bf16_from_f16(codes), scale); });
  }

  __device__ static void store(StageTile group, int slab, int octet, uint4 values) {
    view_as(group.from(Slab{slab}), DequantizedOctets::of_one_slab()).store(values, octet);
  }
};

}  // namespace lkv::cuda::wide
