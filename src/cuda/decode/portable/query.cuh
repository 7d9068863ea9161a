// The score product's first operand: a warp's columns of a work item's queries, in registers.
#pragma once

#include "cuda/decode/portable/layout.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::portable {

// The order of a sum is free, so a lane's columns are simply those of its 16-byte loads.
template <class Codes>
__device__ __forceinline__ int score_column(Worker worker, int octet) {
  constexpr int kLoadOctets = 16 / Codes::kBits;
  return kQuarter * worker.part +
         8 * ((octet / kLoadOctets * 4 + worker.quad_lane()) * kLoadOctets + octet % kLoadOctets);
}

// Of the rope part, a warp takes 32 columns of every second group of tokens.
__device__ __forceinline__ int rope_column(Worker worker) { return worker.part / 2 * 32 + 8 * worker.quad_lane(); }
__device__ __forceinline__ int rope_group(Worker worker) { return worker.part % 2; }

// A lane's octets in 16 bits, the rope part's last. Rows and columns that are not there are zeros.
struct StoredQuery {
  uint4 octets[kLaneOctets + 1][2];  // of the first and the second row
  Scalar type;

  template <class Codes>
  __device__ static StoredQuery load(const Call& call, const WorkItem& item, Worker worker) {
    const Problem& problem = call.problem;
    StoredQuery query{{}, problem.q_type};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (worker.row(which) >= item.rows) continue;
      const QueryRow row(call, item.job, item.first_row + worker.row(which));
      if (kQuarter * worker.part < problem.cache.latent_dim) {
#pragma unroll
        for (int i = 0; i < kLaneOctets; ++i) {
          query.octets[i][which] =
              load_query_octet(row.in(problem.q_latent), score_column<Codes>(worker, i), query.type);
        }
      }
      if (rope_column(worker) < problem.cache.rope_dim) {
        query.octets[kLaneOctets][which] = load_query_octet(row.in(problem.q_rope), rope_column(worker), query.type);
      }
    }
    if (query.type == Scalar::kE4m3) query.widen_to_bf16();
    return query;
  }

  __device__ void widen_to_bf16() {
#pragma unroll
    for (int i = 0; i < 2 * (kLaneOctets + 1); ++i) {
      Columns values;
      decode_query_octet(octets[i / 2][i % 2], Scalar::kE4m3, values);
      octets[i / 2][i % 2] = gpu::bf16_packet<Warp>(values, 1);
    }
    type = Scalar::kBf16;
  }

  // A power of two that makes the first `Octets` of all lanes exact in fp16, or 0 if their range is too wide for that.
  template <int Octets>
  [[nodiscard]] __device__ float lift_into_f16() const {
    if (type != Scalar::kBf16) return 1;
    uint32_t tops = 0;
    uint32_t bottoms = ~0U;
#pragma unroll
    for (int i = 0; i < 2 * Octets; ++i) {
      const uint4 octet = octets[i / 2][i % 2];
      const Pairs pairs = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
      for (const uint32_t pair : pairs) {
        const uint32_t magnitudes = pair & 0x7fff7fffU;
        tops = __vmaxu2(tops, magnitudes);
        bottoms = __vminu2(bottoms, (magnitudes + 0x7fff7fffU) ^ 0x80008000U);  // one less, so that zero wraps around
      }
    }
    // The largest goes to fp16's last binade. 32 binades further down, a bf16's last bit is still fp16's least.
    const uint32_t top = max(__reduce_max_sync(kAllLanes, max(tops & 0xffff, tops >> 16)) >> 7, 32U);
    const uint32_t bottom = __reduce_min_sync(kAllLanes, min(bottoms & 0xffff, bottoms >> 16)) >> 7;
    return top <= bottom + 32 ? power_of_two(15 + 127 - static_cast<int>(top)) : 0;
  }
};

// One octet of every lane: two steps of the product.
template <class Codes>
struct QueryOctet {
  uint32_t steps[2][4];

  // An fp16 query takes two bf16 terms. The second is what rounding to the first leaves out.
  __device__ void convert(const uint4 (&rows)[2], Scalar type, float lift, int term) {
    const bool as_stored = Codes::kBits == 16 && Codes::kOperand == Element::kBf16 && type == Scalar::kBf16;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Pairs words = {rows[which].x, rows[which].y, rows[which].z, rows[which].w};
      float values[8];
      decode_query_octet(rows[which], type, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = values[Codes::value_in(i, 0)] * (Codes::kBits < 16 ? lift : 1);
        const float high = values[Codes::value_in(i, 1)] * (Codes::kBits < 16 ? lift : 1);
        const uint32_t pair = pair_from_floats<Codes::kOperand>(low, high);
        uint32_t& operand = steps[i / 2][i % 2 * 2 + which];
        operand = term == 0 ? pair : bf16_remainders(low, high, pair);
        if (as_stored) operand = term == 0 ? words[i] : 0;
      }
    }
  }

  // Adds the product with an octet of eight tokens.
  __device__ void multiply(const Pairs& pairs, Sums& sums) const {
    ptx::mma<Codes::kOperand>(sums, steps[0], {pairs[0], pairs[1]});
    ptx::mma<Codes::kOperand>(sums, steps[1], {pairs[2], pairs[3]});
  }
  template <int Groups>
  __device__ void multiply(const Pairs (&pairs)[Groups], Sums (&sums)[Groups]) const {
#pragma unroll
    for (int i = 0; i < Groups; ++i) multiply(pairs[i], sums[i]);
  }
};

// A query in registers. With `TwoRopeTerms`, a bf16 rope part takes an fp16 query.
template <class LatentCodes, class RopeCodes, bool TwoRopeTerms = false>
class Query {
 public:
  using Latent = LatentCodes;
  using Rope = RopeCodes;

  __device__ Query(const StoredQuery& stored, float lift) : restore_(1 / (lift * Latent::kUnit)) {
    if (stored.type == Scalar::kBf16) {
      convert(stored, Scalar::kBf16, lift);
    } else {
      convert(stored, Scalar::kFp16, lift);
    }
  }

  // These two add the product with an octet of each group of tokens, or of one.
  template <int Groups>
  __device__ void multiply_latent(int octet, const Pairs (&pairs)[Groups], Sums (&sums)[Groups]) const {
    latent_[octet].multiply(pairs, sums);
  }
  __device__ void multiply_rope(const Pairs& pairs, Sums& sums) const {
#pragma unroll
    for (const QueryOctet<Rope>& term : rope_) term.multiply(pairs, sums);
  }

  // Times a product with the latent part gives the true one.
  [[nodiscard]] __device__ float restore() const { return restore_; }

 private:
  static constexpr int kRopeTerms = TwoRopeTerms ? 2 : 1;

  __device__ void convert(const StoredQuery& stored, Scalar type, float lift) {
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) latent_[i].convert(stored.octets[i], type, lift, 0);
#pragma unroll
    for (int term = 0; term < kRopeTerms; ++term) rope_[term].convert(stored.octets[kLaneOctets], type, lift, term);
  }

  QueryOctet<Latent> latent_[kLaneOctets];
  QueryOctet<Rope> rope_[kRopeTerms];
  float restore_;
};

// An fp16 query over MXFP4, as two bf16 terms. Registers hold the latent part's first, and shared memory the rest. Two
// neighbouring warps have the same rope columns, so each writes one term of those.
template <class T>
class TwoTermQuery {
 public:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  // Both score groups come here, and the first writes for them.
  __device__ TwoTermQuery(const StoredQuery& stored, typename T::Shared& shared)
      : terms_(pinned_address(&shared.query_terms[threadIdx.x % kGroupThreads])) {
    const int warp = warp_index() - kValueWarps;
    ptx::barrier_sync(kWorkerBarrier, T::kScoreGroups * kGroupThreads);
    write<Rope>(stored, kLaneOctets, warp % 2, warp < kGroupWarps);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      latent_[i].convert(stored.octets[i], Scalar::kFp16, Latent::kLift, 0);
      write<Latent>(stored, i, 1, warp < kGroupWarps);
    }
    ptx::barrier_sync(kWorkerBarrier, T::kScoreGroups * kGroupThreads);
  }

  template <int Groups>
  __device__ void multiply_latent(int octet, const Pairs (&pairs)[Groups], Sums (&sums)[Groups]) const {
    latent_[octet].multiply(pairs, sums);
    read<Latent>(terms_, octet).multiply(pairs, sums);
  }
  __device__ void multiply_rope(const Pairs& pairs, Sums& sums) const {
    read<Rope>(terms_, kLaneOctets).multiply(pairs, sums);
    read<Rope>(terms_ ^ kWarpBytes, kLaneOctets).multiply(pairs, sums);
  }

 private:
  static constexpr uint32_t kWarpBytes = 32 * sizeof(uint4);
  static constexpr uint32_t kStepBytes = kGroupWarps * kWarpBytes;

  template <class Codes>
  __device__ void write(const StoredQuery& stored, int octet, int term, bool wanted) const {
    QueryOctet<Codes> converted;
    converted.convert(stored.octets[octet], Scalar::kFp16, Latent::kLift, term);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const Pairs& words = converted.steps[step];
      if (wanted)
        ptx::store_shared(terms_ + (2 * octet + step) * kStepBytes, uint4{words[0], words[1], words[2], words[3]});
    }
  }

  template <class Codes>
  __device__ static QueryOctet<Codes> read(uint32_t from, int octet) {
    QueryOctet<Codes> term;
#pragma unroll
    for (int step = 0; step < 2; ++step) load_words(term.steps[step], from + (2 * octet + step) * kStepBytes);
    return term;
  }

  uint32_t terms_;
  QueryOctet<Latent> latent_[kLaneOctets];
};

// Calls use(query) with the cheapest operands that hold the query exactly. A score group's warps agree on them, since
// they must wait at the same barrier instructions.
template <class T, class Use>
__device__ __forceinline__ void with_query(const StoredQuery& stored, typename T::Shared& shared, uint32_t score_group,
                                           Use use) {
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  if constexpr (Latent::kBits == 8) {
    if (ptx::converts_e4m3() || stored.type == Scalar::kFp16) {
      const float lift = stored.lift_into_f16<kLaneOctets + (Rope::kBits == 8 ? 1 : 0)>();
      using F16Rope = std::conditional_t<Rope::kBits == 8, E4m3AsF16, Rope>;
      if (!ptx::barrier_any(kScoredBarrier + score_group, kGroupThreads, lift == 0))
        return use(Query<E4m3AsF16, F16Rope, Rope::kBits == 16>(stored, lift));
    }
  } else if constexpr (Latent::kBits == 4) {
    if (stored.type == Scalar::kFp16) return use(TwoTermQuery<T>(stored, shared));
  }
  use(Query<Latent, Rope>(stored, Latent::kLift));
}

}  // namespace lkv::cuda::portable
