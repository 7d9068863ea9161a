// What the stand-in's calls share.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "machine/basics.hpp"
#include "runtime/hip.hpp"

namespace lkv::executor {
using Work = std::function<void()>;
}

struct ihipStream_t {
  int device = 0;
  bool busy = false;
  std::deque<lkv::executor::Work> held;
  hipGraph_t capture = nullptr;
  std::vector<hipGraphNode_t> last_nodes;
};

struct hipGraphNode {
  lkv::executor::Work work;
  std::vector<hipGraphNode_t> predecessors;
};

struct ihipGraph {
  unsigned long long id = 0;
  bool invalidated = false;
  std::deque<hipGraphNode> nodes;  // in the order of their capture
  std::vector<std::shared_ptr<void>> user_objects;
};

namespace lkv::executor {

struct Refusal : std::runtime_error {
  Refusal(hipError_t code, const std::string& message) : std::runtime_error(message), error(code) {}
  hipError_t error;
};

inline void require(bool condition, hipError_t error, const std::string& message) {
  if (!condition) throw Refusal{error, message};
}

// Runs the body of a call under the one lock, and turns a Refusal into its error.
hipError_t api_call(const std::function<void()>& body);

int current_device();
std::string device_target();

std::vector<hipStream_t>& all_streams();
ihipStream_t& stream_of(hipStream_t handle);  // null and hipStreamPerThread too
void submit(hipStream_t handle, Work work);
void finish_all_work();

// For calls that may wait for the device. During a capture they fail and invalidate it, unless the mode is relaxed.
void require_no_capture(const char* call);

}  // namespace lkv::executor
