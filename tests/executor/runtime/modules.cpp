// Loading code objects, and launching their kernels.
#include <cstdio>
#include <cstdlib>

#include "machine/launch.hpp"
#include "runtime/state.hpp"

using namespace lkv::executor;

struct ihipModuleSymbol_t {
  const Kernel* kernel;
  int device;
};

struct ihipModule_t {
  explicit ihipModule_t(const void* image) : code(image) {
    for (const Kernel& kernel : code.kernels) functions.push_back({&kernel, current_device()});
  }

  CodeObject code;
  std::vector<ihipModuleSymbol_t> functions;
};

namespace {

std::vector<u8> arguments_in(void** extra) {
  const auto has_key = [&](int place, size_t key) { return reinterpret_cast<size_t>(extra[place]) == key; };
  require(extra != nullptr && has_key(0, HIP_LAUNCH_PARAM_BUFFER_POINTER) && has_key(2, HIP_LAUNCH_PARAM_BUFFER_SIZE) &&
              has_key(4, HIP_LAUNCH_PARAM_END),
          hipErrorInvalidValue, "`extra` must give the arguments' buffer, then its size, then end");
  const auto* bytes = static_cast<const u8*>(extra[1]);
  return {bytes, bytes + *static_cast<const size_t*>(extra[3])};
}

void append_line(const char* path, const std::string& line) {
  FILE* file = std::fopen(path, "a");
  if (file == nullptr) fault("LATENTKV_EXECUTOR_COUNTS is %s, which can't be written", path);
  std::fprintf(file, "%s\n", line.c_str());
  std::fclose(file);
}

void run(const Launch& launch) {
  try {
    const char* path = std::getenv("LATENTKV_EXECUTOR_COUNTS");
    Counts counts;
    execute(launch, path != nullptr ? &counts : nullptr);
    if (path != nullptr) append_line(path, counts.json(*launch.kernel));
  } catch (const Fault& found) {
    std::fprintf(stderr, "%s\n", found.what());  // the C ABI cuts a long message short
    throw Refusal{hipErrorLaunchFailure, found.what()};
  }
}

}  // namespace

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return api_call([&] {
    require_no_capture("hipModuleLoadData");
    try {
      auto loaded = std::make_unique<ihipModule_t>(image);
      const char* target = name_of(loaded->code.target);
      require(target == device_target(), hipErrorNoBinaryForGpu,
              format("the code is for %s, and the device is %s", target, device_target().c_str()));
      *module = loaded.release();
    } catch (const Fault& found) {
      throw Refusal{hipErrorInvalidImage, found.what()};
    }
  });
}

hipError_t hipModuleUnload(hipModule_t module) {
  return api_call([&] {
    finish_all_work();
    delete module;
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return api_call([&] {
    *function = nullptr;
    for (ihipModuleSymbol_t& each : module->functions)
      if (each.kernel->name == name) *function = &each;
    require(*function != nullptr, hipErrorNotFound, format("the module has no kernel %s", name));
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                                 unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned dynamic_lds_bytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  return api_call([&] {
    require(parameters == nullptr, hipErrorInvalidValue, "the stand-in takes arguments only through `extra`");
    require(function->device == current_device() && function->device == stream_of(stream).device, hipErrorInvalidDevice,
            "the kernel and the stream must both belong to the current device");
    const char* wrong = std::getenv("LATENTKV_EXECUTOR_WRONG");
    const Launch launch{.kernel = function->kernel,
                        .blocks = {blocks_x, blocks_y, blocks_z},
                        .threads = {threads_x, threads_y, threads_z},
                        .dynamic_lds_bytes = dynamic_lds_bytes,
                        .arguments = arguments_in(extra),
                        .wrong_mnemonic = wrong != nullptr ? wrong : ""};
    const std::string objection = objection_to(launch);
    require(objection.empty(), hipErrorInvalidValue, launch.kernel->name + " can't be launched: " + objection);
    submit(stream, [launch] { run(launch); });
  });
}
