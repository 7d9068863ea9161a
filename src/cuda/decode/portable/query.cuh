// The score product's first operand, a piece's queries: in shared memory and, where that is full, in registers.
#pragma once

#include "cuda/decode/portable/layout.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::portable {

// The two steps of the product that take one octet of every lane.
struct QueryOperands {
  uint32_t steps[2][4];
};

template <class T>
class Query {
 public:
  // All workers take part. Each converts its columns of its first row.
  __device__ Query(const Call& call, typename T::Shared& shared, const Piece& piece, Worker worker)
      : shared_(shared),
        worker_(worker),
        type_(call.problem.q_type),
        latent_(lane_address(latent_block(0, 0))),
        rope_(lane_address(rope_block(0))) {
    const Problem& problem = call.problem;
    uint4 stored[kOctets + 1] = {};
    if (worker_.row(0) < piece.rows) {
      const QueryRow row(call, piece.job, piece.first_row + worker_.row(0));
      if (kQuarter * worker_.quarter < problem.cache.latent_dim) {
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          stored[i] = load_query_octet(row.in(problem.q_latent), worker_.column<Latent>(i), type_);
        }
      }
      if (worker_.rope_column() < problem.cache.rope_dim) {
        const int column = worker_.rope_column() + 8 * worker_.quad_lane();
        stored[kOctets] = load_query_octet(row.in(problem.q_rope), column, type_);
      }
    }
    ptx::barrier_sync(kWorkerBarrier, kWorkerThreads);  // the last piece's handover lies in the same place

    const int rope_term = worker_.quarter % 2;
    if (T::kQuantized || rope_term == 0) {
      write<Rope>(stored[kOctets], type_, rope_term, rope_block(rope_term));
    }
    write_latent(stored, type_, 0);
#pragma unroll
    for (int i = T::kSharedOctets; i < kOctets; ++i) held_[i] = read(latent_ + i * sizeof(shared_.query[0]));
    if (!T::kQuantized || has_second_term()) ptx::barrier_sync(kWorkerBarrier, kWorkerThreads);
    if (has_second_term()) write_latent(stored, Scalar::kFp16, 1);
  }

  // An fp16 query takes two bf16 terms.
  [[nodiscard]] __device__ bool has_second_term() const { return T::kQuantized && type_ == Scalar::kFp16; }

  [[nodiscard]] __device__ QueryOperands latent(int term, int octet) const {
    if (term == 0 && octet >= T::kSharedOctets) return held_[octet];
    return read(latent_ + (term * T::kSharedOctets + octet) * sizeof(shared_.query[0]));
  }
  [[nodiscard]] __device__ QueryOperands rope(int term) const {
    return read(rope_ + term * sizeof(shared_.rope_query[0]));
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;

  [[nodiscard]] __device__ QueryBlock& latent_block(int term, int octet) const {
    return shared_.query[term * T::kSharedOctets + octet][worker_.quarter];
  }
  [[nodiscard]] __device__ QueryBlock& rope_block(int term) const {
    return shared_.rope_query[term][worker_.quarter / 2];
  }

  template <class Codes>
  __device__ void write(uint4 stored, Scalar type, int term, QueryBlock& block) const {
    float values[8];
    decode_query_octet(stored, type, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = values[Codes::value_in(i, 0)] * Codes::kQueryLift;
      const float high = values[Codes::value_in(i, 1)] * Codes::kQueryLift;
      uint32_t pair = pair_from_floats<T::kOperand>(low, high);
      if (T::kQuantized && term == 1) pair = bf16_remainders(low, high, pair);
      block[i][worker_.crew][worker_.lane] = pair;
    }
  }

  __device__ void write_latent(const uint4 (&stored)[kOctets + 1], Scalar type, int term) const {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      write<Latent>(stored[i], type, term, latent_block(term, i));
    }
    ptx::barrier_sync(kWorkerBarrier, kWorkerThreads);
  }

  [[nodiscard]] __device__ uint32_t lane_address(const QueryBlock& block) const {
    return kept(ptx::shared_address(block) + 16 * (worker_.lane ^ 8 * worker_.crew));
  }

  __device__ static QueryOperands read(uint32_t from) {
    QueryOperands operands;
    ptx::ldmatrix(operands.steps[0], from);
    ptx::ldmatrix(operands.steps[1], from + sizeof(QueryBlock) / 2);
    return operands;
  }

  typename T::Shared& shared_;
  Worker worker_;
  Scalar type_;
  uint32_t latent_;  // the lane's addresses in the first blocks
  uint32_t rope_;
  QueryOperands held_[kOctets];
};

}  // namespace lkv::cuda::portable
