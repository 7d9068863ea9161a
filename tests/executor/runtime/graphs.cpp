// Stream capture, graphs, and the user objects that they keep alive.
#include <algorithm>
#include <thread>

#include "runtime/state.hpp"

using namespace lkv::executor;

struct hipUserObject {
  std::shared_ptr<void> data;
};

struct hipGraphExec {
  std::vector<Work> work;
  std::vector<std::shared_ptr<void>> user_objects;
};

namespace {

struct Capture {
  hipGraph_t graph;
  hipStream_t origin;
  hipStreamCaptureMode mode;
  std::thread::id thread;
};

std::vector<Capture>& captures() {
  static auto* const open = new std::vector<Capture>;
  return *open;
}

thread_local hipStreamCaptureMode thread_mode = hipStreamCaptureModeGlobal;

bool restricts_this_thread(const Capture& capture) {
  if (thread_mode == hipStreamCaptureModeRelaxed || capture.mode == hipStreamCaptureModeRelaxed) return false;
  const bool both_global = thread_mode == hipStreamCaptureModeGlobal && capture.mode == hipStreamCaptureModeGlobal;
  return both_global || capture.thread == std::this_thread::get_id();
}

hipStreamCaptureStatus status_of(const ihipStream_t& stream) {
  if (stream.capture == nullptr) return hipStreamCaptureStatusNone;
  return stream.capture->invalidated ? hipStreamCaptureStatusInvalidated : hipStreamCaptureStatusActive;
}

}  // namespace

void lkv::executor::require_no_capture(const char* call) {
  bool allowed = true;
  for (const Capture& capture : captures())
    if (restricts_this_thread(capture)) capture.graph->invalidated = true, allowed = false;
  require(allowed, hipErrorStreamCaptureUnsupported, format("%s is not allowed during a capture", call));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return api_call([&] { std::swap(*mode, thread_mode); });
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return api_call([&] {
    static unsigned long long last_id = 0;
    require(stream != nullptr, hipErrorStreamCaptureUnsupported, "the null stream can't be captured");
    ihipStream_t& found = stream_of(stream);
    require(found.capture == nullptr, hipErrorIllegalState, "the stream is capturing already");
    found.capture = new ihipGraph;
    found.capture->id = ++last_id;
    captures().push_back({found.capture, &found, mode, std::this_thread::get_id()});
  });
}

// User objects are destroyed outside the lock, here and below, since their destructors may take a client's locks.
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  std::unique_ptr<ihipGraph> ended;
  *graph = nullptr;
  return api_call([&] {
    const auto capture = std::ranges::find(captures(), &stream_of(stream), &Capture::origin);
    require(capture != captures().end(), hipErrorIllegalState, "no capture began on this stream");
    ended.reset(capture->graph);
    captures().erase(capture);
    for (hipStream_t each : all_streams())
      if (each->capture == ended.get()) each->capture = nullptr, each->last_nodes.clear();
    require(!ended->invalidated, hipErrorStreamCaptureInvalidated, "a call invalidated the capture");
    *graph = ended.release();
  });
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return api_call([&] { *status = status_of(stream_of(stream)); });
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id,
                                      hipGraph_t* graph, const hipGraphNode_t** last_nodes, size_t* count) {
  return api_call([&] {
    const ihipStream_t& found = stream_of(stream);
    *status = status_of(found);
    if (*status != hipStreamCaptureStatusActive) return;
    if (id != nullptr) *id = found.capture->id;
    if (graph != nullptr) *graph = found.capture;
    if (last_nodes != nullptr) *last_nodes = found.last_nodes.data();
    if (count != nullptr) *count = found.last_nodes.size();
  });
}

hipError_t hipGraphNodeGetDependencies(hipGraphNode_t node, hipGraphNode_t* predecessors, size_t* count) {
  return api_call([&] {
    *count = predecessors == nullptr ? node->predecessors.size() : std::min(*count, node->predecessors.size());
    if (predecessors != nullptr) std::copy_n(node->predecessors.begin(), *count, predecessors);
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long /*flags*/) {
  return api_call([&] {
    *executable = new hipGraphExec{{}, graph->user_objects};
    for (const hipGraphNode& node : graph->nodes) (*executable)->work.push_back(node.work);
  });
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return api_call([&] {
    for (const Work& work : executable->work) submit(stream, work);
  });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  delete executable;
  return hipSuccess;
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* data, void (*destroy)(void*), unsigned references,
                               unsigned flags) {
  return api_call([&] {
    require(references == 1 && flags == 1, hipErrorInvalidValue, "a user object needs one reference, and the flag 1");
    *object = new hipUserObject{{data, destroy}};
  });
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned references, unsigned flags) {
  return api_call([&] {
    require(references == 1 && flags == 1, hipErrorInvalidValue, "the stand-in only moves a user object to its graph");
    graph->user_objects.push_back(std::move(object->data));
    delete object;
  });
}
