// What gpu/lending/streams.hpp needs from CUDA.
#include "gpu/lending/streams.hpp"

#include "cuda/workspace/allocation.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

class Event {
 public:
  Event() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record(const DeviceInfo& /*device*/, cudaStream_t stream) {
    check(cudaEventRecord(event_, stream), "record an event");
  }

  [[nodiscard]] bool is_reached() const {
    const RelaxedCapture relaxed;
    return cudaEventQuery(event_) == cudaSuccess;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

struct Streams {
  using Device = DeviceInfo;
  using Stream = cudaStream_t;
  using RelaxedCapture = cuda::RelaxedCapture;
  using Allocation = cuda::Allocation;
  using Marker = Event;

  // Unlike its handle, a stream's ID is never given to another.
  static uint64_t id_of(cudaStream_t stream) {
    unsigned long long id = 0;  // NOLINT(google-runtime-int): CUDA's type
    check(cudaStreamGetId(stream, &id), "identify the stream");
    return id;
  }
};

}  // namespace

void lend_to_stream(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
  static auto* const shelves = new gpu::Shelf<Streams>[kMaxDevices];
  shelves[device.index].lend(bytes, device, stream, use);
}

}  // namespace lkv::cuda
