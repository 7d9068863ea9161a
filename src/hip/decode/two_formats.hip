// The decode kernel for two caches in different formats. It holds every format's main loop.
#include "hip/decode/kernel.cuh"

namespace lkv::hip {
namespace {

// Adds the table's formats from `Row` on to `Ids`, if a GPU can attend them.
template <size_t Row = 0, Format... Ids>
__device__ __forceinline__ void decode_any_format() {
  if constexpr (Row == kFormats.size()) {
    decode<Ids...>();
  } else if constexpr (kFormats[Row].holds_index_keys || kFormats[Row].latent.codec == Codec::kFp32) {
    decode_any_format<Row + 1, Ids...>();
  } else {
    decode_any_format<Row + 1, Ids..., kFormats[Row].format>();
  }
}

}  // namespace

LKV_KERNEL(kBlockThreads) lkv_two_formats(DecodeLaunch) { decode_any_format(); }

}  // namespace lkv::hip
