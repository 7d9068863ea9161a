// Streams and events.
#include <algorithm>
#include <map>
#include <thread>

#include "runtime/hooks.hpp"
#include "runtime/state.hpp"

struct ihipEvent_t {
  hipStream_t stream = nullptr;
  hipGraph_t capture = nullptr;
  std::vector<hipGraphNode_t> last_nodes;
};

namespace lkv::executor {
namespace {

constexpr uintptr_t kStreamPerThread = 2;

hipStream_t new_stream() {
  auto* stream = new ihipStream_t;
  stream->device = current_device();
  return all_streams().emplace_back(stream);
}

void finish_work(ihipStream_t& stream) {
  while (!stream.held.empty()) {
    const Work work = std::move(stream.held.front());
    stream.held.pop_front();
    work();
  }
}

}  // namespace

// Never destroyed, since a client may make calls while the process exits.
std::vector<hipStream_t>& all_streams() {
  static auto* const streams = new std::vector<hipStream_t>;
  return *streams;
}

ihipStream_t& stream_of(hipStream_t handle) {
  const bool per_thread = reinterpret_cast<uintptr_t>(handle) == kStreamPerThread;
  if (handle != nullptr && !per_thread) {
    require(std::ranges::count(all_streams(), handle) != 0, hipErrorInvalidValue, "there is no such stream");
    return *handle;
  }
  static auto* const defaults = new std::map<std::pair<int, std::thread::id>, hipStream_t>;
  hipStream_t& stream = (*defaults)[{current_device(), per_thread ? std::this_thread::get_id() : std::thread::id()}];
  if (stream == nullptr) stream = new_stream();
  return *stream;
}

void submit(hipStream_t handle, Work work) {
  ihipStream_t& stream = stream_of(handle);
  if (stream.capture != nullptr) {
    require(!stream.capture->invalidated, hipErrorStreamCaptureInvalidated, "an earlier call invalidated the capture");
    stream.capture->nodes.push_back({std::move(work), stream.last_nodes});
    stream.last_nodes = {&stream.capture->nodes.back()};
  } else {
    stream.held.push_back(std::move(work));
    if (!stream.busy) finish_work(stream);
  }
}

void finish_all_work() {
  for (hipStream_t stream : all_streams()) finish_work(*stream);
}

void set_busy(void* stream, bool busy) {
  api_call([&] {
    ihipStream_t& found = stream_of(static_cast<hipStream_t>(stream));
    found.busy = busy;
    if (!busy) finish_work(found);
  });
}

}  // namespace lkv::executor

using namespace lkv::executor;

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned /*flags*/) {
  return api_call([&] { *stream = new_stream(); });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return api_call([&] {
    finish_work(stream_of(stream));
    std::erase(all_streams(), stream);
    delete stream;
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return api_call([&] {
    ihipStream_t& found = stream_of(stream);
    if (found.capture != nullptr) found.capture->invalidated = true;
    require(found.capture == nullptr, hipErrorStreamCaptureUnsupported, "a capturing stream can't be waited for");
    require_no_capture("hipStreamSynchronize");
    finish_work(found);
  });
}

hipError_t hipEventCreate(hipEvent_t* event) {
  return api_call([&] { *event = new ihipEvent_t; });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return api_call([&] { delete event; });
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return api_call([&] {
    ihipStream_t& found = stream_of(stream);
    *event = {&found, found.capture, found.last_nodes};
  });
}

// An event of a capture brings the waiting stream into that capture, as a branch or a join.
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned /*flags*/) {
  return api_call([&] {
    if (event->capture == nullptr) return finish_work(stream_of(event->stream));
    ihipStream_t& found = stream_of(stream);
    require(found.capture == nullptr || found.capture == event->capture, hipErrorIllegalState, "captures can't merge");
    found.capture = event->capture;
    for (hipGraphNode_t node : event->last_nodes)
      if (std::ranges::count(found.last_nodes, node) == 0) found.last_nodes.push_back(node);
  });
}
