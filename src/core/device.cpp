#include "core/device.hpp"

#include <cstdlib>

namespace lkv {

const DeviceKind& serving_kind(lkv_device device) {
#ifdef LATENTKV_WITH_EMULATOR
  static const char* const emulate = std::getenv("LATENTKV_EMULATE");
  if (emulate != nullptr && *emulate == '1') return kDeviceKinds[LKV_DEVICE_CUDA];
#endif
  return kDeviceKinds.at(device.type);
}

}  // namespace lkv
