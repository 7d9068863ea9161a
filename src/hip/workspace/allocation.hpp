// The memory of one of the library's own workspaces.
#pragma once

#include <cstddef>

#include "hip/runtime/device.hpp"

namespace lkv::hip {

class Allocation {
 public:
  explicit Allocation(size_t bytes) : memory_(allocate(bytes)), bytes_(bytes) {}

  [[nodiscard]] void* memory() const { return memory_.get(); }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  DeviceMemory memory_;
  size_t bytes_;
};

}  // namespace lkv::hip
