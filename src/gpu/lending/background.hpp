// The background work that gives memory back.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <thread>

namespace lkv::gpu {

// While a RelaxedCapture lives, its thread may call the vendor's runtime even though a graph is being captured.
template <class RelaxedCapture>
class Background {
 public:
  // Call it once the runtime has started, so that chores stop before the runtime's own exit handler runs.
  static void start() { exit_gate(); }

  // Runs `chore` on another thread, under a RelaxedCapture, unless the process has begun to exit. It doesn't call the
  // runtime itself, so the runtime's callbacks may use it.
  static void run(std::chrono::milliseconds delay, std::function<void()> chore) {
    std::thread([delay, chore = std::move(chore)] {
      std::this_thread::sleep_for(delay);
      ExitGate& gate = exit_gate();
      const std::scoped_lock lock(gate.mutex);
      if (gate.closed) return;
      try {
        const RelaxedCapture relaxed;
        chore();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller's next call reports a failed device
      }
    }).detach();
  }

 private:
  // A runtime must not be called while it shuts down.
  struct ExitGate {
    std::mutex mutex;
    bool closed = false;
    pid_t process = getpid();
  };

  static ExitGate& exit_gate() {
    static auto* const gate = new ExitGate;
    [[maybe_unused]] static const int registered = std::atexit([] {
      if (gate->process != getpid()) return;  // a forked child has none of the threads, but may have their lock
      const std::scoped_lock lock(gate->mutex);
      gate->closed = true;
    });
    return *gate;
  }
};

}  // namespace lkv::gpu
