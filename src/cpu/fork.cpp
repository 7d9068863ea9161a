// libgomp keeps a team's threads for the thread that led it. A fork copies the leader but not the team, so the child's
// next parallel region waits for ever. The team may have been PyTorch's, from before this library was loaded. So in a
// forked child a new thread leads, and gets a team of its own.
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

// Linux's PF_FORKNOEXEC, in the seventh field after the program's name.
bool forked_without_exec() {
  constexpr unsigned kForkedFlag = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedFlag) != 0;
}

const pid_t kLoadingProcess = getpid();

// POSIX's semaphore, since older releases of libstdc++ can miss a wake-up in theirs.
class Signal {
 public:
  Signal() { sem_init(&semaphore_, 0, 0); }
  void release() { sem_post(&semaphore_); }
  void acquire() {
    while (sem_wait(&semaphore_) != 0 && errno == EINTR) continue;
  }

 private:
  sem_t semaphore_{};
};

class Deputy {
 public:
  Deputy() {
    std::thread([this] {
      for (;;) {
        asked_.acquire();
        (*region_)();
        done_.release();
      }
    }).detach();
  }

  void run(const std::function<void()>& region) {
    region_ = &region;
    asked_.release();
    done_.acquire();
  }

 private:
  const std::function<void()>* region_ = nullptr;
  Signal asked_;
  Signal done_;
};

}  // namespace

// The thread that forked is the child's main thread, so only that one comes past the first line.
void lead_team(const std::function<void()>& region) {
  const pid_t process = getpid();
  if (syscall(SYS_gettid) != process) return region();
  static pid_t examined = 0;
  static Deputy* deputy = nullptr;  // never destroyed, since its thread runs on
  if (examined != process) {
    deputy = process != kLoadingProcess || forked_without_exec() ? new Deputy : nullptr;
    examined = process;
  }
  if (deputy == nullptr) return region();
  deputy->run(region);
}

}  // namespace lkv::cpu
