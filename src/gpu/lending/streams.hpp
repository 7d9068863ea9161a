// Workspaces for calls that run at once. A call borrows one that its own stream used last, or whose last call is over.
// So there are only as many as there are calls in flight, and nothing has to know when a stream ends.
//
// A back end's Streams has:
//
//   Device, Stream, RelaxedCapture
//   Allocation(bytes, device, stream)   with memory() and bytes(), ready for work that follows on the stream
//   Marker                              record(device, stream) follows the stream's work; is_reached() doesn't wait
//   id_of(stream)                       a number that no other stream has while this one's work runs
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <list>
#include <mutex>
#include <utility>

#include "gpu/lending/background.hpp"
#include "gpu/lending/user.hpp"

namespace lkv::gpu {

// The workspaces of a device that no thread is launching with. It must never be destroyed: threads may outlive main.
template <class Streams>
class Shelf {
  using Device = typename Streams::Device;
  using Stream = typename Streams::Stream;
  using RelaxedCapture = typename Streams::RelaxedCapture;

 public:
  void lend(size_t bytes, const Device& device, Stream stream, const WorkspaceUser& use) {
    const uint64_t id = Streams::id_of(stream);
    Workspaces taken = take(bytes, id);
    if (taken.empty()) {
      const RelaxedCapture relaxed;
      taken.emplace_back(bytes, device, stream);
    }
    Workspace& workspace = taken.front();
    workspace.stream = id;

    // Even a call that fails may have launched a kernel.
    const std::exception_ptr of_call = failure_of([&] { use(workspace.allocation.memory()); });
    const std::exception_ptr of_marker = failure_of([&] { workspace.last_call.record(device, stream); });
    put_back(taken);
    if (of_call || of_marker) std::rethrow_exception(of_call ? of_call : of_marker);
  }

 private:
  // A workspace that no call has borrowed for this long is freed.
  static constexpr std::chrono::milliseconds kSweepPeriod{50};

  struct Workspace {
    typename Streams::Allocation allocation;
    typename Streams::Marker last_call;
    uint64_t stream = 0;
    bool used_since_sweep = false;

    Workspace(size_t bytes, const Device& device, Stream on) : allocation(bytes, device, on) {}
  };

  using Workspaces = std::list<Workspace>;

  template <class Step>
  static std::exception_ptr failure_of(const Step& step) {
    try {
      step();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  // A list of one, or an empty one.
  Workspaces take(size_t bytes, uint64_t stream) {
    const std::scoped_lock lock(mutex_);
    const auto find = [&](auto is_free) {
      return std::ranges::find_if(workspaces_, [&](auto& w) { return w.allocation.bytes() >= bytes && is_free(w); });
    };
    auto found = find([&](const Workspace& workspace) { return workspace.stream == stream; });
    if (found == workspaces_.end()) found = find([](const Workspace& w) { return w.last_call.is_reached(); });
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

  // The largest always stays, so that a steady caller never waits for memory, or finds that others have taken it.
  void plan_sweep() {
    if (workspaces_.size() <= 1 || sweep_is_planned_) return;
    Background<RelaxedCapture>::run(kSweepPeriod, [this] { sweep(); });
    sweep_is_planned_ = true;
  }

  void sweep() {
    Workspaces unused;  // freed after the lock is released
    const std::scoped_lock lock(mutex_);
    sweep_is_planned_ = false;
    for (auto next = std::ranges::next(workspaces_.begin(), 1, workspaces_.end()); next != workspaces_.end();) {
      const auto workspace = next++;
      if (!std::exchange(workspace->used_since_sweep, false) && workspace->last_call.is_reached()) {
        unused.splice(unused.end(), workspaces_, workspace);
      }
    }
    plan_sweep();
  }

  std::mutex mutex_;
  Workspaces workspaces_;
  bool sweep_is_planned_ = false;
};

}  // namespace lkv::gpu
