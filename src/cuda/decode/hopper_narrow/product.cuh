// The score product (Q K^T, transposed): sums[token, row] = tile . query. One warpgroup widens the codes in its
// registers and multiplies them by wgmma.
#pragma once

#include "cuda/decode/hopper_narrow/query.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::narrow {

// A score warp's part of a tile.
template <class T>
struct WarpTokens {
  const typename T::Metadata& metadata;
  int row;  // of the first, in the ring
};

template <class T>
class CodesProduct {
 public:
  // Columns that have different scale factors need accumulators of their own. The rope part's are the last.
  static constexpr int kLatentParts = T::kFloatScales ? T::kLatent / kDsBlock : 1;
  static constexpr int kParts = kLatentParts + (T::kBlockScales ? 1 : 0);
  using Sums = float[kParts][T::kSums];
  using Tokens = WarpTokens<T>;

  // `token` is the first of the thread's two in a tile.
  __device__ CodesProduct(const Call& call, const RowCopy& copy, const typename T::Shared& shared, int token)
      : call_(call), query_(QuerySlabs<T>::descriptor(shared)) {
    const auto rows = latent_rows(shared, copy);
    const int row = token % kWarpTokens;
    const bool has_rope = rope_column(0) < call.problem.cache.rope_dim;
    const auto own_row = rows.from(row);
    latent_ = own_row.from(0, LaneCodes::first_byte(quad_lane())).pinned();
    rope_ = rope_rows(shared, copy).from(row, has_rope ? rope_column(0) * Rope::kBits / 8 : 0).pinned();
    drops_ = PinnedPlace<Drops>::of({}, token, quad_lane());
    rope_drops_ = PinnedPlace<RopeDrops>::of({}, token, quad_lane() / 2);
    bytes_ =
        PinnedPlace<ExpandedBytes>::of({}, 0, 0, ExpandedBytes::slot(token / kWarpTokens, quad_index(), quad_lane()));
  }

  // Returns while the last wgmma are still in flight.
  __device__ void start(const Tokens& tokens, typename T::Handoff& handoff, Sums& sums) const {
    Vector vectors[kVectors];
    Vector rope[kRopeVectors];
    const auto fetch_batch = [&](int first) {
#pragma unroll
      for (int octet = first; octet < min(first + kBatchOctets, T::kOctets); ++octet) {
        if (octet % kLoadOctets == 0) fetch(tokens, octet / kLoadOctets, vectors[octet / kLoadOctets]);
      }
      if (first == T::kOctets) fetch_rope(tokens, rope);
    };
    Bytes bytes;
    fetch_batch(0);
#pragma unroll
    for (int first = 0; first < T::kOctets; first += kBatchOctets) {
      const int end = first + kBatchOctets;
      Operand a[kBatchOctets];
#pragma unroll
      for (int octet = first; octet < end; ++octet) {
        widen<Latent>(vectors[octet / kLoadOctets], octet % kLoadOctets, bytes, a[octet - first]);
        if constexpr (T::kExpands) {
          if (octet % 4 == 3) store_expanded(bytes, octet / 4, handoff);
        }
      }
      ptx::pin(a);
      fetch_batch(end);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 2 * first; step < 2 * end; ++step) {
        ptx::wgmma<Latent::kOperand>(sums[step / kPartSteps], a[step / 2 - first][step % 2], query_step(step),
                                     step % kPartSteps > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
    start_rope(rope, sums[kParts - 1]);
  }

  // This lane's codes of its token `t`.
  [[nodiscard]] __device__ SharedTile<LaneCodes> codes(const Tokens& tokens, int t) const {
    return SharedTile<LaneCodes>(latent_.at(EvenRow{tokens.row + 8 * t}));
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  using Operand = uint32_t[2][4];   // two steps, from an octet of each of the thread's tokens
  using Bytes = uint32_t[2][2][4];  // of a vector of 4-bit codes: [half of an octet][token][octet]
  static constexpr int kLoadOctets = kLatentOctetsALoad<Latent>;
  static constexpr int kVectors = T::kOctets / kLoadOctets;
  static constexpr int kRopeVectors = 2 / kRopeOctetsALoad<Rope>;
  static constexpr int kPartSteps = 2 * T::kOctets / kLatentParts;
  // The octets of one group of wgmma. Their operands stay in registers until it completes, which limits their number.
  static constexpr int kBatchOctets = T::kRows > 16 || T::kFloatScales ? 1 : kIsE2m1<Rope> ? 4 : 2;
  static constexpr int kRopeBatch = min(kBatchOctets, 2);

  // One load for each of the thread's tokens.
  struct Vector {
    uint32_t words[2][4];
    uint32_t drops[2];
  };

  __device__ static int rope_column(int octet) { return column_of(octet, quad_lane(), kRopeOctetsALoad<Rope>); }

  [[nodiscard]] __device__ ptx::Descriptor query_step(int step) const { return QuerySlabs<T>::at_step(query_, step); }

  __device__ void fetch(const Tokens& tokens, int index, Vector& vector) const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if constexpr (T::kMxScales) {
        vector.drops[t] = ptx::load_shared<uint8_t>(drops_.after(&tokens.metadata.drops[8 * t][index]));
      }
      load_words(vector.words[t], codes(tokens, t).at(index));
    }
  }

  // Columns past the row's end are multiplied with zeros in the query, but zero times NaN is NaN. So they are only
  // loaded as e2m1 codes, which are all finite.
  __device__ void fetch_rope(const Tokens& tokens, Vector (&vectors)[kRopeVectors]) const {
#pragma unroll
    for (int i = 0; i < 2 * kRopeVectors; ++i) {
      const int t = i % 2;
      Vector& vector = vectors[i / 2];
      const uint32_t from = SharedTile<LaneCodes>(rope_.at(tokens.row + 8 * t)).at(i / 2);
      if constexpr (kIsE2m1<Rope>) {
        vector.drops[t] = ptx::load_shared<uint8_t>(rope_drops_.after(&tokens.metadata.rope_drops[8 * t]));
        const auto words = ptx::load_shared<uint2>(from);
        vector.words[t][0] = words.x, vector.words[t][1] = words.y;
      } else {
#pragma unroll
        for (uint32_t& word : vector.words[t]) word = 0;
        if (rope_column(i / 2) < call_.problem.cache.rope_dim) load_words(vector.words[t], from);
      }
    }
  }

  template <class Codes>
  __device__ static void widen(const Vector& vector, int octet, Bytes& bytes, Operand& a) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      uint32_t pairs[4];
      if constexpr (kIsE2m1<Codes>) {
        Codes::below_top(vector.drops[t]).bytes(vector.words[t][octet], bytes[0][t][octet], bytes[1][t][octet]);
        Codes::pairs_from_bytes(bytes[0][t][octet], bytes[1][t][octet], pairs);
      } else {
        Codes::pairs_along_row(vector.words[t] + octet * Codes::kBits / 4, pairs);
      }
#pragma unroll
      for (int p = 0; p < 4; ++p) a[p / 2][p % 2 * 2 + t] = pairs[p];
    }
  }

  __device__ void store_expanded(const Bytes& bytes, int vector, typename T::Handoff& handoff) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& [a, b, c, d] = bytes[i / 2][i % 2];
      ptx::store_shared(bytes_.after(handoff.bytes[vector][i / 2][i % 2]), uint4{a, b, c, d});
    }
  }

  __device__ void start_rope(const Vector (&vectors)[kRopeVectors], float (&sums)[T::kSums]) const {
#pragma unroll
    for (int first = 0; first < 2; first += kRopeBatch) {
      if (first > 0) ptx::wgmma_wait<1>();
      Operand a[kRopeBatch];
#pragma unroll
      for (int octet = first; octet < first + kRopeBatch; ++octet) {
        Bytes bytes;
        widen<Rope>(vectors[octet / kRopeOctetsALoad<Rope>], octet % kRopeOctetsALoad<Rope>, bytes, a[octet - first]);
      }
      ptx::pin(a);
      ptx::wgmma_fence();
#pragma unroll
      for (int term = 0; term < T::kRopeTerms; ++term) {
#pragma unroll
        for (int step = 2 * first; step < 2 * (first + kRopeBatch); ++step) {
          ptx::wgmma<Rope::kOperand>(sums, a[step / 2 - first][step % 2], query_step(2 * T::kOctets + 4 * term + step),
                                     kParts == 1 || term + step > 0);
        }
      }
      ptx::wgmma_commit();
    }
  }

  const Call& call_;
  ptx::Descriptor query_;
  SharedTile<LatentRows> latent_;  // these two start at the thread's first load
  SharedTile<RopeRows> rope_;
  PinnedPlace<Drops> drops_;
  PinnedPlace<RopeDrops> rope_drops_;
  PinnedPlace<ExpandedBytes> bytes_;
};

// The same over swizzled rows, which need no widening.
template <class T>
class SwizzledProduct {
 public:
  static constexpr int kParts = 1;
  using Sums = float[kParts][T::kSums];

  __device__ SwizzledProduct(const Call& call, const RowCopy& /*copy*/, const typename T::Shared& shared, int /*token*/)
      : call_(call),
        query_(QuerySlabs<T>::descriptor(shared)),
        rows_(pinned(ptx::shared_address(shared.rows) + Rows::offset(lane_index() % 16, 0, lane_index() / 16))) {}

  __device__ void start(const WarpTokens<T>& tokens, typename T::Handoff& /*handoff*/, Sums& sums) const {
    uint32_t operands[Rows::kLines][4][4] = {};
    const auto fetch = [&](int line) {
      if (line == Rows::kLines - 1 && call_.problem.cache.rope_dim == 0) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::ldmatrix(operands[line][i], Rows::at_step(rows_.at(tokens.row), 4 * line + i));
    };
    fetch(0);
#pragma unroll
    for (int line = 0; line < Rows::kLines; ++line) {
      ptx::pin(operands[line]);
      if (line + 1 < Rows::kLines) fetch(line + 1);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 4 * line; step < 4 * line + 4; ++step) {
        ptx::wgmma<T::Latent::kOperand>(sums[0], operands[line][step % 4], QuerySlabs<T>::at_step(query_, step),
                                        step > 0);
      }
      ptx::wgmma_commit();
      if (line + 1 < Rows::kLines) ptx::wgmma_wait<1>();
    }
  }

 private:
  using Rows = SwizzledRows<T>;

  const Call& call_;
  ptx::Descriptor query_;
  SharedTile<Rows> rows_;  // from the lane's own place
};

template <class T>
using ScoreProduct = std::conditional_t<T::kSwizzled, SwizzledProduct<T>, CodesProduct<T>>;

}  // namespace lkv::cuda::narrow
