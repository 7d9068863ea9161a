// A decode kernel for each format. The host finds it by the format's name.
#include "hip/decode/kernel.cuh"

namespace lkv::hip {

LKV_KERNEL(kBlockThreads) decode_bf16(const DecodeArguments arguments) { decode<Format::kBf16>(arguments); }
LKV_KERNEL(kBlockThreads) decode_fp16(const DecodeArguments arguments) { decode<Format::kFp16>(arguments); }
LKV_KERNEL(kBlockThreads) decode_fp8(const DecodeArguments arguments) { decode<Format::kFp8>(arguments); }
LKV_KERNEL(kBlockThreads) decode_fp8_fnuz(const DecodeArguments arguments) { decode<Format::kFp8Fnuz>(arguments); }
LKV_KERNEL(kBlockThreads) decode_fp8_ds_mla(const DecodeArguments arguments) { decode<Format::kFp8DsMla>(arguments); }
LKV_KERNEL(kBlockThreads) decode_mxfp4(const DecodeArguments arguments) { decode<Format::kMxfp4>(arguments); }
LKV_KERNEL(kBlockThreads) decode_mxfp4_rope16(const DecodeArguments arguments) { decode<Format::kMxfp4Rope16>(arguments); }

}  // namespace lkv::hip
