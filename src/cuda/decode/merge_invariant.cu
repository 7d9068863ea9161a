// Under batch invariance a block may hold any number of split passes, so a second kernel merges them.
#include "cuda/decode/merge.cuh"
#include "cuda/decode/merge_invariant.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {
namespace {

constexpr int kThreads = 256;

// blockIdx.y takes its share of the slices of every row block of a job.
__global__ __launch_bounds__(kThreads) void merge_invariant(const __grid_constant__ Call call) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const PartialLayout layout{schedule.block_rows, problem.cache.latent_dim / kPacketColumns};
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();

  Piece piece;
  piece.job_index = static_cast<int32_t>(blockIdx.x);
  piece.job = schedule.job(problem, piece.job_index);
  const int rows = piece.job.queries.count * problem.heads;
  for (; piece.first_row < rows; piece.first_row += schedule.block_rows) {
    piece.rows = smaller(rows - piece.first_row, schedule.block_rows);
    const Split split = invariant_split(problem, schedule, piece);
    if (split.count <= 1) return;
    const int each = ceil_div<int>(split.count, static_cast<int>(gridDim.y));
    const int first = static_cast<int>(blockIdx.y) * each;
    merge_slices<kThreads>(call, layout, piece, split, first, first + each, static_cast<int>(threadIdx.x),
                           [] { return true; });
  }
}

}  // namespace

void launch_merge_invariant(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const int most_pieces = invariant_slots_a_block(call.problem);
  if (most_pieces <= 1 || call.schedule.jobs == 0) return;
  const int shares = clamped(8 * device.sm_count / call.schedule.jobs, 1, most_pieces);
  launch<merge_invariant>({dim3(call.schedule.jobs, shares), dim3(kThreads)}, device, stream, call);
}

}  // namespace lkv::cuda
