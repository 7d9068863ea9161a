// Workspaces for calls that run at once. A call borrows one that its own stream used last, or whose last call is over.
// So there are only as many as there are calls in flight, and nothing has to know when a stream ends.
#include <algorithm>
#include <exception>
#include <list>
#include <mutex>
#include <utility>

#include "cuda/workspace/allocation.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

// A workspace that no call has borrowed for this long is freed.
constexpr std::chrono::milliseconds kSweepPeriod{50};

// Unlike its handle, a stream's ID is never given to another.
using StreamId = unsigned long long;  // NOLINT(google-runtime-int): CUDA's type

struct StreamWorkspace {
  Allocation allocation;
  cudaEvent_t last_call = nullptr;
  StreamId stream = 0;
  bool used_since_sweep = false;

  StreamWorkspace(size_t bytes, const DeviceInfo& device, cudaStream_t on) : allocation(bytes, device, on) {
    check(cudaEventCreateWithFlags(&last_call, cudaEventDisableTiming), "create an event");
  }
  ~StreamWorkspace() { cudaEventDestroy(last_call); }

  [[nodiscard]] bool is_idle() const {
    const RelaxedCapture relaxed;
    return cudaEventQuery(last_call) == cudaSuccess;
  }
};

using Workspaces = std::list<StreamWorkspace>;

// Those of a device that no thread is launching with.
class Shelf {
 public:
  // A list of one, or an empty one.
  Workspaces take(size_t bytes, StreamId stream) {
    const std::scoped_lock lock(mutex_);
    const auto find = [&](auto is_free) {
      return std::ranges::find_if(workspaces_, [&](auto& w) { return w.allocation.bytes() >= bytes && is_free(w); });
    };
    auto found = find([&](const StreamWorkspace& workspace) { return workspace.stream == stream; });
    if (found == workspaces_.end()) found = find([](const StreamWorkspace& workspace) { return workspace.is_idle(); });
    Workspaces taken;
    if (found != workspaces_.end()) taken.splice(taken.end(), workspaces_, found);
    return taken;
  }

  // The largest come first, and so are used in preference to those that they make needless.
  void put_back(Workspaces& taken) {
    const std::scoped_lock lock(mutex_);
    taken.front().used_since_sweep = true;
    workspaces_.merge(taken, [](auto& a, auto& b) { return a.allocation.bytes() > b.allocation.bytes(); });
    plan_sweep();
  }

 private:
  // The largest always stays, so that a steady caller never waits for memory, or finds that others have taken it.
  void plan_sweep() {
    if (workspaces_.size() <= 1 || sweep_is_planned_) return;
    run_in_background(kSweepPeriod, [this] { sweep(); });
    sweep_is_planned_ = true;
  }

  void sweep() {
    Workspaces unused;  // freed after the lock is released
    const std::scoped_lock lock(mutex_);
    sweep_is_planned_ = false;
    for (auto next = std::ranges::next(workspaces_.begin(), 1, workspaces_.end()); next != workspaces_.end();) {
      const auto workspace = next++;
      if (!std::exchange(workspace->used_since_sweep, false) && workspace->is_idle()) {
        unused.splice(unused.end(), workspaces_, workspace);
      }
    }
    plan_sweep();
  }

  std::mutex mutex_;
  Workspaces workspaces_;
  bool sweep_is_planned_ = false;
};

}  // namespace

void lend_to_stream(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use) {
  static auto* const shelves = new Shelf[kMaxDevices];  // never destroyed: threads may outlive main
  Shelf& shelf = shelves[device.index];
  StreamId id = 0;
  check(cudaStreamGetId(stream, &id), "identify the stream");
  Workspaces taken = shelf.take(bytes, id);
  if (taken.empty()) {
    const RelaxedCapture relaxed;
    taken.emplace_back(bytes, device, stream);
  }
  StreamWorkspace& workspace = taken.front();
  workspace.stream = id;

  // Even a call that fails may have launched a kernel.
  std::exception_ptr failure;
  try {
    use(workspace.allocation.memory());
  } catch (...) {
    failure = std::current_exception();
  }
  const cudaError_t recorded = cudaEventRecord(workspace.last_call, stream);
  shelf.put_back(taken);
  if (failure) std::rethrow_exception(failure);
  check(recorded, "record an event");
}

}  // namespace lkv::cuda
