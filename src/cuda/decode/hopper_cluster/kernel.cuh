// The Hopper kernel for calls whose shapes bound their lengths. A cluster attends one block of a job's query rows. All
// of its warps have one role, and nothing is scheduled on the device. docs/cluster-kernel.md has its design.
#pragma once

#include "cuda/decode/hopper_cluster/loader.cuh"
#include "cuda/decode/hopper_cluster/merge.cuh"
#include "cuda/decode/hopper_cluster/query.cuh"
#include "cuda/decode/hopper_cluster/softmax.cuh"
#include "cuda/launch.hpp"

namespace lkv::cuda::cluster {

// A team's steps. It leaves its softmax's totals in its exchange.
template <class T>
__device__ __forceinline__ void attend(const Call& call, bool is_valid, Loader<T>& loader, typename T::Shared& shared,
                                       Place place, Output<T::kRowGroups>& out) {
  const auto stages = SharedTile<Strided<T::kStageBytes>>(shared.stages[place.team]);
  Products<T> products(call.problem, shared, place);
  Softmax<T> softmax(call.problem, is_valid, shared, place);
  __syncthreads();  // the scores take the place of the staged query

  // A turn ends one step and begins the next, so that the two share a barrier.
  LKV_KEEP_ROLLED
  for (uint32_t turn = 0;; ++turn) {
    ptx::copy_async_wait<kStages - 1>();
    place.sync_team();
    if (turn > 0) products.accumulate(out);
    const int step = loader.step_in(turn);
    if (step >= loader.end_step()) break;
    const uint32_t stage = stages.at(turn % kStages);
    const float bias = softmax.read_bias(stage);
    T::with_layout(loader.source(step), [&]<class Layout>(Layout) { products.template score<Layout>(stage); });
    place.sync_team();
    softmax.write_weights(step, bias);
    loader.load(turn + kStages, stage);
  }
  softmax.write_totals();
}

template <class T>
__global__ __launch_bounds__(kThreads, 1) void decode(const __grid_constant__ Arguments arguments,
                                                      const __grid_constant__ Call call) {
  auto& shared = shared_memory<typename T::Shared>();
  Merger<T>::prepare(shared);
  ptx::pdl_launch_dependents();

  // A request takes further passes only if max_q_len was wrong.
  LKV_KEEP_ROLLED
  for (uint32_t pass = 0;; ++pass) {
    const Place place;
    const Merger<T> merger(arguments, call, shared, place);
    const int first_row = static_cast<int>(pass * gridDim.y + blockIdx.y) * T::kRows;
    const JobPlace position(arguments);
    Loader<T> loader(arguments, call, position, place);
    ptx::pdl_wait();
    loader.start_lookups();
    Job job{.request = position.request};
    const JobQueries queries(call.problem, position);
    job.valid = loader.read_lengths();
    job.length = loader.length();
    loader.template load<true>(0, ptx::shared_address(shared.stages[place.team][0]));
    job.queries = queries.span();
    merger.open_inbox();
    job.valid &= job.queries.valid;
    // Loads are served in order, so the query comes before the rows that are not needed yet.
    const QueryStager<T> stager(call, job, first_row, place);
    loader.load(1, ptx::shared_address(shared.stages[place.team][1]));
    if (threadIdx.x == 0) shared.queries.has_padding = queries.has_padding();
    stager.store(job, shared);
    ptx::cluster_wait();
    __syncthreads();

    Output<T::kRowGroups> out;
    attend<T>(call, job.valid, loader, shared, place, out);
    merger.send(out, pass % 2);
    merger.merge(pass % 2);
    if (static_cast<int>((pass + 1) * gridDim.y + blockIdx.y) * T::kRows >= uniform(shared.queries.job_rows)) break;
    __syncthreads();
  }
  if (blockIdx.x == 0 && blockIdx.y == 0 && shared.queries.has_padding) {
    gpu::fill_padding<Warp>(call, static_cast<int>(blockIdx.z) * Warp::count() + Warp::index(),
                            static_cast<int>(gridDim.z) * Warp::count());
  }
}

template <class T>
LaunchShape shape_of(const Division& division) {
  return {dim3(division.blocks, division.row_blocks, division.jobs), dim3(kThreads), sizeof(typename T::Shared),
          static_cast<unsigned>(division.blocks)};
}

template <Format First, Format Second>
void launch_formats(const Division& division, const Arguments& arguments, const Call& call, const DeviceInfo& device,
                    cudaStream_t stream) {
  const auto launch_with = [&]<class T>(T /*traits*/) {
    cuda::launch<decode<T>>(shape_of<T>(division), device, stream, arguments, call);
  };
  if (division.rows == kGroup) return launch_with(Traits<First, Second, kGroup>{});
  launch_with(Traits<First, Second, 2 * kGroup>{});
}

}  // namespace lkv::cuda::cluster
