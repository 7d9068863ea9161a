// Errors, and the devices, which the environment describes.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "runtime/state.hpp"

namespace lkv::executor {
namespace {

std::mutex api_mutex;
thread_local int thread_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local char last_message[2048] = "no error";

int number_in(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : otherwise;
}

int device_count() { return number_in("LATENTKV_EXECUTOR_DEVICES", 1); }

void require_device(int device) {
  require(device >= 0 && device < device_count(), hipErrorInvalidDevice, format("there is no device %d", device));
}

int attribute_of(hipDeviceAttribute_t attribute) {
  const int version = std::stoi(device_target().substr(3), nullptr, 16);  // gfx90a is 9.0, stepping 10
  switch (attribute) {
    case hipDeviceAttributeL2CacheSize:
      return 1 << 20;
    case hipDeviceAttributeComputeCapabilityMajor:
      return std::stoi(format("%x", version >> 8));
    case hipDeviceAttributeComputeCapabilityMinor:
      return version >> 4 & 15;
    case hipDeviceAttributeMultiprocessorCount:
      return number_in("LATENTKV_EXECUTOR_CUS", 4);
  }
  throw Refusal{hipErrorInvalidValue, format("the stand-in has no attribute %d", attribute)};
}

}  // namespace

hipError_t api_call(const std::function<void()>& body) {
  try {
    const std::scoped_lock lock(api_mutex);
    body();
    return hipSuccess;
  } catch (const Refusal& refusal) {
    std::snprintf(last_message, sizeof last_message, "%s", refusal.what());
    return last_error = refusal.error;
  }
}

int current_device() { return thread_device; }

std::string device_target() {
  const char* value = std::getenv("LATENTKV_EMULATE");
  return value != nullptr && std::string_view(value).starts_with("gfx") ? value : "gfx950";
}

}  // namespace lkv::executor

using namespace lkv::executor;

const char* hipGetErrorString(hipError_t error) { return error == hipSuccess ? "no error" : last_message; }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipRuntimeGetVersion(int* version) {
  return api_call([&] { *version = number_in("LATENTKV_EXECUTOR_VERSION", 70100000); });
}

hipError_t hipGetDeviceCount(int* count) {
  return api_call([&] { *count = device_count(); });
}

hipError_t hipGetDevice(int* device) {
  return api_call([&] { *device = thread_device; });
}

hipError_t hipSetDevice(int device) {
  return api_call([&] { require_device(device), thread_device = device; });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return api_call([&] { require_device(device), *value = attribute_of(attribute); });
}

hipError_t hipDeviceGetName(char* name, int room, int device) {
  return api_call([&] { require_device(device), std::snprintf(name, room, "Emulated %s", device_target().c_str()); });
}

hipError_t hipDeviceTotalMem(size_t* bytes, int device) {
  return api_call([&] { require_device(device), *bytes = size_t{1} << 30; });
}
