#include "hip/runtime/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <string>

#include "core/error.hpp"
#include "core/portable.hpp"
#include "hip/runtime/code_objects.hpp"

namespace lkv::hip {
namespace {

Module load_module(std::string_view source, const DeviceInfo& device) {
  const std::string_view target = target_name(device.target);
  const auto found = std::ranges::find_if(
      code_objects(), [&](const CodeObject& code) { return code.source == source && code.target == target; });
  if (found == code_objects().end()) fail(LKV_ERROR_UNSUPPORTED, "this build has no ", source, ".hip for ", target);
  Module module = nullptr;
  check(runtime().hipModuleLoadData(&module, found->image), text("load ", target, " code on ", device.name).c_str());
  return module;
}

// Those of one device. They stay for good, since graphs refer to them.
class LoadedKernels {
 public:
  Function find(KernelName kernel, const DeviceInfo& device) {
    const std::scoped_lock lock(mutex_);
    Source& source = entry(sources_, kernel.source);
    Function& function = entry(source.functions, kernel.name);
    if (function != nullptr) return function;
    const RelaxedCapture relaxed;
    if (source.module == nullptr) source.module = load_module(kernel.source, device);
    const std::string name(kernel.name);
    check(runtime().hipModuleGetFunction(&function, source.module, name.c_str()), text("find ", name).c_str());
    return function;
  }

 private:
  template <class Value>
  using ByName = std::map<std::string, Value, std::less<>>;

  struct Source {
    Module module = nullptr;
    ByName<Function> functions;
  };

  // Unlike operator[], it makes no string for a name that is there.
  template <class Value>
  static Value& entry(ByName<Value>& map, std::string_view name) {
    const auto found = map.find(name);
    return found != map.end() ? found->second : map[std::string(name)];
  }

  std::mutex mutex_;
  ByName<Source> sources_;
};

}  // namespace

void launch_with_bytes(KernelName kernel, LaunchShape shape, const DeviceInfo& device, Stream stream,
                       const void* arguments, size_t bytes) {
  static auto* const loaded = new LoadedKernels[kMaxDevices];  // never destroyed: threads may outlive main
  const Function function = loaded[device.index].find(kernel, device);
  std::array<void*, 5> extra{bits_as<void*>(LaunchKey::kArguments), const_cast<void*>(arguments),
                             bits_as<void*>(LaunchKey::kArgumentBytes), &bytes, bits_as<void*>(LaunchKey::kEnd)};
  check(runtime().hipModuleLaunchKernel(function, shape.blocks, 1, 1, shape.threads, 1, 1, 0, stream, nullptr,
                                        extra.data()),
        "launch a kernel");
}

}  // namespace lkv::hip
