// Block scales that are powers of two, in a tensor of their own.
#pragma once

#include "cuda/dequant/e2m1.cuh"
#include "cuda/dequant/scales.cuh"

namespace lkv::cuda {

// They lie at any alignment, so they come by ordinary loads rather than with the rows.
template <bool ScalesRope>
class E8m0Scales {
 public:
  static constexpr int kBlock = kMxBlock;
  static constexpr int kRowBytes = 0;

  static constexpr float kLeastFactor = 0x1p-77F;  // of a token whose scales are all under 2^kLeastScaleExponent
  static_assert(kLeastScaleExponent + E2m1Codes::kUnitExponent - E2m1Codes::kTopExponent == -77);

  struct Fitted {
    uint32_t drops[4];    // a byte for each latent block: how far its E2m1Codes' exponent lies below the top one
    uint32_t rope_drops;  // likewise, relative to the rope part's largest scale
    float factor;         // times the operands gives the latent values
    float rope_factor;

    // Nearly always, no drop is near enough to the limit to need limit().
    [[nodiscard]] __device__ bool far_apart() const {
      return ((drops[0] | drops[1] | drops[2] | drops[3] | rope_drops) & 0xf0f0f0f0U) != 0;
    }

    // A writer may give a block of zeros any scale, which must not push the others out of fp16's range. This takes them
    // relative to the largest scale of a block that has a value. `blocks` are the token's codes.
    template <int Latent>
    __device__ void refit_to_nonzero_blocks(const uint4* blocks) {
      const uint32_t room = (__float_as_uint(factor) - __float_as_uint(kLeastFactor)) >> 23;
      if (room == 0 || factor != factor) return;
      // A key is a block's drop above its number, so the blocks come in the order of falling scales.
      uint32_t key = 0;
      LKV_KEEP_ROLLED
      for (uint32_t least_key = 0;; least_key = key + 1) {
        key = ~0U;
#pragma unroll
        for (uint32_t block = 0; block < Latent / kBlock; ++block) {
          const uint32_t candidate = (drops[block / 4] >> block % 4 * 8 & 0xff) << 8 | block;
          if (candidate >= least_key) key = min(key, candidate);
        }
        if (key >> 8 >= room || has_value(blocks[key & 0xff])) break;
      }
      const uint32_t rise = min(key >> 8, room);
      factor = __uint_as_float(__float_as_uint(factor) - (rise << 23));
#pragma unroll
      for (int i = 0; i < Latent / kBlock / 4; ++i) drops[i] = __vsubus4(drops[i], rise * 0x01010101U);
    }

    // Limits the drops to what a table can hold. Returns whether a block with a value is too far below the largest for
    // fp16. A block of zeros often has the least scale there is.
    template <int Latent>
    __device__ bool limit(const uint4* blocks) {
      constexpr uint32_t kLimits = E2m1Codes::kTopExponent * 0x00010001U;
      const auto limit_word = [](uint32_t& word) {
        word = __vminu2(word & 0x00ff00ffU, kLimits) + 256 * __vminu2(word >> 8 & 0x00ff00ffU, kLimits);
        return (word + (32 - E2m1Codes::kTopExponent) * 0x01010101U) >> 5 & 0x01010101U;
      };
      uint32_t reached = 0;  // bit 8 b + w for block 4 w + b
#pragma unroll
      for (int i = 0; i < Latent / kBlock / 4; ++i) reached |= limit_word(drops[i]) << i;
      bool loses = limit_word(rope_drops) != 0;
      LKV_KEEP_ROLLED
      for (; reached != 0 && !loses; reached &= reached - 1) {
        const int bit = __ffs(reached) - 1;
        loses = has_value(blocks[bit % 8 * 4 + bit / 8]);
      }
      return loses;
    }

    __device__ static bool has_value(uint4 codes) {
      return ((codes.x | codes.y | codes.z | codes.w) & 0x77777777U) != 0;
    }
  };

  // Whether a page's even rows start at a word, and its odd ones start or end at one.
  static bool pairs_are_aligned(const CacheView& cache) {
    const Plane& plane = cache.scales;
    const int step = ScalesRope && cache.rope_dim == 2 * kBlock ? 2 : 4;
    return reinterpret_cast<uintptr_t>(plane.base) % 4 == 0 && plane.page_stride % 4 == 0 &&
           plane.row_stride % step == 0;
  }

  // Starts the loads of such a row, which lies `lead` bytes into a word.
  template <int Latent>
  __device__ void fetch_aligned(const uint8_t* row, uint32_t lead, int rope_dim) {
    constexpr int kLatentWords = Latent / kBlock / 4;
    const auto* words = reinterpret_cast<const uint32_t*>(row - lead);
    shift_ = 8 * lead;
#pragma unroll
    for (int i = 0; i < kLatentWords; ++i) words_[i] = words[i];
    if (!ScalesRope) return;
    if (lead > 0) words_[kLatentWords] = words[kLatentWords];
    if (lead == 0 && rope_dim > kBlock) words_[kLatentWords] = *reinterpret_cast<const uint16_t*>(words + kLatentWords);
    if (rope_dim == kBlock) words_[kLatentWords] = *reinterpret_cast<const uint8_t*>(words + kLatentWords);
  }

  // Only starts the loads. `end` is just past the tensor's last scale.
  // A caller that knows the latent part's width saves instructions by giving it.
  template <int Latent = 0>
  __device__ void fetch(const CacheView& cache, const uint8_t* row, const uint8_t* end) {
    const int count =
        static_cast<uint32_t>((Latent > 0 ? Latent : cache.latent_dim) + (ScalesRope ? cache.rope_dim : 0)) / kBlock;
    const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(row) % 4);
    const uint8_t* first = row - lead;
    if (first >= cache.scales.base && first + sizeof(words_) <= end) {
      shift_ = 8 * lead;
#pragma unroll
      for (int i = 0; i < (Latent > 0 ? Latent / kBlock / 4 + 2 : kWords); ++i) {
        if (4 * i < Latent / kBlock || 4 * i < lead + count) words_[i] = reinterpret_cast<const uint32_t*>(first)[i];
      }
      return;
    }
    // Whole words would reach outside the tensor.
    LKV_KEEP_ROLLED
    for (int i = count - 1; i >= 0; --i) {
      const uint32_t byte = row[i];
#pragma unroll
      for (int w = kWords - 1; w > 0; --w) words_[w] = __funnelshift_l(words_[w - 1], words_[w], 8);
      words_[0] = words_[0] << 8 | byte;
    }
  }

  // Scales 4 i to 4 i + 3, as stored. Those past the row's last may hold anything.
  [[nodiscard]] __device__ uint32_t word(int i) const { return __funnelshift_r(words_[i], words_[i + 1], shift_); }

  template <int Latent>
  [[nodiscard]] __device__ Fitted fit(int rope_dim) const {
    constexpr int kLatentWords = Latent / kBlock / 4;
    // A maximum of 16-bit halves is right in their upper bytes.
    uint32_t tops = kLeastScale * 0x01010101U;
#pragma unroll
    for (int i = 0; i < kLatentWords; ++i) tops = __vimax3_u16x2(tops, word(i), word(i) << 8);
    const uint32_t top = max(tops, tops << 16) >> 24;

    Fitted fitted{};
    fitted.factor = factor_of(top);
    if constexpr (ScalesRope) {
      const uint32_t rope =
          ptx::prmt(word(kLatentWords), kLeastScale, rope_dim == 0 ? 0x5544 : 0x5500 + (rope_dim & 64) / 4);
      const uint32_t rope_top = max(max(rope & 0xff, rope >> 8), uint32_t{kLeastScale});
      fitted.rope_drops = rope_top * 0x0101U - rope;
      fitted.rope_factor = factor_of(rope_top);
    }
#pragma unroll
    for (int i = 0; i < kLatentWords; ++i) fitted.drops[i] = top * 0x01010101U - word(i);
    return fitted;
  }

 private:
  static constexpr int kWords = 6;
  static constexpr uint32_t kLeastScale = 127 + kLeastScaleExponent;

  __device__ static float factor_of(uint32_t top) {
    return top == kE8m0Nan ? NAN : __uint_as_float((top + E2m1Codes::kUnitExponent - E2m1Codes::kTopExponent) << 23);
  }

  uint32_t words_[kWords] = {};
  uint32_t shift_ = 0;
};

}  // namespace lkv::cuda
