// What gpu/lending/graphs.hpp needs from CUDA.
#include "gpu/lending/graphs.hpp"

#include "cuda/workspace/allocation.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

using Nodes = std::vector<CUgraphNode>;

// The runtime's versions of these two changed their signatures in CUDA 13.
struct CapturePoint {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  Nodes last_nodes;  // that the stream's next kernel will follow

  explicit CapturePoint(cudaStream_t stream) {
    static const auto get_info =
        reinterpret_cast<decltype(&cuStreamGetCaptureInfo_v3)>(driver_function("cuStreamGetCaptureInfo"));
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    if (get_info(stream, &status, &id, &graph, &nodes, &edges, &count) != CUDA_SUCCESS ||
        status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      fail_with(cudaErrorStreamCaptureInvalidated, "add to the stream's graph");
    }
    last_nodes.assign(nodes, nodes + count);
  }
};

Nodes predecessors_of(CUgraphNode node) {
  static const auto get =
      reinterpret_cast<decltype(&cuGraphNodeGetDependencies_v2)>(driver_function("cuGraphNodeGetDependencies"));
  size_t count = 0;
  CUresult result = get(node, nullptr, nullptr, &count);
  Nodes nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  if (count > 0) result = get(node, nodes.data(), edges.data(), &count);
  if (result != CUDA_SUCCESS) fail_with(cudaErrorInvalidValue, "read a graph's edges");
  return nodes;
}

struct Graphs {
  using Device = DeviceInfo;
  using Stream = cudaStream_t;
  using Node = CUgraphNode;
  using RelaxedCapture = cuda::RelaxedCapture;
  using Allocation = cuda::Allocation;
  using CapturePoint = cuda::CapturePoint;
  static constexpr int32_t kDeviceType = LKV_DEVICE_CUDA;
  static constexpr auto predecessors_of = cuda::predecessors_of;

  static std::shared_ptr<Allocation> allocate(size_t bytes, const DeviceInfo& device) {
    cudaStream_t stream = private_stream(device);
    auto workspace = std::make_shared<Allocation>(bytes, device, stream);
    check(cudaStreamSynchronize(stream), "wait for a workspace's counters");
    return workspace;
  }

  // CUDA destroys a user object once its graph, and all that was made from the graph, is gone and has finished.
  static void on_end(CUgraph graph, const DeviceInfo& device, void (*function)(void*), void* data) {
    private_stream(device);  // starts the background work
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, data, function, 1, cudaUserObjectNoDestructorSync),
          "tie a workspace to a graph");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "tie a workspace to a graph");
  }
};

}  // namespace

void lend_to_graph(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
  gpu::Captures<Graphs>::all().lend(bytes, device, stream, use);
}

}  // namespace lkv::cuda
