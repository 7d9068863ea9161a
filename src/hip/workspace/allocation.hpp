// The memory of one of the library's own workspaces.
#pragma once

#include <cstddef>
#include <memory>

#include "gpu/lending/background.hpp"
#include "hip/runtime/device.hpp"

namespace lkv::hip {

// Its end waits for all of the device's work, and so comes in the background.
class Allocation {
 public:
  explicit Allocation(size_t bytes) : memory_(allocate(bytes), runtime().hipFree), bytes_(bytes) {
    gpu::Background<RelaxedCapture>::start();
  }

  [[nodiscard]] void* memory() const { return memory_.get(); }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<void, Status (*)(void*)> memory_;
  size_t bytes_;
};

}  // namespace lkv::hip
