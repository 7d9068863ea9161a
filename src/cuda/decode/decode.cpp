#include "cuda/decode/decode.hpp"

#include "core/error.hpp"

namespace lkv::cuda {
namespace {

[[noreturn]] void refuse(const DeviceInfo& device) {
  fail(LKV_ERROR_UNSUPPORTED, "this build has no decode kernel for ", device.name);
}

}  // namespace

KernelChoice explain_decode(const Problem& /*problem*/, const DeviceInfo& device) { refuse(device); }
size_t decode_workspace_size(const Problem& /*problem*/, const DeviceInfo& device) { refuse(device); }
void launch_decode(const Problem& /*problem*/, const DeviceInfo& device, void* /*workspace*/, cudaStream_t /*stream*/) {
  refuse(device);
}

}  // namespace lkv::cuda
