// How the parts of a `merge` reach its kernel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/jobs.hpp"

namespace lkv::gpu {

// As many parts as travel in a kernel's parameters. More are listed in a workspace first, this many to a launch: unlike
// a copy from the host, a kernel takes its parameters with it into a graph.
constexpr int kListedParts = 16;

struct PartList {
  Partial part[kListedParts];

  // Takes the job's parts from `first` on, and says how many fit.
  uint32_t fill(const MergeJob& job, size_t first) {
    const size_t count = std::min<size_t>(job.parts.size() - first, kListedParts);
    std::copy_n(job.parts.data() + first, count, part);
    return static_cast<uint32_t>(count);
  }
};

struct MergeShape {
  int64_t parts;
  int64_t rows;
  int64_t tokens;
  int64_t heads;
  int32_t width;
};

struct MergeArguments {
  PartList list;
  const Partial* table;  // null where the list has them all
  Partial result;
  MergeShape shape;
};

// With the job's first parts in its list.
inline MergeArguments describe_merge(const MergeJob& job) {
  const int64_t rows = job.requests * job.tokens * job.heads;
  MergeArguments arguments{{}, nullptr, job.result, {std::ssize(job.parts), rows, job.tokens, job.heads, job.width}};
  arguments.list.fill(job, 0);
  return arguments;
}

}  // namespace lkv::gpu
