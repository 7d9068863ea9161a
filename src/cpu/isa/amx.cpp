// AMX. Both products read a strip of 16 tokens as it lies, so a bf16 cache is not even copied.
//
// The instruction adds two neighbouring columns of its second operand's rows, where the second product must keep them
// apart. So each weight is paired with a zero: (w, 0) gives the even columns and (0, w) the odd ones. That doubles the
// multiplications, which are cheap, and saves interleaving every value with the next token's.
#include "cpu/isa/bf16_tile.hpp"

namespace lkv::cpu {
namespace {

struct Amx : Bf16Base<Amx> {};

constexpr int kTileRows = 16;
constexpr int64_t kTileRowBytes = 64;
constexpr int kTilePairs = kTileRows * kBlockPairs;

// All eight registers are 16 rows of 64 bytes.
struct alignas(kCacheLine) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes kTileShapes;

// The compilers' intrinsics need literal register numbers, and GCC's don't say that they touch memory.
template <int Number>
struct TileRegister {
  LKV_SHARED static void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(Number)); }
  LKV_SHARED static void load(const void* rows, int64_t stride = kTileRowBytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Number) : "memory");
  }
  LKV_SHARED static void store(void* rows, int64_t stride = kTileRowBytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(Number) : "memory");
  }
  template <int Left, int Right>
  LKV_SHARED static void add_product(TileRegister<Left> /*left*/, TileRegister<Right> /*right*/) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Number), "i"(Left), "i"(Right));
  }
};

// One part, latent or rope, of 16 tokens.
struct StripPart {
  const uint8_t* base;
  int64_t row_stride;
  int64_t block_stride;

  template <class Register>
  LKV_SHARED void load_block(int64_t block, Register target) const {
    target.load(base + block * block_stride, row_stride);
  }
};

struct Strip {
  StripPart latent;
  StripPart rope;
};

class AmxKernel : public Bf16Tile<Amx, 128, kTileRows> {
 public:
  static constexpr int kMaxRows = 128;

  AmxKernel(const CacheView& cache, int rows, Arena& arena)
      : Bf16Tile(cache, rows, arena),
        groups_(rows / kGroup),
        strips_(arena.take<Strip>(kTile / kStrip)),
        weights_(arena.take<Pair>(2 * kTile * kGroup)) {}

  // Other libraries on this thread configure the registers too, so nothing is kept between tasks.
  static void begin() { asm volatile("ldtilecfg %0" ::"m"(kTileShapes)); }

  void load(const CacheRow* rows, int first, int count, Prefetcher& ahead) const {
    Strip& strip = strips_[first / kStrip];
    const bool in_place = cache_.format == Format::kBf16 && count == kStrip && evenly_spaced(rows);
    if (first == 0)
      ahead.spread_over(kTile / kStrip * ((in_place ? 0 : kStrip) + groups_ * (blocks_ + latent_blocks_)));
    if (in_place) {
      strip = {{rows[0].latent, cache_.latent.row_stride, kTileRowBytes},
               {rows[0].rope, cache_.rope.row_stride, kTileRowBytes}};
      return;
    }
    for (int i = 0; i < count; ++i) {
      ahead.step();
      convert_row(rows[i], first + i);
    }
    clear_rows(first + count, first + kStrip);
    const auto part_at = [&](int64_t block) {
      return StripPart{reinterpret_cast<const uint8_t*>(tile_at(block, first)), kTileRowBytes,
                       kBlockStride * sizeof(Pair)};
    };
    strip = {part_at(0), part_at(latent_blocks_)};
  }

  void score(int first, int group, int /*rows*/, float* scores, Prefetcher& ahead) const {
    const Strip strip = strips_[first / kStrip];
    const TileRegister<0> sums;
    const auto add_block = [&](const StripPart& part, int64_t block, const Pair* source, auto keys, auto queries) {
      part.load_block(block, keys);
      queries.load(source + block * kTilePairs);
      sums.add_product(keys, queries);
      ahead.step();
    };
    // Tile registers are not renamed, so two pairs of them take turns.
    const auto add_part = [&](const StripPart& part, int64_t blocks, const Pair* source) {
      for (int64_t block = 0; block < blocks; block += 2) {
        add_block(part, block, source, TileRegister<4>{}, TileRegister<5>{});
        if (block + 1 < blocks) add_block(part, block + 1, source, TileRegister<6>{}, TileRegister<7>{});
      }
    };
    sums.zero();
    add_part(strip.latent, latent_blocks_, queries_of(group, 0));
    add_part(strip.rope, blocks_ - latent_blocks_, queries_of(group, latent_blocks_));
    sums.store(scores);
  }

  void accumulate(const float* weights, int count, int /*rows*/, const Sums& sums, Prefetcher& ahead) const {
    const int strips = ceil_div(count, int{kStrip});
    for (int64_t strip = 0; strip < strips; ++strip) {
      pair_with_zeros(weights + strip * kStrip * kGroup, count - strip * kStrip, weights_ + 2 * strip * kTilePairs);
    }
    int64_t block = 0;
    for (; block + 1 < latent_blocks_; block += 2) accumulate_blocks<true>(block, strips, sums, ahead);
    if (block < latent_blocks_) accumulate_blocks<false>(block, strips, sums, ahead);
  }

  // A block's sums are its even columns, then its odd ones.
  void end(const Sums& sums, int rows) const {
    asm volatile("tilerelease");
    for (int row = 0; row < rows; ++row) {
      for (float* block = sums.row(row); block != sums.row(row) + cache_.latent_dim; block += kBlock) {
        __m512i columns[2];
        Amx::interleave(cpu::load<__m512i>(block), cpu::load<__m512i>(block + 16), columns[0], columns[1]);
        store(block, columns[0]);
        store(block + 16, columns[1]);
      }
    }
  }

 private:
  [[nodiscard]] bool evenly_spaced(const CacheRow* rows) const {
    bool even = true;
    for (int i = 1; i < kStrip; ++i) {
      even &= rows[i].latent - rows[i - 1].latent == cache_.latent.row_stride;
      even &= cache_.rope_dim == 0 || rows[i].rope - rows[i - 1].rope == cache_.rope.row_stride;
    }
    return even;
  }

  // Turns a strip's weights into two [row][token] operands, for the even and the odd columns.
  static void pair_with_zeros(const float* weights, int64_t count, Pair* operands) {
    __m512i rows[kStrip];
    LKV_UNROLLED for (int64_t i = 0; i < kStrip; ++i) rows[i] =
        i < count ? cpu::load<__m512i>(weights + i * kGroup) : __m512i{};
    Amx::transpose(rows);
    LKV_UNROLLED for (int64_t i = 0; i < kGroup; ++i) {
      store(operands + i * kStrip, _mm512_srli_epi32(rows[i], 16));
      store(operands + kTilePairs + i * kStrip, rows[i]);
    }
  }

  // Adds the tile's tokens to one block of columns, or to two.
  template <bool Two>
  void accumulate_blocks(int64_t block, int strips, const Sums& sums, Prefetcher& ahead) const {
    const TileRegister<4> even_weights;
    const TileRegister<5> odd_weights;
    const auto each_block = [&](const auto& step) __attribute__((always_inline)) {
      step(block, TileRegister<0>{}, TileRegister<1>{}, TileRegister<6>{});
      if constexpr (Two) step(block + 1, TileRegister<2>{}, TileRegister<3>{}, TileRegister<7>{});
    };
    const auto stride = static_cast<int64_t>(sums.stride * sizeof(float));
    each_block([&](int64_t index, auto even, auto odd, auto /*values*/) {
      even.load(sums.values + index * kBlock, stride);
      odd.load(sums.values + index * kBlock + 16, stride);
    });
    for (int64_t strip = 0; strip < strips; ++strip) {
      even_weights.load(weights_ + 2 * strip * kTilePairs);
      each_block([&](int64_t index, auto even, auto /*odd*/, auto values) {
        strips_[strip].latent.load_block(index, values);
        even.add_product(even_weights, values);
      });
      ahead.step();
      odd_weights.load(weights_ + (2 * strip + 1) * kTilePairs);
      each_block(
          [&](int64_t /*index*/, auto /*even*/, auto odd, auto values) { odd.add_product(odd_weights, values); });
      ahead.step();
    }
    each_block([&](int64_t index, auto even, auto odd, auto /*values*/) {
      even.store(sums.values + index * kBlock, stride);
      odd.store(sums.values + index * kBlock + 16, stride);
    });
  }

  int groups_;
  Strip* strips_;
  Pair* weights_;  // [strip][even, odd][row][token]
};

}  // namespace

constinit const DecodeKernel kAmxKernel = TileLoop<Amx, AmxKernel>::entry("cpu_amx");

}  // namespace lkv::cpu
