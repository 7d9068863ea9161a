// All that the core asks of a kind of device. Every method reports failure by throwing Failure.
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <string>

#include "core/jobs.hpp"
#include "core/problem.hpp"

namespace lkv {

// Where a call runs.
struct Queue {
  int32_t device = 0;
  void* stream = nullptr;
};

struct Workspace {
  void* memory = nullptr;  // null: the back end uses its own
  size_t bytes = 0;
};

struct KernelChoice {
  std::string kernel;
  std::string reason;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // A JSON object: this back end's devices and kernels. It never fails for want of a device.
  [[nodiscard]] virtual std::string describe() const = 0;

  // These look at shapes alone.
  [[nodiscard]] virtual KernelChoice explain(const DecodeJob& job, Queue queue) const = 0;
  [[nodiscard]] virtual size_t workspace_size(const DecodeJob& job, Queue queue) const = 0;
  [[nodiscard]] virtual size_t workspace_size(const IndexJob& job, Queue queue) const = 0;

  // The core has compared a given workspace with workspace_size. On the CPU it has also checked the index values.
  virtual void decode(const DecodeJob& job, Workspace workspace, Queue queue) const = 0;
  virtual void index(const IndexJob& job, Workspace workspace, Queue queue) const = 0;
  virtual void append(const AppendJob& job, Queue queue) const = 0;
  virtual void fp8_scale(const SourceRows& rows, Codec codec, float* scale, Queue queue) const = 0;
  virtual void dequantize(const DequantizeJob& job, Queue queue) const = 0;
  virtual void gather(const GatherJob& job, Queue queue) const = 0;
  virtual void merge(const MergeJob& job, Queue queue) const = 0;

  virtual void init_workspace(Workspace workspace, Queue queue) const = 0;       // in the queue's order
  virtual void prepare_workspace(Workspace workspace, Queue queue) const = 0;    // for every queue
  [[nodiscard]] virtual void* allocate(size_t bytes, int32_t device) const = 0;  // aligned to 256 bytes
  virtual void free(void* memory, int32_t device) const = 0;
  virtual void synchronize(Queue queue) const = 0;

  // Copies to the host after the queue's earlier work, and waits.
  virtual void read(void* host, const void* memory, size_t bytes, Queue queue) const = 0;
};

// What lkv_set_graph_pool_query was given.
inline std::atomic<lkv_graph_pool_query> graph_pool_query{nullptr};

namespace cpu {
const Backend& backend();
void set_threads(int threads);  // 0 follows OpenMP
int threads();

// A row that is to be written, and that the fp8 cache's scale doesn't fit.
struct UnfitRow {
  int64_t index = 0;
  float peak = 0;  // its largest magnitude
};
std::optional<UnfitRow> first_unfit_row(const AppendJob& job);
}  // namespace cpu

namespace cuda {
const Backend& backend();  // only where LATENTKV_WITH_CUDA is defined
}

namespace hip {
const Backend& backend();  // only where LATENTKV_WITH_HIP is defined
}

}  // namespace lkv
