#include "hip/runtime/api.hpp"

#include <dlfcn.h>
#include <link.h>

#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace lkv::hip {
namespace {

constexpr int kMajorStep = 10'000'000;
constexpr int kMinorStep = 100'000;

// In earlier releases a graph's workspace may be freed while an executable of that graph still uses it.
constexpr int kOldestVersion = 6 * kMajorStep + 3 * kMinorStep;
constexpr const char* kRequirement = "latentkv needs ROCm 6.3 or later";

// Their paths. A wheel's copy may have a hash after the name.
std::vector<std::string> loaded_runtimes() {
  std::vector<std::string> found;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* result) {
        const std::string_view path = library->dlpi_name;
        if (path.substr(path.rfind('/') + 1).starts_with("libamdhip64")) {
          static_cast<std::vector<std::string>*>(result)->emplace_back(path);
        }
        return 0;
      },
      &found);
  return found;
}

// How many libraries the process has ever loaded.
uint64_t library_loads() {
  uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* result) {
        *static_cast<uint64_t*>(result) = library->dlpi_adds;
        return 1;
      },
      &loads);
  return loads;
}

}  // namespace

// A framework's streams mean something only to its own copy of the runtime, so that one comes first.
Runtime::Library Runtime::open() {
  if (const std::vector<std::string> loaded = loaded_runtimes(); !loaded.empty()) {
    if (void* handle = dlopen(loaded.front().c_str(), RTLD_NOW | RTLD_NOLOAD)) return {handle, true};
    fail(LKV_ERROR_DEVICE, "the process's HIP runtime could not be opened: ", dlerror());
  }
  std::string reasons;
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6"}) {
    if (void* handle = dlopen(name, RTLD_NOW)) return {handle, false};
    reasons += text(reasons.empty() ? "" : "; ", dlerror());
  }
  fail(LKV_ERROR_DEVICE, "there is no HIP runtime in this process or on its library path (", reasons, ")");
}

Runtime::Runtime() {
  if (version() < kOldestVersion)
    fail(LKV_ERROR_DEVICE, "the HIP runtime's release is ", release(), "; ", kRequirement);
}

Runtime::Symbol Runtime::find(const char* name) const {
  void* address = dlsym(library_.handle, name);
  if (address == nullptr) fail(LKV_ERROR_DEVICE, "the HIP runtime lacks ", name, "; ", kRequirement);
  return {address};
}

int Runtime::version() const {
  int number = 0;
  const Status status = hipRuntimeGetVersion(&number);
  if (status != Status::kSuccess) fail(LKV_ERROR_DEVICE, "HIP could not tell its release: ", hipGetErrorString(status));
  return number;
}

std::string Runtime::release() const { return text(version() / kMajorStep, '.', version() % kMajorStep / kMinorStep); }

// Calls on this copy's default stream would not follow the framework's work, and nothing would report that.
void Runtime::require_no_rival() const {
  if (library_.was_loaded) return;
  thread_local uint64_t loads_seen = 0;
  const uint64_t loads = library_loads();
  if (loads == loads_seen) return;
  if (const std::vector<std::string> loaded = loaded_runtimes(); loaded.size() > 1) {
    fail(LKV_ERROR_DEVICE, "latentkv opened ", loaded.front(), ", and then the process loaded a second HIP runtime, ",
         loaded.back(), "; load the framework before asking latentkv about devices");
  }
  loads_seen = loads;
}

const Runtime& runtime() {
  static const Runtime opened;
  return opened;
}

void fail_with(Status status, const char* action) {
  const std::string reason = runtime().hipGetErrorString(status);
  runtime().hipGetLastError();  // or the framework's next call would report it again
  fail(LKV_ERROR_DEVICE, "HIP could not ", action, ": ", reason);
}

}  // namespace lkv::hip
