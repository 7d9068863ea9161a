// Which HIP runtime is opened. Copies of the stand-in play the system's and a framework's.
#include <dlfcn.h>

#include <filesystem>

#include "hip/runtime/api.hpp"
#include "new_process.hpp"

namespace lkv::hip {
namespace {

namespace fs = std::filesystem;
using test::failure_of;
using testing::IsSubstring;

fs::path folder() { return fs::path(LATENTKV_STAND_IN).parent_path() / "copies"; }
fs::path systems() { return folder() / "libamdhip64.so.7"; }
fs::path frameworks() { return folder() / "libamdhip64-0a1b2c.so"; }

void load(const fs::path& library) { ASSERT_NE(dlopen(library.c_str(), RTLD_NOW), nullptr) << dlerror(); }

fs::path opened() {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(runtime().hipMalloc), &found);
  return found.dli_fname;
}

template <class Body>
void with_a_system_runtime(const Body& body) {
  fs::create_directories(folder());
  for (const fs::path& copy : {systems(), frameworks()}) {
    fs::copy_file(LATENTKV_STAND_IN, copy, fs::copy_options::update_existing);
  }
  test::in_new_process({{"LD_LIBRARY_PATH", folder()}}, body);
}

TEST(HipLoader, OpensTheSystemsByName) {
  with_a_system_runtime([] { EXPECT_EQ(opened(), systems()); });
}

TEST(HipLoader, PrefersTheProcesssOwn) {
  with_a_system_runtime([] {
    load(frameworks());
    EXPECT_EQ(opened(), frameworks());
  });
}

TEST(HipLoader, RefusesToGoOnOnceAFrameworkBringsAnother) {
  with_a_system_runtime([] {
    runtime().require_no_rival();
    load(frameworks());
    EXPECT_PRED_FORMAT2(IsSubstring, "a second HIP runtime, " + frameworks().string(),
                        failure_of([] { runtime().require_no_rival(); }));
  });
}

TEST(HipLoader, RefusesAReleaseThatFreesAGraphsWorkspaceTooSoon) {
  test::in_new_process({{"LATENTKV_EXECUTOR_VERSION", "60140093"}}, [] {
    load(LATENTKV_STAND_IN);
    EXPECT_EQ(failure_of(runtime), "the HIP runtime's release is 6.1; latentkv needs ROCm 6.3 or later");
  });
}

TEST(HipLoader, SaysThatThereIsNoneAndTriesAgain) {
  if (fs::exists("/opt/rocm")) GTEST_SKIP() << "ROCm is installed";
  test::in_new_process({}, [] {
    EXPECT_PRED_FORMAT2(IsSubstring, "there is no HIP runtime in this process", failure_of(runtime));
    load(LATENTKV_STAND_IN);
    EXPECT_EQ(runtime().release(), "7.1");
  });
}

}  // namespace
}  // namespace lkv::hip
