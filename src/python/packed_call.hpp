// Reads the arguments of a call from Python, in order, and raises its errors there.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "latentkv/latentkv.h"

namespace lkv::python {

class PackedCall {
 public:
  PackedCall(std::span<const TVMFFIAny> arguments, TVMFFIAny* result) : rest_(arguments), result_(result) {}

  // Runs `function` on made-up arguments until it has read them all, and returns their names.
  static std::string parameters_of(void (*function)(PackedCall&));

  // None, a DLPack tensor, or the bytes of an lkv_tensor. A string says why Python could make none of these.
  lkv_tensor tensor(const char* name);

  // Into a zeroed field, which None leaves alone: most of a decode's tensors are None.
  void read(const char* name, lkv_tensor& field) {
    if (const TVMFFIAny& value = next(name); value.type_index != kTVMFFINone) convert(name, value, field);
  }

  // Their count, then each of them.
  std::vector<lkv_tensor> tensors(const char* name);

  // None, a tensor or a number.
  void scale(const char* name, lkv_tensor& as_tensor, float& as_value);

  float number(const char* name);
  int64_t integer(const char* name);
  int32_t small_integer(const char* name);

  // A Python function, which stays alive for good.
  TVMFFIObjectHandle function(const char* name);

  // A function calls this once it has read its arguments, and before it acts on them.
  void end_of_arguments() const;

  [[nodiscard]] bool done() const { return rest_.empty(); }

  // A handle; or None, or nothing, for the current stream of the framework that exported the tensors.
  void* stream(lkv_device device);

  void give(int64_t value);
  void give(std::string_view text);
  void give_bytes(std::string_view bytes);

 private:
  static void convert(const char* name, const TVMFFIAny& value, lkv_tensor& field);

  [[nodiscard]] const TVMFFIAny& peek() const {
    if (names_ != nullptr) return kMadeUp;
    if (done()) fail(LKV_ERROR_TYPE, "the binding got too few arguments; reinstall latentkv");
    return rest_.front();
  }

  const TVMFFIAny& next(const char* name) {
    const TVMFFIAny& value = peek();
    if (names_ != nullptr) {
      names_->append(name).push_back(' ');
    } else {
      rest_ = rest_.subspan(1);
    }
    return value;
  }

  static constexpr TVMFFIAny kMadeUp{};

  std::span<const TVMFFIAny> rest_;
  std::string* names_ = nullptr;  // only under parameters_of
  TVMFFIAny* result_;
};

// Throws the C ABI's last failure.
void check(lkv_status status);

// Runs `function` under tvm-ffi's calling convention.
int serve(void (*function)(PackedCall&), const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) noexcept;

}  // namespace lkv::python
