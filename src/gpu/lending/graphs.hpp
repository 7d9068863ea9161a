// Workspaces for captured calls. They belong to the graph, and are freed with it. Calls share one only where the
// graph's own edges order them, or where their graphs share a memory pool and so never run at the same time.
//
// A back end's Graphs has:
//
//   Device, Stream, Node, RelaxedCapture, kDeviceType
//   Allocation, and allocate(bytes, device)   shared, with memory() and bytes(), and ready for any stream
//   CapturePoint(stream)                      its id, graph, and the last_nodes that the stream's next kernel follows
//   predecessors_of(node)
//   on_end(graph, device, function, data)     calls it once the graph, and all that was made from the graph, is gone
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/backend.hpp"
#include "gpu/lending/background.hpp"
#include "gpu/lending/user.hpp"

namespace lkv::gpu {

// The captures whose graphs, or executables of them, are alive.
template <class Graphs>
class Captures {
  using Device = typename Graphs::Device;
  using Stream = typename Graphs::Stream;
  using Node = typename Graphs::Node;
  using CapturePoint = typename Graphs::CapturePoint;
  using RelaxedCapture = typename Graphs::RelaxedCapture;
  using SharedWorkspace = std::shared_ptr<typename Graphs::Allocation>;

 public:
  static Captures& all() {
    static auto* const captures = new Captures;  // never destroyed: graphs may outlive main
    return *captures;
  }

  void lend(size_t bytes, const Device& device, Stream stream, const WorkspaceUser& use) {
    const RelaxedCapture relaxed;
    const CapturePoint point(stream);
    std::unique_lock lock(mutex_);
    if (!by_id_.contains(point.id)) {
      lock.unlock();  // the caller's function may need Python's lock
      const lkv_graph_pool_query query = graph_pool_query;
      const uint64_t pool = query != nullptr ? query({Graphs::kDeviceType, device.index}, stream) : 0;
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
  // Calls of one graph that follow each other.
  struct Chain {
    int32_t device = 0;
    Node last_call = nullptr;
    std::vector<SharedWorkspace> workspaces;  // growing in size. Earlier calls keep the address of theirs
  };

  struct Capture {
    uint64_t pool = 0;
    std::vector<Chain> chains;

    // The number of the nearest chain that ends before `nodes`, or of a new one.
    size_t chain_before(std::vector<Node> nodes, int32_t device) {
      std::set<Node> seen(nodes.begin(), nodes.end());
      for (size_t next = 0; next < nodes.size() && !chains.empty(); ++next) {
        for (size_t i = 0; i < chains.size(); ++i) {
          if (chains[i].last_call == nodes[next] && chains[i].device == device) return i;
        }
        for (Node earlier : Graphs::predecessors_of(nodes[next])) {
          if (seen.insert(earlier).second) nodes.push_back(earlier);
        }
      }
      chains.push_back({device, nullptr, {}});
      return chains.size() - 1;
    }
  };

  void begin(const CapturePoint& point, uint64_t pool, const Device& device) {
    const auto end = [](void* id) { Background<RelaxedCapture>::run({}, [id] { all().end(bits_as<uint64_t>(id)); }); };
    Graphs::on_end(point.graph, device, end, bits_as<void*>(point.id));
    by_id_[point.id].pool = pool;
  }

  void end(uint64_t id) {
    typename decltype(by_id_)::node_type ended;  // freed after the lock is released
    const std::scoped_lock lock(mutex_);
    ended = by_id_.extract(id);
  }

  // Chains of the same number share within a pool. Sizes double, so that the outgrown ones add up to less than the
  // last.
  SharedWorkspace find_or_allocate(const Capture& capture, size_t chain, size_t bytes, const Device& device) const {
    size_t outgrown = 0;
    for (const auto& [id, other] : by_id_) {
      const bool shares = &other == &capture || (capture.pool != 0 && other.pool == capture.pool);
      if (!shares || chain >= other.chains.size() || other.chains[chain].device != device.index) continue;
      for (const SharedWorkspace& workspace : other.chains[chain].workspaces) {
        if (workspace->bytes() >= bytes) return workspace;
        outgrown = max(outgrown, workspace->bytes());
      }
    }
    return Graphs::allocate(max(min(2 * outgrown, kMaxWorkspaceBytes), bytes), device);
  }

  std::mutex mutex_;
  std::map<uint64_t, Capture> by_id_;
};

}  // namespace lkv::gpu
