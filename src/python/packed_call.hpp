// Reads the arguments of a call from Python, in order, and raises its errors there.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "core/error.hpp"
#include "latentkv/latentkv.h"

namespace lkv::python {

class PackedCall {
 public:
  PackedCall(std::span<const TVMFFIAny> arguments, TVMFFIAny* result) : rest_(arguments), result_(result) {}

  // None, a DLPack tensor, or the bytes of an lkv_tensor. A string says why Python could make none of these.
  lkv_tensor tensor(const char* name);

  // Into a zeroed field, which None leaves alone: most of a decode's tensors are None.
  void read(const char* name, lkv_tensor& field) {
    if (const TVMFFIAny& value = next(); value.type_index != kTVMFFINone) convert(name, value, field);
  }

  // None, a tensor or a number.
  void scale(const char* name, lkv_tensor& as_tensor, float& as_value);

  float number(const char* name);
  int64_t integer(const char* name);
  int32_t small_integer(const char* name);

  [[nodiscard]] bool done() const { return rest_.empty(); }

  // A handle; or None, or nothing, for the current stream of the framework that exported the tensors.
  void* stream(lkv_device device);

  void give(int64_t value);
  void give(std::string_view text);
  void give_bytes(std::string_view bytes);

 private:
  static void convert(const char* name, const TVMFFIAny& value, lkv_tensor& field);

  [[nodiscard]] const TVMFFIAny& peek() const {
    if (done()) fail(LKV_ERROR_TYPE, "the binding got too few arguments; reinstall latentkv");
    return rest_.front();
  }

  const TVMFFIAny& next() {
    const TVMFFIAny& value = peek();
    rest_ = rest_.subspan(1);
    return value;
  }

  std::span<const TVMFFIAny> rest_;
  TVMFFIAny* result_;
};

// Throws the C ABI's last failure.
void check(lkv_status status);

// Runs `function` under tvm-ffi's calling convention.
int serve(void (*function)(PackedCall&), const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) noexcept;

}  // namespace lkv::python
