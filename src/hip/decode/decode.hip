// A decode kernel for each format. The host finds it by the format's name.
#include "hip/decode/kernel.cuh"

namespace lkv::hip {

LKV_KERNEL(kBlockThreads) lkv_decode_bf16(DecodeLaunch) { decode<Format::kBf16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp16(DecodeLaunch) { decode<Format::kFp16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8(DecodeLaunch) { decode<Format::kFp8>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_fnuz(DecodeLaunch) { decode<Format::kFp8Fnuz>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_ds_mla(DecodeLaunch) { decode<Format::kFp8DsMla>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_ds_v4(DecodeLaunch) { decode<Format::kFp8DsV4>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_ds_v41(DecodeLaunch) { decode<Format::kFp8DsV41>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_mxfp4(DecodeLaunch) { decode<Format::kMxfp4>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_mxfp4_rope16(DecodeLaunch) { decode<Format::kMxfp4Rope16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_mxfp4_block16(DecodeLaunch) { decode<Format::kMxfp4Block16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_nvfp4_ds_mla(DecodeLaunch) { decode<Format::kNvfp4DsMla>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_nvfp4_ds_v41(DecodeLaunch) { decode<Format::kNvfp4DsV41>(); }

}  // namespace lkv::hip
