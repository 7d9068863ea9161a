#include "core/device.hpp"

#include <cstdlib>
#include <string_view>

namespace lkv {

const DeviceKind& serving_kind(lkv_device device) {
#ifdef LATENTKV_WITH_EMULATOR
  static const char* const emulate = std::getenv("LATENTKV_EMULATE");
  if (emulate != nullptr && *emulate == '1') return kDeviceKinds[LKV_DEVICE_CUDA];
#endif
#ifdef LATENTKV_WITH_EXECUTOR
  static const char* const target = std::getenv("LATENTKV_EMULATE");
  if (target != nullptr && std::string_view(target).starts_with("gfx")) return kDeviceKinds[LKV_DEVICE_HIP];
#endif
  return kDeviceKinds.at(device.type);
}

}  // namespace lkv
