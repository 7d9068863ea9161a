// Lists what the executor would refuse in the code objects named on the command line, without running them.
#include <cstdio>
#include <fstream>
#include <iterator>
#include <set>

#include "machine/code_object.hpp"

namespace lkv::executor {
namespace {

// Prints one example of each kind of refusal, and returns whether there was any.
bool list_refusals(const char* path) {
  std::ifstream stream(path, std::ios::binary);
  const std::string file{std::istreambuf_iterator<char>(stream), {}};
  if (file.size() < 64) fault("the file can't be read, or is too short");
  const CodeObject code(file.data());
  std::set<std::string> seen;
  const auto report = [&](const Kernel& kernel, std::string_view kind, const std::string& what,
                          const std::string& why) {
    if (!why.empty() && seen.insert(std::string(kind) + why).second)
      std::printf("%s: %s: %s: %s\n", path, kernel.name.c_str(), what.c_str(), why.c_str());
  };
  for (const Kernel& kernel : code.kernels) {
    report(kernel, kernel.name, "its descriptor", kernel.refusal());
    for (const Instruction& each : kernel.program()) report(kernel, each.mnemonic(), each.text, each.refusal);
  }
  return !seen.empty();
}

}  // namespace
}  // namespace lkv::executor

int main(int count, char** paths) {
  if (count < 2) std::fprintf(stderr, "Usage: %s CODE_OBJECT...\n", paths[0]);
  bool refused = count < 2;
  for (int i = 1; i < count; ++i) {
    try {
      refused |= lkv::executor::list_refusals(paths[i]);
    } catch (const lkv::executor::Fault& fault) {
      std::printf("%s: %s\n", paths[i], fault.what());
      refused = true;
    }
  }
  return refused ? 1 : 0;
}
