// How every back end chooses a decode kernel: the first in its table that has no obstacle.
#pragma once

#include <span>
#include <string>

#include "core/error.hpp"

namespace lkv {

// obstacle(kernel) says what keeps a kernel from the call, or is null. name(kernel) is what users call it.
template <class Kernel, class Obstacle, class Name>
class KernelTable {
 public:
  KernelTable(std::span<const Kernel> kernels, Obstacle obstacle, Name name)
      : kernels_(kernels), obstacle_(obstacle), name_(name) {}

  [[nodiscard]] const Kernel& choose() const {
    for (const Kernel& kernel : kernels_) {
      if (obstacle_(kernel) == nullptr) return kernel;
    }
    fail(LKV_ERROR_UNSUPPORTED, "no kernel takes this call", passed_over());
  }

  // "; not a, because ...", for each kernel before the chosen one.
  [[nodiscard]] std::string passed_over() const {
    std::string reasons;
    for (const Kernel& kernel : kernels_) {
      const char* obstacle = obstacle_(kernel);
      if (obstacle == nullptr) break;
      reasons += text("; not ", name_(kernel), ", because ", obstacle);
    }
    return reasons;
  }

 private:
  std::span<const Kernel> kernels_;
  Obstacle obstacle_;
  Name name_;
};

}  // namespace lkv
