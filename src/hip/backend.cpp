#include "core/backend.hpp"

#include <array>
#include <atomic>
#include <iomanip>
#include <mutex>

#include "core/error.hpp"
#include "hip/check/check.hpp"
#include "hip/decode/decode.hpp"
#include "hip/index/index.hpp"
#include "hip/ops/ops.hpp"
#include "hip/runtime/device.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

Stream stream_of(Queue queue) { return static_cast<Stream>(queue.stream); }

std::string describe_device(const DeviceInfo& device) {
  return text(R"({"index": )", device.index, R"(, "name": )", std::quoted(device.name), R"(, "target": ")",
              describe_target(device.target), R"(", "cu_count": )", device.cu_count, R"(, "memory_bytes": )",
              device.memory_bytes, R"(, "l2_bytes": )", device.l2_bytes, '}');
}

// The current device, whose instructions have been found to do what the kernels rely on. One that fails the check is
// checked, and refused, at every call.
class CheckedDevice : public DeviceGuard {
 public:
  explicit CheckedDevice(int32_t index) : DeviceGuard(index) {
    static std::array<Verdict, kMaxDevices> verdicts;
    Verdict& verdict = verdicts[index];
    if (verdict.passed) return;
    const std::scoped_lock lock(verdict.mutex);
    if (verdict.passed) return;
    const RelaxedCapture relaxed;
    check_instructions(device(), private_stream(device()));
    verdict.passed = true;
  }

 private:
  struct Verdict {
    std::mutex mutex;
    std::atomic<bool> passed;
  };
};

class HipBackend final : public Backend {
 public:
  [[nodiscard]] std::string describe() const override {
    std::string release = "null";
    std::string list;
    std::string error = "null";
    try {
      release = text('"', runtime().release(), '"');
      for (const DeviceInfo& device : devices()) list += (list.empty() ? "" : ", ") + describe_device(device);
    } catch (const Failure& failure) {
      error = text(std::quoted(failure.what()));
    }
    return text(R"({"runtime": )", release, R"(, "architectures": ")" LATENTKV_ARCHITECTURES R"(", "devices": [)", list,
                R"(], "error": )", error, '}');
  }

  [[nodiscard]] KernelChoice explain(const DecodeJob& job, Queue queue) const override {
    return explain_decode(job, device_info(queue.device));
  }

  [[nodiscard]] size_t workspace_size(const DecodeJob& job, Queue queue) const override {
    return decode_workspace_size(job, device_info(queue.device));
  }

  void decode(const DecodeJob& job, Workspace workspace, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_decode(job, guard.device(), workspace.memory, stream_of(queue));
  }

  [[nodiscard]] size_t workspace_size(const IndexJob& job, Queue queue) const override {
    device_info(queue.device);
    return index_workspace_size(job);
  }

  void index(const IndexJob& job, Workspace workspace, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_index(job, guard.device(), workspace.memory, stream_of(queue));
  }

  void append(const AppendJob& job, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_append(job, guard.device(), stream_of(queue));
  }

  void fp8_scale(const SourceRows& rows, Codec codec, float* scale, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_fp8_scale(rows, codec, scale, guard.device(), stream_of(queue));
  }

  void dequantize(const DequantizeJob& job, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_dequantize(job, guard.device(), stream_of(queue));
  }

  void gather(const GatherJob& job, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_gather(job, guard.device(), stream_of(queue));
  }

  void merge(const MergeJob& job, Queue queue) const override {
    const CheckedDevice guard(queue.device);
    launch_merge(job, guard.device(), stream_of(queue));
  }

  // AMD's kernels have no counters, so this only refuses a device that isn't there.
  void init_workspace(Workspace /*workspace*/, Queue queue) const override { device_info(queue.device); }

  // An allocator may hand out memory that the stream's earlier kernels still use. Under capture nothing has run.
  void prepare_workspace(Workspace /*workspace*/, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    const RelaxedCapture relaxed;
    if (!is_capturing(stream_of(queue))) hip::synchronize(stream_of(queue));
  }

  [[nodiscard]] void* allocate(size_t bytes, int32_t device) const override {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    return hip::allocate(bytes);
  }

  // A garbage collector may call this in the middle of a capture, which must survive it.
  void free(void* memory, int32_t device) const override {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    check(runtime().hipFree(memory), "free memory");
  }

  void synchronize(Queue queue) const override {
    const DeviceGuard guard(queue.device);
    hip::synchronize(stream_of(queue));
  }

  void read(void* host, const void* memory, size_t bytes, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    copy_to_host(host, memory, bytes, stream_of(queue));
  }
};

}  // namespace

const Backend& backend() {
  static const HipBackend instance;
  return instance;
}

}  // namespace lkv::hip
