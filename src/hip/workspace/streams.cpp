// What gpu/lending/streams.hpp needs from HIP.
#include "gpu/lending/streams.hpp"

#include <atomic>

#include "hip/runtime/launch.hpp"
#include "hip/workspace/allocation.hpp"
#include "hip/workspace/ticket.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

// A count in the host's memory, which a kernel raises. An event won't do: up to ROCm 7.2, asking about one may end a
// capture that another thread has under way.
class TicketCounter {
 public:
  TicketCounter() {
    void* memory = nullptr;
    check(runtime().hipHostMalloc(&memory, sizeof(uint64_t), kHostMemoryCoherent), "allocate pinned memory");
    last_.served = new (memory) uint64_t{0};
  }
  TicketCounter(const TicketCounter&) = delete;
  TicketCounter& operator=(const TicketCounter&) = delete;
  ~TicketCounter() { runtime_.hipHostFree(last_.served); }

  void record(const DeviceInfo& device, Stream stream) {
    ++last_.number;
    launch({"workspace/ticket", "lkv_serve_ticket"}, {}, device, stream, last_);
  }

  [[nodiscard]] bool is_reached() const { return std::atomic_ref(*last_.served).load() == last_.number; }

 private:
  const Runtime& runtime_ = runtime();
  Ticket last_;
};

struct Streams {
  using Device = DeviceInfo;
  using Stream = hip::Stream;
  using RelaxedCapture = hip::RelaxedCapture;
  using Marker = TicketCounter;

  struct Allocation : hip::Allocation {
    Allocation(size_t bytes, const DeviceInfo& /*device*/, Stream /*stream*/) : hip::Allocation(bytes) {}
  };

  // A handle is the address of the runtime's queue, which is freed only after its work has ended.
  static uint64_t id_of(Stream stream) {
    static std::atomic<uint64_t> threads{0};
    thread_local const uint64_t own_stream = ~threads++;
    return bits_as<uintptr_t>(stream) == kStreamPerThread ? own_stream : bits_as<uint64_t>(stream);
  }
};

}  // namespace

void lend_to_stream(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use) {
  static auto* const shelves = new gpu::Shelf<Streams>[kMaxDevices];
  shelves[device.index].lend(bytes, device, stream, use);
}

}  // namespace lkv::hip
