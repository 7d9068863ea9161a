// The kernels behind the benchmark's floor, by the executor's count of what they read.
#include "probe/probe.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "new_process.hpp"
#include "stand_in.hpp"

namespace lkv::test {
namespace {

// The executor faults on any byte past the allocation.
TEST(HipProbe, EveryVariantReadsAsManyBytesAsItIsGiven) {
  const std::string counts = std::filesystem::temp_directory_path() / ("latentkv-counts-" + std::to_string(getpid()));
  in_new_process({{"LATENTKV_EXECUTOR_COUNTS", counts}}, [&] {
    void* probe = dlopen(LATENTKV_PROBE, RTLD_NOW);
    ASSERT_NE(probe, nullptr) << dlerror();
    const auto read = reinterpret_cast<decltype(&lkv_probe_hip_read)>(dlsym(probe, "lkv_probe_hip_read"));
    const auto variants = reinterpret_cast<int (*)()>(dlsym(probe, "lkv_probe_hip_read_variants"));
    const latentkv::Buffer memory(700'016, latentkv::hip());
    for (int variant = 0; variant < variants(); ++variant) {
      EXPECT_STREQ(read(variant, memory.data(), memory.bytes(), 4, nullptr), nullptr);
    }
    int launches = 0;
    std::ifstream lines(counts);
    for (std::string line; std::getline(lines, line); ++launches) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("global_bytes_read": 700016, "global_bytes_written": 0,)", line);
    }
    EXPECT_EQ(launches, 4);
    std::filesystem::remove(counts);
  });
}

}  // namespace
}  // namespace lkv::test
