// Where a key lies.
#pragma once

#include "gpu/index/arguments.hpp"

namespace lkv::gpu {

// A key's entry in the page table. Making one only starts the load.
class KeyLookup {
 public:
  KeyLookup() = default;

  // A key past the request's end stands for its last.
  __device__ KeyLookup(const IndexArguments& arguments, const Job& job, int key) {
    const Problem& problem = arguments.job.problem;
    const int last = min(key, job.length - 1);
    const int entry = arguments.by_page_size(last);
    offset_ = last - entry * problem.cache.page_size;
    const Indices& table = problem.map.table;
    if (!table) {
      page_ = bits_as<uint2>(job.first_entry + entry);
      return;
    }
    const uint32_t* row = static_cast<const uint32_t*>(table.data) + (job.first_entry << int{table.wide});
    const uint32_t* words = row + (static_cast<uint32_t>(entry) << int{table.wide});
    page_ = {words[0], table.wide ? words[1] : 0};
  }

  // It is good if it is under IndexArguments::page_limit.
  [[nodiscard]] __device__ uint64_t page() const { return uint64_t{page_.y} << 32 | page_.x; }
  [[nodiscard]] __device__ uint32_t offset() const { return offset_; }

 private:
  uint2 page_ = {};
  uint32_t offset_ = 0;
};

}  // namespace lkv::gpu
