#include "core/backend.hpp"

#include <iomanip>

#include "core/error.hpp"
#include "cuda/decode/decode.hpp"
#include "cuda/dequant/dispatch.hpp"
#include "cuda/device.hpp"
#include "cuda/index/index.hpp"
#include "cuda/ops/ops.hpp"
#include "cuda/workspace/allocation.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

std::string version_text(int version) { return text('"', version / 1000, '.', version % 1000 / 10, '"'); }

std::string describe_device(const DeviceInfo& device) {
  return text(R"({"index": )", device.index, R"(, "name": )", std::quoted(device.name), R"(, "capability": ")",
              device.capability / 10, '.', device.capability % 10, R"(", "sm_count": )", device.sm_count,
              R"(, "memory_bytes": )", device.memory_bytes, R"(, "l2_bytes": )", device.l2_bytes, '}');
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] std::string describe() const override {
    std::string list;
    std::string error = "null";
    try {
      for (const DeviceInfo& device : devices()) list += (list.empty() ? "" : ", ") + describe_device(device);
    } catch (const Failure& failure) {
      error = text(std::quoted(failure.what()));
    }
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return text(
        R"({"runtime": )", version_text(CUDART_VERSION), R"(, "driver": )", driver == 0 ? "null" : version_text(driver),
        R"(, "architectures": ")" LATENTKV_ARCHITECTURES R"(", "devices": [)", list, R"(], "error": )", error, '}');
  }

  [[nodiscard]] KernelChoice explain(const DecodeJob& job, Queue queue) const override {
    return explain_decode(job, device_info(queue.device));
  }

  [[nodiscard]] size_t workspace_size(const DecodeJob& job, Queue queue) const override {
    return max(decode_workspace_size(job, device_info(queue.device)), kCounterBytes);
  }

  void decode(const DecodeJob& job, Workspace workspace, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    launch_decode(job, guard.device(), workspace.memory, stream_of(queue));
  }

  [[nodiscard]] size_t workspace_size(const IndexJob& job, Queue /*queue*/) const override {
    return index_workspace_size(job);
  }

  void index(const IndexJob& job, Workspace workspace, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    launch_index(job, guard.device(), workspace.memory, stream_of(queue));
  }

  void append(const AppendJob& job, Queue queue) const override {
    refuse_fnuz(job.cache);
    const DeviceGuard guard(queue.device);
    launch_append(job, guard.device(), stream_of(queue));
  }

  void fp8_scale(const SourceRows& rows, Codec codec, float* scale, Queue queue) const override {
    refuse_fnuz("the format", codec);
    const DeviceGuard guard(queue.device);
    launch_fp8_scale(rows, scale, guard.device(), stream_of(queue));
  }

  void dequantize(const DequantizeJob& job, Queue queue) const override {
    refuse_fnuz(job.cache);
    const DeviceGuard guard(queue.device);
    launch_dequantize(job, guard.device(), stream_of(queue));
  }

  void gather(const GatherJob& job, Queue queue) const override {
    refuse_fnuz(job.cache);
    const DeviceGuard guard(queue.device);
    launch_gather(job, guard.device(), stream_of(queue));
  }

  void merge(const MergeJob& job, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    launch_merge(job, guard.device(), stream_of(queue));
  }

  void init_workspace(Workspace workspace, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    zero_counters(workspace.memory, workspace.bytes, stream_of(queue));
  }

  void prepare_workspace(Workspace workspace, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    cuda::prepare_workspace(workspace.memory, workspace.bytes, guard.device(), stream_of(queue));
  }

  [[nodiscard]] void* allocate(size_t bytes, int32_t device) const override {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), text("allocate ", bytes, " bytes").c_str());
    return memory;
  }

  // A garbage collector may call this in the middle of a capture, which must survive it.
  void free(void* memory, int32_t device) const override {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    check(cudaFree(memory), "free memory");
  }

  void synchronize(Queue queue) const override {
    const DeviceGuard guard(queue.device);
    check(cudaStreamSynchronize(stream_of(queue)), "wait for the stream");
  }

  void read(void* host, const void* memory, size_t bytes, Queue queue) const override {
    const DeviceGuard guard(queue.device);
    check(cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, stream_of(queue)), "copy to the host");
    synchronize(queue);
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace lkv::cuda
