// What the host and the indexer's kernels agree on.
#pragma once

#include "gpu/index/arguments.hpp"

namespace lkv::hip {

using gpu::IndexArguments;

constexpr int kScoreThreads = 256;
constexpr int kListThreads = 1024;  // of the kernels whose blocks take a query token at a time

}  // namespace lkv::hip
