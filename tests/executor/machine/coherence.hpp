// Which block wrote each byte of global memory during a launch.
//
// Each die has an L2 of its own, and the scalar cache sees no stores. The executor models neither, so it refuses code
// that would depend on them: what a block stores is for its own vector loads, and for later launches.
#pragma once

#include <unordered_map>
#include <vector>

#include "machine/basics.hpp"

namespace lkv::executor {

class Writers {
 public:
  void start_block(u64 block) { running_ = block + 1; }
  void record_store(const u8* place, u32 bytes);
  void check_load(const u8* place, u32 bytes, bool is_scalar) const;

 private:
  u32 running_ = 0;
  std::unordered_map<u64, std::vector<u32>> pages_;  // for each byte, its block + 1, or 0
};

}  // namespace lkv::executor
