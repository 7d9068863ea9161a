#include "hip/runtime/api.hpp"

#include <dlfcn.h>
#include <link.h>

#include <string>
#include <string_view>

#include "core/error.hpp"

namespace lkv::hip {
namespace {

// Its path, or nothing. A wheel's copy may have a hash after the name.
std::string loaded_runtime() {
  std::string found;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* result) {
        const std::string_view path = library->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with("libamdhip64")) return 0;
        *static_cast<std::string*>(result) = path;
        return 1;
      },
      &found);
  return found;
}

// A framework's streams and memory mean something only to its own copy of the runtime, so that one comes first.
void* open_runtime() {
  const std::string loaded = loaded_runtime();
  if (!loaded.empty()) {
    if (void* library = dlopen(loaded.c_str(), RTLD_NOW | RTLD_NOLOAD)) return library;
    fail(LKV_ERROR_DEVICE, "the process's HIP runtime could not be opened: ", dlerror());
  }
  std::string reasons;
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6"}) {
    if (void* library = dlopen(name, RTLD_NOW)) return library;
    reasons += text(reasons.empty() ? "" : "; ", dlerror());
  }
  fail(LKV_ERROR_DEVICE, "there is no HIP runtime in this process or on its library path (", reasons, ")");
}

}  // namespace

Runtime::Symbol Runtime::find(const char* name) const {
  void* address = dlsym(library_, name);
  if (address == nullptr) fail(LKV_ERROR_DEVICE, "the HIP runtime lacks ", name, "; latentkv needs ROCm 6 or 7");
  return {address};
}

const Runtime& runtime() {
  static const Runtime opened(open_runtime());
  return opened;
}

void fail_with(Status status, const char* action) {
  const std::string reason = runtime().hipGetErrorString(status);
  runtime().hipGetLastError();  // or the framework's next call would report it again
  fail(LKV_ERROR_DEVICE, "HIP could not ", action, ": ", reason);
}

}  // namespace lkv::hip
