// Workspaces for captured calls. They belong to the graph, and are freed with it. Calls share one only where the
// graph's own edges order them, or where their graphs share a memory pool and so never run at the same time.
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/backend.hpp"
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

// Calls of one graph that follow each other.
struct Chain {
  int32_t device = 0;
  CUgraphNode last_call = nullptr;
  std::vector<std::shared_ptr<Allocation>> workspaces;  // growing in size. Earlier calls keep the address of theirs
};

struct Capture {
  uint64_t pool = 0;
  std::vector<Chain> chains;

  // The number of the nearest chain that ends before `nodes`, or of a new one.
  size_t chain_before(Nodes nodes, int32_t device) {
    std::set<CUgraphNode> seen(nodes.begin(), nodes.end());
    for (size_t next = 0; next < nodes.size() && !chains.empty(); ++next) {
      for (size_t i = 0; i < chains.size(); ++i) {
        if (chains[i].last_call == nodes[next] && chains[i].device == device) return i;
      }
      for (CUgraphNode earlier : predecessors_of(nodes[next])) {
        if (seen.insert(earlier).second) nodes.push_back(earlier);
      }
    }
    chains.push_back({device, nullptr, {}});
    return chains.size() - 1;
  }
};

// The captures whose graphs, or executables of them, are alive.
class Captures {
 public:
  static Captures& all() {
    static auto* const captures = new Captures;  // never destroyed: graphs may outlive main
    return *captures;
  }

  void lend(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
    const CapturePoint point(stream);
    std::unique_lock lock(mutex_);
    if (!by_id_.contains(point.id)) {
      lock.unlock();  // the caller's function may need Python's lock
      const lkv_graph_pool_query query = graph_pool_query;
      const uint64_t pool = query != nullptr ? query({LKV_DEVICE_CUDA, device.index}, stream) : 0;
      lock.lock();
      if (!by_id_.contains(point.id)) begin(point, pool, device);
    }
    Capture& capture = by_id_.at(point.id);
    const size_t number = capture.chain_before(point.last_nodes, device.index);
    Chain& chain = capture.chains[number];
    if (chain.workspaces.empty() || chain.workspaces.back()->bytes() < bytes) {
      chain.workspaces.push_back(find_or_allocate(capture, number, bytes, device));
    }
    use(chain.workspaces.back()->memory());
    chain.last_call = CapturePoint(stream).last_nodes.at(0);
  }

 private:
  // CUDA destroys a user object once its graph, and all that was made from the graph, is gone and has finished.
  void begin(const CapturePoint& point, uint64_t pool, const DeviceInfo& device) {
    private_stream(device);  // starts what run_in_background needs
    const auto end = [](void* id) { run_in_background({}, [id] { all().end(bits_as<cuuint64_t>(id)); }); };
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, bits_as<void*>(point.id), end, 1, cudaUserObjectNoDestructorSync),
          "tie a workspace to a graph");
    check(cudaGraphRetainUserObject(point.graph, object, 1, cudaGraphUserObjectMove), "tie a workspace to a graph");
    by_id_[point.id].pool = pool;
  }

  void end(cuuint64_t id) {
    decltype(by_id_)::node_type ended;  // freed after the lock is released
    const std::scoped_lock lock(mutex_);
    ended = by_id_.extract(id);
  }

  // Chains of the same number share within a pool. Sizes double, so that the outgrown ones add up to less than the
  // last.
  std::shared_ptr<Allocation> find_or_allocate(const Capture& capture, size_t chain, size_t bytes,
                                               const DeviceInfo& device) const {
    size_t outgrown = 0;
    for (const auto& [id, other] : by_id_) {
      const bool shares = &other == &capture || (capture.pool != 0 && other.pool == capture.pool);
      if (!shares || chain >= other.chains.size() || other.chains[chain].device != device.index) continue;
      for (const std::shared_ptr<Allocation>& workspace : other.chains[chain].workspaces) {
        if (workspace->bytes() >= bytes) return workspace;
        outgrown = max(outgrown, workspace->bytes());
      }
    }
    cudaStream_t stream = private_stream(device);
    auto workspace = std::make_shared<Allocation>(clamp(2 * outgrown, bytes, kMaxWorkspaceBytes), device, stream);
    check(cudaStreamSynchronize(stream), "wait for a workspace's counters");
    return workspace;
  }

  std::mutex mutex_;
  std::map<cuuint64_t, Capture> by_id_;
};

}  // namespace

void lend_to_graph(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
  const RelaxedCapture relaxed;
  Captures::all().lend(bytes, device, stream, use);
}

}  // namespace lkv::cuda
