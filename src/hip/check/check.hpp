// The first-use check. The kernels were written from descriptions of their instructions, so a device must show that it
// agrees with those before it computes anything.
#pragma once

#include "hip/runtime/device.hpp"

namespace lkv::hip {

// Runs every matrix product, transposing read, conversion and lane exchange that the kernels rely on, and compares the
// results with the CPU's. Throws a Failure that names the first to differ. It waits for `stream`.
void check_instructions(const DeviceInfo& device, Stream stream);

}  // namespace lkv::hip
