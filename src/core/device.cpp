#include "core/device.hpp"

#include <cstdlib>

namespace lkv {

bool runs_on_cuda(lkv_device device) {
#ifdef LATENTKV_WITH_EMULATOR
  static const char* const emulate = std::getenv("LATENTKV_EMULATE");
  if (emulate != nullptr && *emulate == '1') return true;
#endif
  return device.type == LKV_DEVICE_CUDA;
}

}  // namespace lkv
