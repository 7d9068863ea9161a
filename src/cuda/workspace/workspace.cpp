#include "cuda/workspace/workspace.hpp"

#include "cuda/workspace/allocation.hpp"

namespace lkv::cuda {

void with_own_workspace(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
  (is_capturing(stream) ? lend_to_graph : lend_to_stream)(bytes, device, stream, use);
}

// An allocator may hand out memory that the stream's earlier kernels still use, so the zeroing follows those. Under
// capture nothing has run, and the graph's own earlier kernels may use the memory, so it is zeroed now and at each
// replay.
void prepare_workspace(void* memory, size_t bytes, const DeviceInfo& device, cudaStream_t stream) {
  const RelaxedCapture relaxed;
  zero_counters(memory, bytes, stream);
  if (is_capturing(stream)) {
    stream = private_stream(device);
    zero_counters(memory, bytes, stream);
  }
  check(cudaStreamSynchronize(stream), "wait for a workspace's counters");
}

}  // namespace lkv::cuda
