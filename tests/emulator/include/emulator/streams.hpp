// What stands behind the handles of streams and graphs. Work always runs at once, but a test can make a stream look
// busy or capturing, and lay out a graph's nodes itself. The null stream is always idle.
#pragma once

#include <cuda.h>

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

struct CUgraphNode_st {
  std::vector<CUgraphNode> predecessors;
};

struct CUgraph_st {
  static inline std::atomic<cuuint64_t> last_id;
  cuuint64_t id = ++last_id;
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct CUstream_st {
  static inline std::atomic<cuuint64_t> last_id;
  cuuint64_t id = ++last_id;
  std::shared_ptr<std::atomic<bool>> busy = std::make_shared<std::atomic<bool>>();  // its events share it
  CUgraph capturing = nullptr;
  std::vector<CUgraphNode> last_nodes;

  void capture_node() { last_nodes = {&capturing->nodes.emplace_back(CUgraphNode_st{last_nodes})}; }
};

namespace lkv::emulator {
int pooled_allocations();
}
