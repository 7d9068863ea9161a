// A fixture that runs the kernels of this folder through the stand-in, on each target.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "hip/runtime/code_objects.hpp"
#include "runtime/hip.hpp"

namespace lkv::executor {

inline const void* image_of(std::string_view source, std::string_view target) {
  for (const auto& [name, built_for, image] : hip::code_objects())
    if (name == source && built_for == target) return image;
  return nullptr;
}

class Device : public testing::TestWithParam<const char*> {
 protected:
  static constexpr size_t kWords = 1 << 16;

  // `in` holds 1000, 1001, ..., and `out` is as it was allocated.
  explicit Device(const char* source) {
    setenv("LATENTKV_EMULATE", GetParam(), 1);
    EXPECT_EQ(hipModuleLoadData(&module_, image_of(source, GetParam())), hipSuccess);
    in = allocate(), out = allocate();
    for (size_t i = 0; i < kWords; ++i) in[i] = 1000 + i;
  }
  ~Device() override { hipFree(in), hipFree(out), hipModuleUnload(module_); }

  static uint32_t* allocate() {
    void* memory = nullptr;
    EXPECT_EQ(hipMalloc(&memory, 4 * kWords), hipSuccess);
    return static_cast<uint32_t*>(memory);
  }

  [[nodiscard]] static bool is_gfx950() { return std::string_view(GetParam()) == "gfx950"; }

  // Returns the error's text, or nothing.
  std::string run(const std::string& kernel, unsigned threads = 64, int64_t number = 0, unsigned blocks = 1) {
    Arguments arguments{in, out, number};
    const uintptr_t extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, reinterpret_cast<uintptr_t>(&arguments),
                               HIP_LAUNCH_PARAM_BUFFER_SIZE, reinterpret_cast<uintptr_t>(&argument_bytes),
                               HIP_LAUNCH_PARAM_END};
    hipFunction_t function = nullptr;
    hipError_t error = hipModuleGetFunction(&function, module_, kernel.c_str());
    testing::internal::CaptureStderr();  // a fault is printed too
    if (error == hipSuccess) {
      error = hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, nullptr,
                                    reinterpret_cast<void**>(const_cast<uintptr_t*>(extra)));
    }
    testing::internal::GetCapturedStderr();
    return error == hipSuccess ? "" : hipGetErrorString(error);
  }

  uint32_t *in, *out;
  hipStream_t stream = nullptr;
  size_t argument_bytes = sizeof(Arguments);

 private:
  hipModule_t module_ = nullptr;
};

inline testing::AssertionResult says(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

#define LKV_ON_BOTH_TARGETS(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("gfx950", "gfx942"), [](const auto& each) { return each.param; })

}  // namespace lkv::executor
