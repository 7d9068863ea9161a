// AVX512-BF16: the float kernel's register blocks, on pairs.
#include "cpu/isa/bf16_tile.hpp"

namespace lkv::cpu {
namespace {

struct Avx512Bf16 : Bf16Base<Avx512Bf16> {};
using Floats = Avx512Bf16::Floats;

struct PairProduct {
  using Sum = Floats;
  using Operand = __m512i;

  LKV_SHARED static Operand broadcast(const Pair* pair) { return _mm512_set1_epi32(load<int32_t>(pair)); }
  LKV_SHARED static Sum multiply_add(Operand a, Operand b, Sum sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(b), bits_as<__m512bh>(a));
  }
};

class PairKernel : public Bf16Tile<Avx512Bf16, 96, 12> {
 public:
  static constexpr int kMaxRows = 128;

  PairKernel(const CacheView& cache, int rows, Arena& arena)
      : Bf16Tile(cache, rows, arena), weights_(arena.take<Pair>(kTile / 2 * kGroup)) {}

  void begin() {}

  void load(const CacheRow* rows, int first, int count, Prefetcher& ahead) const {
    if (first == 0) ahead.spread_over(kTile / kStrip * blocks_);
    for (int i = 0; i < count; ++i) convert_row(rows[i], first + i);
    clear_rows(first + count, first + kStrip);
  }

  void score(int first, int group, int /*rows*/, float* scores, Prefetcher& ahead) const {
    RegisterBlock<PairProduct, kStrip, 1> sums;
    for (int64_t block = 0; block < blocks_; ++block) {
      const Pair* keys = tile_at(block, first);
      const Pair* queries = queries_of(group, block);
      ahead.step();
#pragma GCC unroll 4
      for (int64_t i = 0; i < kBlockPairs; ++i) sums.add_outer_product(keys + i, kBlockPairs, queries + i * kGroup);
    }
    sums.each([&](Floats sum, int64_t token, int /*vector*/) { store(scores + token * kGroup, sum); });
  }

  void accumulate(const float* weights, int count, int rows, const Sums& sums, Prefetcher& /*ahead*/) const {
    pair_weights(weights, count);
    const int passes = ceil_div(rows, int{kValueRows});
    for (int64_t block = 0; block < latent_blocks_; ++block) {
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int taken = (rows + pass) / passes;
        with_constant<kValueRows>(taken, [&]<int Rows>() {
          accumulate_block<Rows>(weights_ + row, tile_at(block, 0), count, sums.row(row) + block * kBlock, sums.stride);
        });
        row += taken;
      }
    }
  }

  // Unpacking works within 128-bit lanes, so a block's two vectors hold alternate runs of four columns.
  void end(const Sums& sums, int rows) const {
    for (int row = 0; row < rows; ++row) {
      for (float* block = sums.row(row); block != sums.row(row) + cache_.latent_dim; block += kBlock) {
        const auto first = cpu::load<__m512i>(block);
        const auto second = cpu::load<__m512i>(block + 16);
        store(block, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), second));
        store(block + 16, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), second));
      }
    }
  }

 private:
  static constexpr int kValueRows = 8;

  // The second product sums over tokens, so it pairs each token with the next.
  void pair_weights(const float* weights, int count) const {
    for (int64_t token = 0; token < count; token += 2) {
      const auto first = cpu::load<__m512i>(weights + token * kGroup);
      const __m512i second = token + 1 < count ? cpu::load<__m512i>(weights + (token + 1) * kGroup) : __m512i{};
      store(weights_ + token / 2 * kGroup, _mm512_srli_epi32(first, 16) | second);
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void accumulate_block(const Pair* weights, const Pair* values, int count, float* sums,
                                                 int64_t stride) {
    RegisterBlock<PairProduct, Rows, 2> block;
    for (int64_t token = 0; token < count; token += 2) {
      const auto first = cpu::load<__m512i>(values + token * kBlockPairs);
      const auto second = cpu::load<__m512i>(values + (token + 1) * kBlockPairs);
      const __m512i pairs[] = {_mm512_unpacklo_epi16(first, second), _mm512_unpackhi_epi16(first, second)};
      block.add_outer_product(weights + token / 2 * kGroup, 1, pairs);
    }
    block.add_to(sums, stride);
  }

  Pair* weights_;  // [pair of tokens][kGroup]
};

}  // namespace

constinit const DecodeKernel kAvx512Bf16Kernel = TileLoop<Avx512Bf16, PairKernel>::entry("cpu_avx512_bf16");

}  // namespace lkv::cpu
