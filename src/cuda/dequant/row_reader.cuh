// Reading a row of any format as bf16 operands. Four lanes (a quad) share a row. It is read in slabs
// of 64 columns, of which a lane has 16 neighbouring ones, so those always have one scale.
#pragma once

#include "core/views.hpp"
#include "cuda/dequant/bf16_operands.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

constexpr int kSlabColumns = 64;
constexpr int kLaneColumns = 16;
constexpr int kLatentSlabs = 8;
constexpr int kMaxSlabs = kLatentSlabs + 1;  // the last is the rope part

// What an absent row is read from.
__device__ const uint4 kZeroRow[kMaxSlabs * kSlabColumns * 2 / sizeof(uint4)] = {};

__device__ __forceinline__ const uint8_t* zero_row() { return reinterpret_cast<const uint8_t*>(kZeroRow); }

// A row's three parts in global memory. Where it is absent, they are all kZeroRow.
struct GlobalRow {
  using Address = const uint8_t*;
  static constexpr bool kMayBeUnaligned = true;

  Address latent = zero_row();
  Address rope = latent;
  Address scales = latent;

  GlobalRow() = default;
  __device__ GlobalRow(const CacheView& cache, int64_t page, uint32_t offset)
      : latent(cache.latent.row(page, offset)),
        rope(cache.rope.row(page, offset)),
        scales(cache.scales.row(page, offset)) {}

  // Finite codes, to stand in for a rope part that the row lacks.
  __device__ static Address padding() { return zero_row(); }

  __device__ static uint32_t load_byte(Address from) { return ptx::load_byte(from); }
  template <int Words>
  __device__ static void load_words(uint32_t* to, Address from) {
    ptx::load_words<Words>(to, from);
  }
};

// A lane's part of a slab, as stored.
struct SlabCodes {
  uint32_t words[kLaneColumns / 2];
  uint32_t scale;
};

// The same as the operands of the two products, for each of its two octets. They differ only where a bf16 can't hold
// the values: the scores then take the codes as they are, and only the output product takes rounded values.
struct SlabOperands {
  Pairs keys[2];
  Pairs values[2];
};

// With ReadsAllSlabs, one lane reads them all, at indices that the compiler knows.
template <Format Id, class Row = GlobalRow, bool ReadsAllSlabs = false>
class RowReader {
  using Address = typename Row::Address;
  using ScalesAddress = decltype(Row::scales);
  static constexpr bool kHasFixedWidths = format_row(Id).has_fixed_widths();
  static constexpr int kFirstRopeSlab = kLatentSlabs - format_row(Id).value_tail / kSlabColumns;

 public:
  static constexpr int kSlabs = kHasFixedWidths && format_row(Id).fixed.rope == 0 ? kLatentSlabs : kMaxSlabs;
  static constexpr int kLatentBits = format_row(Id).latent.bits();
  static constexpr Element kKeyType = format_row(Id).latent.codec == Codec::kFp16 ? Element::kF16 : Element::kBf16;
  static constexpr bool kHasE4m3 =
      format_row(Id).latent.codec == Codec::kE4m3 || format_row(Id).rope.codec == Codec::kE4m3;

  // The keys of a block with a float scale lack that scale. Its products must be multiplied by factor_of() its codes.
  static constexpr bool kHasFloatScales = format_row(Id).latent.scale == ScaleKind::kFloatBlocks;
  static constexpr int kBlockSlabs = format_row(Id).blocks.block / kSlabColumns;

  // Transposed scales put those of a lane's slabs side by side. They are then loaded at once, and converted in pairs.
  static constexpr bool kHoldsScales = ReadsAllSlabs && format_row(Id).blocks.transposed;

  RowReader() = default;

  // A narrower row's missing columns meet zeros in the query. They repeat its first latent columns, or are zeros.
  __device__ RowReader(const CacheView& cache, const Row& row, int quad_lane) {
    const int column = kLaneColumns * quad_lane;
    const bool has_rope = kHasFixedWidths || column < cache.rope_dim;
    latent_ = row.latent + column * kLatentBits / 8;
    rope_ = has_rope ? row.rope + column * kRopeBits / 8 : row.padding();
    scales_ = row.scales + scale_offset(column);
    if constexpr (kHoldsScales) Row::template load_words<2>(held_scales_, scales_);
    if constexpr (!kHasFixedWidths) {
      upper_columns_ = cache.latent_dim - kHalfSlabs * kSlabColumns;
      rope_scale_ = has_rope ? scale_offset(cache.latent_dim) : 0;
    }
  }

  // Only starts the loads.
  __device__ void fetch(int slab, SlabCodes& codes) const {
    if (slab >= kFirstRopeSlab) {
      load<kRopeBits>(rope_, codes);
      if constexpr (kRopeScale != ScaleKind::kNone) load_scale(scales_ + rope_scale_, codes);
      return;
    }
    const int base = slab < kHalfSlabs ? 0 : upper_columns_;
    const int column = slab % kHalfSlabs * kSlabColumns;
    load<kLatentBits>(latent_ + base * kLatentBits / 8 + column * kLatentBits / 8, codes);
    if constexpr (kHoldsScales) {
      codes.scale = held_scales_[slab / 4];
    } else {
      load_scale(scales_ + scale_offset(base) + scale_offset(column), codes);
    }
  }

  // `nan_marks` gathers those of Bf16Operands<Codec::kE4m3>.
  __device__ static SlabOperands widen(int slab, const SlabCodes& codes, uint32_t& nan_marks) {
    if (slab >= kFirstRopeSlab) {
      return widen_as<kRopeCodec, kRopeScale>(codes, multiplier_of<kRopeCodec, kRopeScale>(codes.scale), nan_marks);
    }
    const uint32_t multiplier = kHoldsScales ? multiplier_of_one<kLatentCodec>(codes.scale, slab % 4)
                                             : multiplier_of<kLatentCodec, kLatentScale>(codes.scale);
    return widen_as<kLatentCodec, kLatentScale>(codes, multiplier, nan_marks);
  }

  __device__ static float factor_of(const SlabCodes& codes) {
    return __uint_as_float(codes.scale) * power_of_two(Bf16Operands<kLatentCodec>::kRebias - kLiftExponent);
  }

 private:
  static constexpr int kHalfSlabs = kLatentSlabs / 2;
  static constexpr Codec kLatentCodec = format_row(Id).latent.codec;
  static constexpr Codec kRopeCodec = format_row(Id).rope.codec;
  static constexpr ScaleKind kLatentScale = format_row(Id).latent.scale;
  static constexpr ScaleKind kRopeScale = format_row(Id).rope.scale;
  static constexpr int kRopeBits = format_row(Id).rope.bits();
  static constexpr bool kHasBlockScales = format_row(Id).latent.has_block_scales();
  static constexpr uint8_t kBlock = format_row(Id).blocks.block;
  static constexpr bool kTransposedScales = format_row(Id).blocks.transposed;
  // Such pages may be aligned to only 8 bytes.
  static constexpr bool kHasSplitPages = format_row(Id).blocks.place == ScalePlace::kAfterPage;

  __device__ static int scale_offset(int column) {
    const BlockScales blocks{.block = kBlock, .transposed = kTransposedScales};
    return blocks.index_of(column) * (kHasFloatScales ? int{sizeof(float)} : 1);
  }

  template <int Bits>
  __device__ static void load(Address from, SlabCodes& codes) {
    constexpr int kWords = kLaneColumns * Bits / 32;
    constexpr int kTogether = Row::kMayBeUnaligned && kHasSplitPages ? 2 : min(kWords, 4);
#pragma unroll
    for (int i = 0; i < kWords; i += kTogether) Row::template load_words<kTogether>(codes.words + i, from + 4 * i);
  }

  __device__ static void load_scale(ScalesAddress from, SlabCodes& codes) {
    if constexpr (kHasFloatScales) {
      Row::template load_words<1>(&codes.scale, from);
    } else if constexpr (kHasBlockScales) {
      codes.scale = Row::load_byte(from);
    }
  }

  template <Codec Codes, ScaleKind Kind>
  __device__ static SlabOperands widen_as(const SlabCodes& codes, uint32_t multiplier, uint32_t& nan_marks) {
    constexpr int kOctetWords = Codes == Codec::kE2m1 ? 1 : Codes == Codec::kE4m3 ? 2 : 4;
    SlabOperands operands;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      Bf16Operands<Codes>::pairs(codes.words + octet * kOctetWords, operands.keys[octet]);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        uint32_t& key = operands.keys[octet][p];
        operands.values[octet][p] = value_of<Codes, Kind>(key, codes, multiplier);
        if (Codes != Codec::kFp16 && Kind != ScaleKind::kFloatBlocks) key = operands.values[octet][p];
      }
    }
    if constexpr (Codes == Codec::kE4m3) {
#pragma unroll
      for (int i = 0; i < 2 * kOctetWords; ++i) nan_marks |= Bf16Operands<Codes>::nan_marks(codes.words[i]);
    }
    return operands;
  }

  template <Codec Codes, ScaleKind Kind>
  __device__ static uint32_t value_of(uint32_t pair, const SlabCodes& codes, uint32_t multiplier) {
    if constexpr (Kind == ScaleKind::kFloatBlocks) {
      // With the scale as two bf16 terms, the product is rounded only once.
      const float factor = factor_of(codes);
      const uint32_t rounded = ptx::bf16x2_from_floats(factor, factor);
      return ptx::fma_bf16x2(pair, rounded, ptx::mul_bf16x2(pair, bf16_remainders({factor, factor}, rounded)));
    } else if constexpr (Codes == Codec::kFp16) {
      const float2 values = ptx::floats_from_f16x2(pair);
      return ptx::mul_bf16x2(ptx::bf16x2_from_floats(values.x, values.y), multiplier);
    } else {
      return ptx::mul_bf16x2(pair, multiplier);
    }
  }

  Address latent_;
  Address rope_;
  ScalesAddress scales_;
  int upper_columns_ = kHalfSlabs * kSlabColumns;  // where the second half of the latent slabs starts
  int rope_scale_ = 0;
  uint32_t held_scales_[2] = {};
};

}  // namespace lkv::cuda
