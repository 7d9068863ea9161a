#include "cuda/decode/hopper_wide_general/kernel.cuh"

template void lkv::cuda::wide::launch_formats<lkv::Format::kNvfp4DsMla, lkv::Format::kNvfp4DsMla>(
    const general::Arguments&, const DeviceInfo&, cudaStream_t);
