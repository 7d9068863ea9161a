// One warp's share of both products: a slab of columns, for all of a step's tokens. Codes are dequantized once, and
// stay in registers from the scores to the output. Tokens, and then columns, lie on the 16-row side of mma.sync.
#pragma once

#include "cuda/decode/hopper_cluster/layout.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::cluster {

// Of a group of query rows, a thread has rows 2 quad_lane() and the next, which are its sides. Of the slab it has eight
// columns: two runs of four, the first at first_column().
template <int RowGroups>
struct Output {
  float sums[RowGroups][4][4] = {};

  __device__ static uint32_t first_column(uint32_t quad) { return quad / 2 * kLaneColumns + quad % 2 * 4; }

  [[nodiscard]] __device__ float at(int group, int side, int column) const {
    return sums[group][column / 2][column % 2 * 2 + side];
  }
};

template <class T>
class Products {
 public:
  using Exchange = TeamExchange<T::kRows>;

  __device__ Products(const Problem& problem, typename T::Shared& shared, Place place)
      : cache_(problem.cache),
        exchange_(shared.teams[place.team]),
        rope_query_(&shared.queries.rope[place.swapped(quad_index())][2 * quad_lane()]),
        slab_(place.slab) {
#pragma unroll
    for (int i = 0; i < 2 * T::kRowGroups; ++i) {
      const auto& row = shared.teams[0].latent_query[i / 2 * kGroup + place.swapped(quad_index())];
      load_words(query_[i / 2][i % 2], ptx::shared_address(&row[kStripPackets * slab_ + 2 * quad_lane() + i % 2]));
    }
  }

  // Writes what this slab adds to the step's scores. It is NaN if a code is.
  template <class Layout>
  __device__ void score(uint32_t stage) {
    CacheView cache;  // with widths that the compiler knows
    cache.latent_dim = Layout::kWidths.latent;
    cache.rope_dim = kSlabColumns;
    const auto fetch = [&](int token_group, int slab) {
      const int token = kGroup * token_group + quad_index();
      StagedRow row = Layout::row(stage, token);
      if (Layout::kShiftsScales) row.scales += ptx::load_shared<uint8_t>(stage + Layout::kShifts + token);
      SlabCodes codes;
      typename Layout::Reader(cache, row, quad_lane()).fetch(slab, codes);
      return codes;
    };
    uint32_t nan_marks = 0;
    if constexpr (T::kMayHaveRope) {
      if (has_rope() && slab_ < kTokenGroups) score_rope<Layout>(fetch(slab_, kLatentSlabs), nan_marks);
    }
    if (Layout::kTailColumns > 0 && slab_ >= kSlabs - 1) {
      score_slab<Layout>(kSlabs - 1, fetch, nan_marks);
    } else {
      score_slab<Layout>(slab_, fetch, nan_marks);
    }
  }

  __device__ void accumulate(Output<T::kRowGroups>& out) const {
#pragma unroll
    for (int group = 0; group < T::kRowGroups; ++group) {
      const auto rescales = reinterpret_cast<const float2*>(exchange_.rescales)[4 * group + quad_lane()];
      const auto weights = reinterpret_cast<const uint4*>(exchange_.weights)[32 * group + lane_index()];
      const uint32_t halves[2][2] = {{weights.x, weights.y}, {weights.z, weights.w}};
#pragma unroll
      for (int i = 0; i < 16; ++i) out.sums[group][i / 4][i % 4] *= i % 2 == 0 ? rescales.x : rescales.y;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto& early = values_[i / 4 * 2];
        const auto& late = values_[i / 4 * 2 + 1];
        const int pair = i % 4 * 2;
        ptx::mma<Element::kBf16>(out.sums[group][i % 4], {early[pair], early[pair + 1], late[pair], late[pair + 1]},
                                 halves[i / 4]);
      }
    }
  }

 private:
  using Sums = float[T::kRowGroups][4];  // of half a step

  [[nodiscard]] __device__ bool has_rope() const { return T::kMayHaveRope && cache_.rope_dim > 0; }

  __device__ static void multiply(const Pairs (&early)[2], const Pairs (&late)[2],
                                  const Pairs (&query)[T::kRowGroups][2], Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4 * T::kRowGroups; ++i) {
      const int group = i % T::kRowGroups;
      const int octet = i / T::kRowGroups / 2;
      const int pair = i / T::kRowGroups % 2 * 2;
      ptx::mma<Element::kBf16>(sums[group],
                               {early[octet][pair], late[octet][pair], early[octet][pair + 1], late[octet][pair + 1]},
                               {query[group][octet][pair], query[group][octet][pair + 1]});
    }
  }

  [[nodiscard]] __device__ float4& share(int slab, int group, int half) const {
    return exchange_.scores[slab][4 * group + quad_lane()].sums[half][quad_index()];
  }

  template <class Layout, class Fetch>
  __device__ void score_slab(int slab, Fetch fetch, uint32_t& nan_marks) {
    using Reader = typename Layout::Reader;
    SlabCodes codes[kTokenGroups];
#pragma unroll
    for (int i = kTokenGroups - 1; i >= 0; --i) codes[i] = fetch(i, slab);
    // The first half comes last and reports NaN, since a row that sees any of the step's tokens sees its first.
#pragma unroll
    for (int half = 1; half >= 0; --half) {
      const SlabOperands operands[2] = {Reader::widen(slab, codes[2 * half], nan_marks),
                                        Reader::widen(slab, codes[2 * half + 1], nan_marks)};
      Sums sums = {};
      multiply(operands[0].keys, operands[1].keys, query_, sums);
      // The scores sum over columns, and the output over tokens.
#pragma unroll
      for (int i = 0; i < 16; ++i)
        values_[2 * half + i / 8][i % 8] = ptx::transposed(operands[i / 8].values[i / 4 % 2][i % 4]);
      const bool has_nan = Reader::kHasE4m3 && half == 0 &&
                           __any_sync(kAllLanes, (nan_marks & Bf16Operands<Codec::kE4m3>::kNanMarks) != 0);
#pragma unroll
      for (int group = 0; group < T::kRowGroups; ++group) {
        float (&four)[4] = sums[group];
        if constexpr (Reader::kHasFloatScales) {
#pragma unroll
          for (int i = 0; i < 4; ++i) four[i] *= Reader::factor_of(codes[2 * half + i / 2]);
        }
        share(slab, group, half) = {has_nan ? NAN : four[0], has_nan ? NAN : four[1], four[2], four[3]};
      }
    }
  }

  // Each of the first four warps takes the rope part of one group of tokens.
  template <class Layout>
  __device__ void score_rope(const SlabCodes& codes, uint32_t& nan_marks) const {
    Pairs query[T::kRowGroups][2];
#pragma unroll
    for (int i = 0; i < 2 * T::kRowGroups; ++i) {
      load_words(query[i / 2][i % 2], rope_query_.at(i / 2, i % 2));
    }
    Sums sums = {};
    multiply(Layout::Reader::widen(kLatentSlabs, codes, nan_marks).keys, {}, query, sums);
#pragma unroll
    for (int group = 0; group < T::kRowGroups; ++group) {
      reinterpret_cast<float2*>(&share(kSlabs, group, slab_ / 2))[slab_ % 2] = {sums[group][0], sums[group][1]};
    }
  }

  const CacheView& cache_;
  Exchange& exchange_;
  SharedTile<Strided<kGroup * sizeof(Queries<T::kRows>::rope[0]), sizeof(uint4)>> rope_query_;  // [group][octet]
  int slab_;
  Pairs query_[T::kRowGroups][2];
  uint32_t values_[kTokenGroups][8] = {};
};

}  // namespace lkv::cuda::cluster
