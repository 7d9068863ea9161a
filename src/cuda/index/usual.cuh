// A decode step with an int32 block table is a short call, and has kernels of its own that start sooner. They are the
// same code, on arguments in which these facts are constants.
#pragma once

#include "core/problem.hpp"

namespace lkv::cuda::indexer {

inline bool has_usual_addressing(const Problem& problem) {
  const PageMap& map = problem.map;
  return map.table && !map.table.wide && map.lengths && !map.lengths.wide && !map.indptr && !problem.qo_indptr;
}

__device__ __forceinline__ void assume_usual_addressing(Problem& problem) {
  PageMap& map = problem.map;
  map.table.given = map.lengths.given = true;
  map.table.wide = map.lengths.wide = map.indptr.given = problem.qo_indptr.given = false;
}

}  // namespace lkv::cuda::indexer
