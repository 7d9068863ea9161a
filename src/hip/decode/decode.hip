// A decode kernel for each format. The host finds it by the format's name.
#include "hip/decode/kernel.cuh"

namespace lkv::hip {

LKV_KERNEL(kBlockThreads) lkv_decode_bf16(DecodeArguments) { decode<Format::kBf16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp16(DecodeArguments) { decode<Format::kFp16>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8(DecodeArguments) { decode<Format::kFp8>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_fnuz(DecodeArguments) { decode<Format::kFp8Fnuz>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_fp8_ds_mla(DecodeArguments) { decode<Format::kFp8DsMla>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_mxfp4(DecodeArguments) { decode<Format::kMxfp4>(); }
LKV_KERNEL(kBlockThreads) lkv_decode_mxfp4_rope16(DecodeArguments) { decode<Format::kMxfp4Rope16>(); }

}  // namespace lkv::hip
