#include "cuda/decode/hopper_cluster/cluster.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "cuda/dequant/dispatch.hpp"

namespace lkv::cuda::cluster {
namespace {

constexpr int64_t kMaxGridAxis = 65535;

struct Instance {
  Format first;
  Format second;
  Launch* launch;

  [[nodiscard]] bool reads(const Problem& problem) const {
    return problem.cache.format == first || problem.cache.format == second;
  }
};

template <Format First, Format Second = First>
constexpr Instance kInstance{First, Second, launch_formats<First, Second>};

constexpr std::array kInstances{kInstance<Format::kBf16>,
                                kInstance<Format::kFp8>,
                                kInstance<Format::kMxfp4>,
                                kInstance<Format::kMxfp4Rope16>,
                                kInstance<Format::kMxfp4Block16>,
                                kInstance<Format::kFp8DsMla>,
                                kInstance<Format::kNvfp4DsMla>,
                                kInstance<Format::kFp8DsV4>,
                                kInstance<Format::kFp8DsV41, Format::kNvfp4DsV41>};

const Instance* instance_for(const DecodeJob& job) {
  const auto* found = std::ranges::find_if(kInstances, [&](const Instance& instance) {
    return instance.reads(job.problem) &&
           (!job.extra || (instance.reads(*job.extra) && caches_of(format_row(instance.first)) == 2));
  });
  return found == kInstances.end() ? nullptr : found;
}

bool can_be_copied(const CacheView& cache) {
  if (!cache.is_aligned(cache.latent, 16)) return false;
  if (!format_row(cache.format).latent.has_block_scales()) return true;
  if (cache.is_aligned(cache.scales, 4)) return true;
  // MXFP4's rows of 18 scales are copied from the word in which they start. No such word may reach past either end of
  // the tensor: compute-sanitizer takes a cp.async to read all of it.
  const auto is_word = [](const uint8_t* at) { return reinterpret_cast<intptr_t>(at) % 4 == 0; };
  return cache.format == Format::kMxfp4 && is_word(cache.scales.base) && is_word(gpu::scales_end_of(cache));
}

bool fits_32_bits(const Problem& problem) {
  const CacheView& cache = problem.cache;
  const auto fits = [](const Plane& plane) { return max(plane.page_stride, plane.row_stride) <= UINT32_MAX; };
  const int64_t index_stride = std::max({problem.map.table_stride, problem.map.token_stride, problem.visible_stride});
  return cache.slots() < INT32_MAX && index_stride <= UINT32_MAX / 8 && fits(cache.latent) && fits(cache.rope) &&
         fits(cache.scales);
}

const char* source_obstacle(const Problem& problem) {
  if (!fits_32_bits(problem)) return "it takes only slots and strides that fit 32 bits";
  return can_be_copied(problem.cache)
             ? nullptr
             : "it copies only rows that are aligned to 16 bytes, and scales that are aligned to 4";
}

const Residency& residency(const DeviceInfo& device) {
  static std::once_flag asked[kMaxDevices];
  static Residency found[kMaxDevices];
  std::call_once(asked[device.index], [&] {
    const DeviceGuard guard(device.index);
    found[device.index] = find_residency(device);
  });
  return found[device.index];
}

Division divide_by_rows(const Problem& problem, const DeviceInfo& device, int32_t rows, int32_t blocks) {
  const int32_t jobs = problem.jobs();
  const int32_t row_blocks = max(ceil_div(static_cast<int32_t>(gpu::query_rows(problem)), rows), 1);
  while (blocks > 1 && residency(device)[blocks] < int64_t{jobs} * row_blocks) --blocks;
  const int32_t steps = max(ceil_div(gpu::row_tokens_of(problem), kStepTokens), 1);
  const int32_t team_steps = ceil_div(steps, kTeams * blocks);
  // Blocks that would spare no team a step only lengthen the merge.
  return {rows, row_blocks, jobs, ceil_div(steps, kTeams * team_steps), team_steps};
}

// Half the rows shorten a block's start, its step and its merge by about what a second step takes.
Division divide(const Problem& problem, const DeviceInfo& device, int32_t most_blocks) {
  const Division by_one = divide_by_rows(problem, device, kGroup, most_blocks);
  const Division by_two = divide_by_rows(problem, device, 2 * kGroup, most_blocks);
  const bool fits = int64_t{by_one.jobs} * by_one.row_blocks <= residency(device)[1];
  return by_one.row_blocks == 1 || (fits && by_one.team_steps <= max(by_two.team_steps, 2)) ? by_one : by_two;
}

Source source_of(const Problem& problem) {
  const CacheView& cache = problem.cache;
  const auto rows_of = [](const Indices& array, int64_t request_stride, int64_t token_stride) {
    const uint32_t bytes = array.wide ? 8 : 4;
    return JobRows{static_cast<const uint8_t*>(array.data), static_cast<uint32_t>(request_stride) * bytes,
                   static_cast<uint32_t>(token_stride) * bytes, bytes};
  };
  // An absent row has any page and offset. Its address is never read, but should be aligned.
  const auto shortened = [&](const Plane& plane) {
    return ShortPlane{plane.base, cache.pages > 1 ? static_cast<uint32_t>(plane.page_stride) : 0,
                      cache.page_size > 1 ? static_cast<uint32_t>(plane.row_stride) : 0};
  };
  const int32_t entry_tokens = gpu::entry_tokens_of(problem);
  const int32_t page_entries = problem.sparse ? cache.page_size : 1;
  return {.table = rows_of(problem.map.table, problem.map.table_stride, problem.map.token_stride),
          .lengths =
              problem.sparse ? rows_of(problem.visible, problem.visible_stride, 1) : rows_of(problem.map.lengths, 1, 0),
          .capacity = gpu::row_tokens_of(problem),
          .entry_tokens = entry_tokens,
          .by_entry_tokens = Divider(entry_tokens),
          .page_entries = page_entries,
          .by_page_entries = Divider(page_entries),
          .entries = static_cast<uint32_t>(cache.pages * page_entries),
          .least_entry = problem.sparse ? 0 : INT32_MIN,
          .format = cache.format,
          .latent = shortened(cache.latent),
          .rope = shortened(cache.rope),
          .scales = shortened(cache.scales)};
}

}  // namespace

const char* obstacle(const DecodeJob& job) {
  const Problem& problem = job.problem;
  if (problem.batch_invariant) return "its division of a request depends on the batch";
  if (problem.map.indptr) return "kv_indptr doesn't bound a request's length";
  if (problem.window != 0 || (problem.visible && !problem.sparse)) return "it takes no window and no `visible`";
  if (problem.may_be_ragged) return "it needs requests with as many query tokens, and a max_q_len that says so";
  if (instance_for(job) == nullptr) return "it doesn't read this format, or this pair of them";
  if (problem.cache.latent_dim != 512) return "it takes only 512 latent values";
  if (problem.q_type == Scalar::kFp16) return "it takes no fp16 query";
  if (problem.jobs() == 0 || max<int64_t>(problem.jobs(), gpu::query_rows(problem)) > kMaxGridAxis) {
    return "it takes from 1 to 65,535 requests, and as many query rows";
  }
  const char* first = source_obstacle(problem);
  return first == nullptr && job.extra ? source_obstacle(*job.extra) : first;
}

// Its steps are slower than the other kernels' tiles, which soon undoes its shorter start and end.
const char* disadvantage(const Problem& problem, const DeviceInfo& device) {
  const Division division = divide(problem, device, kMaxBlocks);
  const int64_t clusters = int64_t{division.jobs} * division.row_blocks;
  if (clusters > residency(device)[1]) return "it has too few SMs for a block each";
  int32_t most_steps = 0;  // of a team, in blocks of 8 rows
  if (!has_own_kernels(format_row(problem.cache.format))) {
    // The general kernels are slower to start than the narrow one, but they too can spread a few jobs over all SMs.
    most_steps = 2 * clusters * division.blocks >= device.sm_count ? 10 : 6;
  } else if (division.blocks > 1 || division.team_steps == 1) {  // or else the narrow kernel has nothing to merge
    most_steps = problem.sparse ? 4 : 2;
  }
  return division.team_steps * (division.rows / kGroup) <= most_steps
             ? nullptr
             : "the call's shapes allow requests that are too long for it";
}

std::string describe(const Problem& problem, const DeviceInfo& device) {
  const Division division = divide(problem, device, kMaxBlocks);
  return text("blocks of ", division.rows, ", each with a cluster of ", division.blocks);
}

void launch(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  residency(device);  // which loads the kernel that largest_cluster asks about
  const Division division = divide(call.problem, device, largest_cluster(stream));
  Arguments arguments;
  arguments.blocks = division.blocks;
  arguments.block_strips = ceil_div(division.rows * kSlabs, division.blocks);
  arguments.by_block_strips = Divider(arguments.block_strips);
  arguments.merge_lane_bits = std::bit_width(static_cast<uint32_t>(division.blocks - 1) / kMergeDepth);
  arguments.request_jobs = job.problem.sparse ? job.problem.q_len : 1;
  arguments.by_request_jobs = Divider(arguments.request_jobs);
  arguments.sources[0] = source_of(job.problem);
  if (job.extra) {
    arguments.sources[1] = source_of(*job.extra);
    arguments.second_step = ceil_div(arguments.sources[0].capacity, kStepTokens);
  }
  instance_for(job)->launch(division, arguments, call, device, stream);
}

}  // namespace lkv::cuda::cluster
