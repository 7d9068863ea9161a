#include "cuda/decode/hopper_wide_general/wide_general.hpp"

#include <algorithm>
#include <array>

namespace lkv::cuda::wide {
namespace {

struct Instance {
  Format first;
  Format second;
  void (*launch)(const general::Arguments& arguments, const DeviceInfo& device, cudaStream_t stream);

  [[nodiscard]] bool reads(const Problem& problem) const {
    return problem.cache.format == first || problem.cache.format == second;
  }
};

template <Format First, Format Second = First>
constexpr Instance kInstance{First, Second, launch_formats<First, Second>};

// The formats that models use together.
constexpr std::array kInstances{kInstance<Format::kFp8DsV4>, kInstance<Format::kFp8DsV41, Format::kNvfp4DsV41>,
                                kInstance<Format::kNvfp4DsMla>};

const Instance* instance_for(const DecodeJob& job) {
  const auto* found = std::ranges::find_if(kInstances, [&](const Instance& instance) {
    return instance.reads(job.problem) && (!job.extra || instance.reads(*job.extra));
  });
  return found == kInstances.end() ? nullptr : found;
}

}  // namespace

const char* general_obstacle(const DecodeJob& job) {
  if (instance_for(job) == nullptr) return "it doesn't read this format, or this pair of them";
  if (job.problem.window != 0) return "it takes no window";
  if (job.problem.q_type != Scalar::kBf16) return "it takes only a bf16 query";
  return general::hopper_obstacle(job);
}

void launch_general(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  instance_for(job)->launch({job, call}, device, stream);
}

}  // namespace lkv::cuda::wide
