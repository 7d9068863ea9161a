// Staging a block of query rows, and all else that depends on a row's place in the call. A warp takes one row.
#pragma once

#include "cuda/decode/hopper_cluster/loader.cuh"

namespace lkv::cuda::cluster {

// A job's query tokens. Under qo_indptr, making this waits for one load, whose lanes take the entries around the job's
// and at both ends. It must not follow the first rows, since loads are served in order.
class JobQueries {
 public:
  __device__ JobQueries(const Problem& problem, JobPlace job) : problem_(problem), job_(job) {
    if (!problem.qo_indptr) [[likely]]
      return;
    const int lane = lane_index();
    const int index = lane < 2 ? job.request + lane : lane % 2 * problem.batch;
    const uint32_t bytes = problem.qo_indptr.wide ? 8 : 4;
    const int32_t entry =
        PendingIndex(static_cast<const uint8_t*>(problem.qo_indptr.data) + int64_t{index} * bytes, bytes)
            .saturated(bytes);
    span_ = problem.queries_between(Warp::shuffle(entry, 0), Warp::shuffle(entry, 1));
    has_padding_ = __any_sync(kAllLanes, lane >= 2 && entry != lane % 2 * problem.q_tokens);
  }

  [[nodiscard]] __device__ QuerySpan span() const {
    if (!problem_.qo_indptr) return problem_.sparse ? QuerySpan{job_.token, 1} : QuerySpan{0, problem_.q_len};
    return span_;
  }

  // Whether some of the call's query tokens belong to no job.
  [[nodiscard]] __device__ bool has_padding() const { return has_padding_; }

 private:
  const Problem& problem_;
  JobPlace job_;
  QuerySpan span_{};
  bool has_padding_ = false;
};

template <class T>
class QueryStager {
 public:
  // Only starts the loads. With 8 rows, the second team has them, since it may have a step less.
  __device__ QueryStager(const Call& call, const Job& job, int first_row, Place place)
      : problem_(call.problem),
        row_(static_cast<int>(place.warp) - (kTeams * kSlabs - T::kRows)),
        place_(call, job, first_row + max(row_, 0)),
        exists_(row_ >= 0 && first_row + row_ < job.queries.count * problem_.heads) {
    if (!exists_) return;
    const uint8_t* latent = place_.in(problem_.q_latent);
#pragma unroll
    for (int i = 0; i < 2; ++i) octets_[i] = load_query_octet(latent, 8 * (32 * i + lane_index()), problem_.q_type);
    if (T::kMayHaveRope && 8 * lane_index() < problem_.cache.rope_dim) {
      octets_[2] = load_query_octet(place_.in(problem_.q_rope), 8 * lane_index(), problem_.q_type);
    }
    if (problem_.sink != nullptr) sink_ = problem_.sink[place_.head];
    q_scale_ = problem_.q_scale.stored();
    tensor_scale_ = problem_.cache.tensor_scale.stored();
  }

  // A row that doesn't exist is zeros.
  __device__ void store(const Job& job, typename T::Shared& shared) const {
    if (row_ < 0) return;
    auto& queries = shared.queries;
    const auto store_as = [&](Scalar type) {
#pragma unroll
      for (int i = 0; i < 2; ++i) shared.teams[0].latent_query[row_][32 * i + lane_index()] = lifted(octets_[i], type);
      if (T::kMayHaveRope && lane_index() < kStripPackets) queries.rope[row_][lane_index()] = lifted(octets_[2], type);
    };
    if (problem_.q_type == Scalar::kBf16) {
      store_as(Scalar::kBf16);
    } else {
      store_as(Scalar::kE4m3);
    }
    if (lane_index() != 0) return;
    const int later_tokens = job.queries.first_token + job.queries.count - 1 - place_.token;
    queries.seen[row_] = problem_.causal ? job.length - later_tokens : INT32_MAX;
    queries.sinks[row_] = sink_;
    queries.rows[row_] = {exists_ ? place_.in(problem_.out) : nullptr,
                          problem_.lse.base != nullptr ? reinterpret_cast<float*>(place_.in(problem_.lse)) : nullptr};
    if (row_ != 0) return;
    queries.job_rows = job.queries.count * problem_.heads;
    queries.output_scale = Factor::checked(tensor_scale_);
    queries.score_scale = problem_.sm_scale * kLog2E * Factor::checked(q_scale_) * queries.output_scale;
  }

 private:
  __device__ static uint4 lifted(uint4 octet, Scalar type) {
    Pairs pairs;
    lifted_query_pairs(octet, type, false, pairs);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  const Problem& problem_;
  int row_;  // in the block. Negative: this warp has none
  QueryRow place_;
  bool exists_;
  uint4 octets_[3] = {};  // two of the latent part, and one of the rope part
  float sink_ = 0;
  float q_scale_ = 1;
  float tensor_scale_ = 1;
};

}  // namespace lkv::cuda::cluster
