#include "cuda/decode/hopper_cluster/kernel.cuh"

namespace lkv::cuda::cluster {

template Launch launch_formats<Format::kFp8DsMla, Format::kFp8DsMla>;
template Launch launch_formats<Format::kNvfp4DsMla, Format::kNvfp4DsMla>;
template Launch launch_formats<Format::kFp8DsV4, Format::kFp8DsV4>;
template Launch launch_formats<Format::kFp8DsV41, Format::kNvfp4DsV41>;

}  // namespace lkv::cuda::cluster
