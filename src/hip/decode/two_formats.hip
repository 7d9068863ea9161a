// The decode kernel for two caches in different formats. It holds every format's main loop.
#include "hip/decode/kernel.cuh"

namespace lkv::hip {

LKV_KERNEL(kBlockThreads) lkv_two_formats(DecodeLaunch) {
  using enum Format;
  decode<kBf16, kFp16, kFp8, kFp8Fnuz, kFp8DsMla, kFp8DsV4, kFp8DsV41, kMxfp4, kMxfp4Rope16, kMxfp4Block16, kNvfp4DsMla,
         kNvfp4DsV41>();
}

}  // namespace lkv::hip
