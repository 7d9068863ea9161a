// What gpu/lending/graphs.hpp needs from HIP.
#include "gpu/lending/graphs.hpp"

#include "hip/workspace/allocation.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

struct Graphs {
  using Device = DeviceInfo;
  using Stream = hip::Stream;
  using Node = GraphNode;
  using RelaxedCapture = hip::RelaxedCapture;
  using Allocation = hip::Allocation;
  static constexpr int32_t kDeviceType = LKV_DEVICE_HIP;

  struct CapturePoint {
    CaptureId id = 0;
    Graph graph = nullptr;
    std::vector<Node> last_nodes;

    explicit CapturePoint(Stream stream) {
      CaptureStatus status{};
      const Node* nodes = nullptr;
      size_t count = 0;
      check(runtime().hipStreamGetCaptureInfo_v2(stream, &status, &id, &graph, &nodes, &count), "read a capture");
      if (status != CaptureStatus::kActive) fail_with(Status::kCaptureInvalidated, "add to the stream's graph");
      last_nodes.assign(nodes, nodes + count);
    }
  };

  static std::shared_ptr<Allocation> allocate(size_t bytes, const DeviceInfo& /*device*/) {
    return std::make_shared<Allocation>(bytes);
  }

  static std::vector<Node> predecessors_of(Node node) {
    size_t count = 0;
    check(runtime().hipGraphNodeGetDependencies(node, nullptr, &count), "count a node's edges");
    std::vector<Node> nodes(count);
    if (count > 0) check(runtime().hipGraphNodeGetDependencies(node, nodes.data(), &count), "read a node's edges");
    return nodes;
  }

  // A replay may still be running then, but freeing waits for it.
  static void on_end(Graph graph, const DeviceInfo& /*device*/, void (*function)(void*), void* data) {
    constexpr const char* kAction = "tie a workspace to a graph";
    UserObject object = nullptr;
    check(runtime().hipUserObjectCreate(&object, data, function, 1, kUserObjectNoDestructorSync), kAction);
    check(runtime().hipGraphRetainUserObject(graph, object, 1, kGraphUserObjectMove), kAction);
  }
};

}  // namespace

void lend_to_graph(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use) {
  gpu::Captures<Graphs>::all().lend(bytes, device, stream, use);
}

}  // namespace lkv::hip
