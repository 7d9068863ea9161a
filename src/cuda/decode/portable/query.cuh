// Q, the A operand of the score product. A score warp holds its columns of a work item's query rows in registers.
#pragma once

#include "cuda/decode/portable/tiles.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::portable {

// The first column of a lane's `octet`. A dot product may take its columns in any order, so each lane takes those that
// its 16-byte loads of the cache bring, and no code has to move between lanes.
template <class Codes>
__device__ __forceinline__ int score_column(Consumer consumer, int octet) {
  constexpr int kLoadOctets = 16 / Codes::kBits;
  return kQuarter * consumer.part +
         8 * ((octet / kLoadOctets * 4 + consumer.quad_lane()) * kLoadOctets + octet % kLoadOctets);
}

// The rope part is too narrow to divide by four, so a warp takes 32 of its columns, in every second token group.
__device__ __forceinline__ int rope_column(Consumer consumer) {
  return consumer.part / 2 * 32 + 8 * consumer.quad_lane();
}
__device__ __forceinline__ int rope_group(Consumer consumer) { return consumer.part % 2; }

// A lane's octets of the query as bf16 or fp16, with the rope part's last. Absent rows and columns are zeros.
struct StoredQuery {
  uint4 octets[kLaneOctets + 1][2];  // of the first and the second row
  Scalar type;

  template <class Codes>
  __device__ static StoredQuery load(const Call& call, const WorkItem& item, Consumer consumer) {
    const Problem& problem = call.problem;
    StoredQuery query{{}, problem.q_type};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (consumer.row(which) >= item.rows) continue;
      const QueryRow row(call, item.job, item.first_row + consumer.row(which));
      if (kQuarter * consumer.part < problem.cache.latent_dim) {
#pragma unroll
        for (int i = 0; i < kLaneOctets; ++i) {
          query.octets[i][which] =
              load_query_octet(row.in(problem.q_latent), score_column<Codes>(consumer, i), query.type);
        }
      }
      if (rope_column(consumer) < problem.cache.rope_dim) {
        query.octets[kLaneOctets][which] = load_query_octet(row.in(problem.q_rope), rope_column(consumer), query.type);
      }
    }
    if (query.type == Scalar::kE4m3) query.convert_to_bf16();
    return query;
  }

  __device__ void convert_to_bf16() {
#pragma unroll
    for (int i = 0; i < 2 * (kLaneOctets + 1); ++i) {
      Columns values;
      decode_query_octet(octets[i / 2][i % 2], Scalar::kE4m3, values);
      octets[i / 2][i % 2] = gpu::bf16_packet<Warp>(values, 1);
    }
    type = Scalar::kBf16;
  }

  // A power of two that makes the first `Octets` octets of every lane exact in fp16 when they are multiplied by it, or
  // 0 if their range is too wide for that.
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
        // Subtracting one from each half makes zeros wrap around, so that they are never the minimum.
        bottoms = __vminu2(bottoms, (magnitudes + 0x7fff7fffU) ^ 0x80008000U);
      }
    }
    // The largest value is moved to fp16's top binade. A bf16 that is up to 32 binades smaller is then still exact,
    // since its last bit is worth at least fp16's smallest subnormal.
    const uint32_t top = max(__reduce_max_sync(kAllLanes, max(tops & 0xffff, tops >> 16)) >> 7, 32U);
    const uint32_t bottom = __reduce_min_sync(kAllLanes, min(bottoms & 0xffff, bottoms >> 16)) >> 7;
    return top <= bottom + 32 ? power_of_two(15 + 127 - static_cast<int>(top)) : 0;
  }
};

// The A fragments for one octet of every lane, which are two k-steps of the product.
template <class Codes>
struct QueryOctet {
  uint32_t steps[2][4];

  // Term 0 is the query rounded to the operand type. Term 1 is that rounding's error, for an fp16 query in bf16.
  __device__ void convert(const uint4 (&rows)[2], Scalar type, float lift, int term) {
    constexpr bool kQuantized = Codes::kBits < 16;
    const bool as_stored = Codes::kCodec == Codec::kBf16 && type == Scalar::kBf16;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Pairs words = {rows[which].x, rows[which].y, rows[which].z, rows[which].w};
      float values[8];
      decode_query_octet(rows[which], type, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = values[Codes::value_in(i, 0)] * (kQuantized ? lift : 1);
        const float high = values[Codes::value_in(i, 1)] * (kQuantized ? lift : 1);
        const uint32_t pair = pair_from_floats<Codes::kOperand>(low, high);
        uint32_t& operand = steps[i / 2][i % 2 * 2 + which];
        operand = term == 0 ? pair : bf16_remainders({low, high}, pair);
        if (as_stored) operand = term == 0 ? words[i] : 0;
      }
    }
  }

  // Adds the product with an octet of eight tokens.
  __device__ void multiply(const Pairs& pairs, Accumulator& sums) const {
    ptx::mma<Codes::kOperand>(sums, steps[0], {pairs[0], pairs[1]});
    ptx::mma<Codes::kOperand>(sums, steps[1], {pairs[2], pairs[3]});
  }
  template <int Groups>
  __device__ void multiply(const Pairs (&pairs)[Groups], Accumulator (&sums)[Groups]) const {
#pragma unroll
    for (int i = 0; i < Groups; ++i) multiply(pairs[i], sums[i]);
  }
};

// A query that is wholly in registers. `TwoRopeTerms` lets an fp16 query meet a bf16 rope part without rounding.
template <class LatentCodes, class RopeCodes, bool TwoRopeTerms = false>
class Query {
 public:
  using Latent = LatentCodes;
  using Rope = RopeCodes;

  __device__ Query(const StoredQuery& stored, float lift) : descale_(1 / (lift * Latent::kUnit)) {
    if (stored.type == Scalar::kBf16) {
      convert(stored, Scalar::kBf16, lift);
    } else {
      convert(stored, Scalar::kFp16, lift);
    }
  }

  // These add the product with one octet: of each token group for the latent part, and of one for the rope part.
  template <int Groups>
  __device__ void multiply_latent(int octet, const Pairs (&pairs)[Groups], Accumulator (&sums)[Groups]) const {
    latent_[octet].multiply(pairs, sums);
  }
  __device__ void multiply_rope(const Pairs& pairs, Accumulator& sums) const {
#pragma unroll
    for (const QueryOctet<Rope>& term : rope_) term.multiply(pairs, sums);
  }

  // The factor that takes the lift and the codes' unit out of a product with the latent part.
  [[nodiscard]] __device__ float descale() const { return descale_; }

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
  float descale_;
};

// An fp16 query over e2m1 codes, as the sum of two bf16 terms. Registers have room only for the latent part's first
// term, so shared memory holds the rest. Paired warps have the same rope columns, so each stores one of their terms.
template <class T>
class TwoTermQuery {
 public:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  // Both score groups construct this, and the first writes the terms for both. The first barrier waits until no warp
  // still reads the previous work item's terms.
  __device__ TwoTermQuery(const StoredQuery& stored, SharedStorage<T>& shared)
      : terms_(Terms(shared.query_terms).from(0, threadIdx.x % kScoreGroupThreads).pinned()) {
    const int warp = warp_index() - kValueWarps;
    ptx::barrier_sync(kConsumerBarrier, T::kScoreGroups * kScoreGroupThreads);
    write<Rope>(stored, kLaneOctets, warp % 2, warp < kScoreGroupWarps);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      latent_[i].convert(stored.octets[i], Scalar::kFp16, Latent::kLift, 0);
      write<Latent>(stored, i, 1, warp < kScoreGroupWarps);
    }
    ptx::barrier_sync(kConsumerBarrier, T::kScoreGroups * kScoreGroupThreads);
  }

  template <int Groups>
  __device__ void multiply_latent(int octet, const Pairs (&pairs)[Groups], Accumulator (&sums)[Groups]) const {
    latent_[octet].multiply(pairs, sums);
    read<Latent>(terms_, octet).multiply(pairs, sums);
  }
  __device__ void multiply_rope(const Pairs& pairs, Accumulator& sums) const {
    read<Rope>(terms_, kLaneOctets).multiply(pairs, sums);
    read<Rope>(of_paired_warp(terms_), kLaneOctets).multiply(pairs, sums);
  }

 private:
  using Terms = SharedTile<QueryTermLayout>;

  template <class Codes>
  __device__ void write(const StoredQuery& stored, int octet, int term, bool wanted) const {
    QueryOctet<Codes> converted;
    converted.convert(stored.octets[octet], Scalar::kFp16, Latent::kLift, term);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const Pairs& words = converted.steps[step];
      if (wanted) terms_.store(uint4{words[0], words[1], words[2], words[3]}, 2 * octet + step, 0);
    }
  }

  template <class Codes>
  __device__ static QueryOctet<Codes> read(Terms from, int octet) {
    QueryOctet<Codes> term;
#pragma unroll
    for (int step = 0; step < 2; ++step) load_words(term.steps[step], from.at(2 * octet + step, 0));
    return term;
  }

  Terms terms_;
  QueryOctet<Latent> latent_[kLaneOctets];
};

// Calls use(query) with the cheapest operands that hold the query exactly. Each choice has its own copy of the main
// loop, and a score group's warps must wait at the same barrier instruction, so they vote on the choice.
template <class T, class Use>
__device__ __forceinline__ void with_query(const StoredQuery& stored, SharedStorage<T>& shared, uint32_t score_group,
                                           Use use) {
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  if constexpr (Latent::kCodec == Codec::kE4m3) {
    if (ptx::converts_e4m3() || stored.type == Scalar::kFp16) {
      constexpr bool kE4m3Rope = Rope::kCodec == Codec::kE4m3;
      const float lift = stored.lift_into_f16<kLaneOctets + (kE4m3Rope ? 1 : 0)>();
      using F16Rope = std::conditional_t<kE4m3Rope, E4m3AsF16, Rope>;
      if (!ptx::barrier_any(kScoresBarrier + score_group, kScoreGroupThreads, lift == 0)) {
        return use(Query<E4m3AsF16, F16Rope, Rope::kCodec == Codec::kBf16>(stored, lift));
      }
    }
  } else if constexpr (T::kTwoTermQuery) {
    if (stored.type == Scalar::kFp16) return use(TwoTermQuery<T>(stored, shared));
  }
  use(Query<Latent, Rope>(stored, Latent::kLift));
}

}  // namespace lkv::cuda::portable
