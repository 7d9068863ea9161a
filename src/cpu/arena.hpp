// Carves arrays out of one block of memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/routines.hpp"

namespace lkv::cpu {

// Over a null block it only measures, so one piece of code gives both a layout and its size.
class Arena {
 public:
  LKV_SHARED explicit Arena(uint8_t* block) : block_(block) {}

  template <class T>
  LKV_SHARED T* take(int64_t count) {
    T* array = block_ == nullptr ? nullptr : reinterpret_cast<T*>(block_ + used_);
    used_ += ceil_div<size_t>(static_cast<size_t>(count) * sizeof(T), kCacheLine) * kCacheLine;
    return array;
  }

  [[nodiscard]] LKV_SHARED size_t used() const { return used_; }

 private:
  uint8_t* block_;
  size_t used_ = 0;
};

// Kept from call to call, since fresh pages would cost more than a short call does.
uint8_t* memory_of_this_caller(size_t bytes);

// Calls lay_out(arena) once to measure, and again over the calling thread's memory.
template <class LayOut>
void lay_out_in_own_memory(const LayOut& lay_out) {
  Arena measure(nullptr);
  lay_out(measure);
  Arena arena(memory_of_this_caller(measure.used()));
  lay_out(arena);
}

}  // namespace lkv::cpu
