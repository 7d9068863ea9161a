// Typed views of shared memory, so that a kernel names a tile and a place in it, and never adds up bytes itself.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"

namespace lkv::cuda {

// A Layout has `offset(coordinates...)`, in bytes. It may have data members, such as a stride that the host worked out.
//
// A main loop has few instructions to spare for addresses. So a thread first takes the view that starts at its own
// place, with `from(...).pinned()`, and the loop then adds constant coordinates, which fold into the instructions. That
// needs offset(a + b) == offset(a) + offset(b) for those two sets of coordinates.
template <class Layout>
class SharedTile {
 public:
  SharedTile() = default;
  __device__ explicit SharedTile(uint32_t address, Layout layout = {}) : address_(address), layout_(layout) {}
  __device__ explicit SharedTile(const void* start, Layout layout = {})
      : SharedTile(ptx::shared_address(start), layout) {}

  // The address, for an instruction of src/cuda/ptx.
  template <class... Coordinates>
  [[nodiscard]] __device__ uint32_t at(Coordinates... place) const {
    return address_ + layout_.offset(place...);
  }

  template <class Value, class... Coordinates>
  [[nodiscard]] __device__ Value load(Coordinates... place) const {
    return ptx::load_shared<Value>(at(place...));
  }

  template <class Value, class... Coordinates>
  __device__ void store(const Value& value, Coordinates... place) const {
    ptx::store_shared(at(place...), value);
  }

  template <class... Coordinates>
  [[nodiscard]] __device__ SharedTile from(Coordinates... place) const {
    return SharedTile(at(place...), layout_);
  }

  // The same view, with its address kept in a register.
  [[nodiscard]] __device__ SharedTile pinned() const { return SharedTile(cuda::pinned(address_), layout_); }

 private:
  uint32_t address_ = 0;
  [[no_unique_address]] Layout layout_;
};

// Each coordinate has a stride in bytes.
template <int... Strides>
struct Strided {
  template <class... Coordinates>
  __device__ static constexpr uint32_t offset(Coordinates... place) {
    return (0 + ... + (Strides * place));
  }
};

}  // namespace lkv::cuda
