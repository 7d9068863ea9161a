// Launches the kernels of hip_read.hip.
#include <array>
#include <exception>
#include <string>

#include "core/portable.hpp"
#include "hip/runtime/launch.hpp"
#include "hip_read.hpp"
#include "probe.h"

namespace {

struct Variant {
  const char* kernel;
  uint32_t loads;  // in flight for each thread
  uint32_t threads;
  uint32_t blocks_per_cu;  // 0: a block for each chunk
};

constexpr auto kVariants = std::to_array<Variant>(
    {{"lkv_read_4", 4, 1024, 2}, {"lkv_read_8", 8, 256, 2}, {"lkv_read_4", 4, 256, 0}, {"lkv_read_8", 8, 512, 0}});

}  // namespace

int lkv_probe_hip_read_variants() { return static_cast<int>(kVariants.size()); }

const char* lkv_probe_hip_read(int variant, const void* data, size_t bytes, int compute_units, void* stream) {
  using namespace lkv::hip;
  const Variant& chosen = kVariants[static_cast<size_t>(variant) % kVariants.size()];
  const ReadArguments arguments{data, bytes / kVectorBytes};
  const size_t blocks = chosen.blocks_per_cu != 0
                            ? size_t{chosen.blocks_per_cu} * compute_units
                            : lkv::ceil_div(arguments.vectors, size_t{chosen.threads} * chosen.loads);
  try {
    launch({"hip_read", chosen.kernel}, {static_cast<uint32_t>(blocks), chosen.threads}, device_info(current_device()),
           static_cast<Stream>(stream), arguments);
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}
