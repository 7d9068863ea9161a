// The calls of the CUDA runtime that the back end makes.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "state.hpp"

namespace {

using lkv::text;
using lkv::emulator::capability;
using lkv::emulator::sm_count;

thread_local std::string last_message;

cudaError_t refuse(cudaError_t error, std::string message) {
  last_message = std::move(message);
  return error;
}

size_t shared_limit() {
  if (capability() == 80) return 163 << 10;
  return capability() == 90 || capability() / 10 == 10 ? 227 << 10 : 99 << 10;
}

struct KernelLimits {
  size_t shared_bytes = 48 << 10;
  uint32_t cluster_blocks = 8;
};

std::mutex limits_mutex;

KernelLimits& limits_of(const void* kernel) {
  static std::map<const void*, KernelLimits> limits;
  return limits[kernel];
}

lkv::emulator::Grid grid_of(const cudaLaunchConfig_t& config) {
  lkv::emulator::Grid grid{config.gridDim, config.blockDim, config.dynamicSmemBytes};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& [id, value] = config.attrs[i];
    if (id == cudaLaunchAttributeClusterDimension) grid.cluster_blocks = value.clusterDim.x;
    if (id == cudaLaunchAttributeCooperative) grid.cooperative = value.cooperative != 0;
    if (id == cudaLaunchAttributeProgrammaticStreamSerialization)
      grid.dependent = value.programmaticStreamSerializationAllowed != 0;
  }
  return grid;
}

std::string objection_to(const lkv::emulator::Grid& grid, const void* kernel) {
  const std::scoped_lock lock(limits_mutex);
  const KernelLimits& limits = limits_of(kernel);
  const auto [x, y, z] = grid.blocks;
  const uint64_t threads = uint64_t{grid.threads.x} * grid.threads.y * grid.threads.z;
  if (x == 0 || y == 0 || z == 0 || x > 0x7fffffff || y > 0xffff || z > 0xffff)
    return text("a grid of ", x, " x ", y, " x ", z);
  if (threads == 0 || threads > 1024) return text("a block of ", threads, " threads");
  if (grid.shared_bytes > limits.shared_bytes) return text(grid.shared_bytes, " bytes of shared memory");
  if (grid.cluster_blocks > limits.cluster_blocks || x % grid.cluster_blocks != 0)
    return text("clusters of ", grid.cluster_blocks, " in a grid of ", x);
  if (capability() < 90 && grid.dependent) return "an attribute that needs sm_90";
  return {};
}

}  // namespace

cudaError_t lkv::emulator::check_and_launch(const cudaLaunchConfig_t& config, const void* kernel,
                                            const std::function<void()>& call) {
  const Grid grid = grid_of(config);
  const std::string objection = objection_to(grid, kernel);
  if (!objection.empty()) return refuse(cudaErrorInvalidValue, "this kernel can't be launched with " + objection);
  std::string error = launch(grid, call);
  if (error.empty()) return cudaSuccess;
  std::fprintf(stderr, "%s\n", error.c_str());  // the C ABI cuts a long message short
  return refuse(cudaErrorLaunchFailure, std::move(error));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {0, capability()};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const std::scoped_lock lock(limits_mutex);
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    if (static_cast<size_t>(value) > shared_limit())
      return refuse(cudaErrorInvalidValue, text(value, " bytes of shared memory"));
    limits_of(kernel).shared_bytes = value;
  }
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed)
    limits_of(kernel).cluster_blocks = value != 0 ? 16 : 8;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* /*config*/) {
  const std::scoped_lock lock(limits_mutex);
  *blocks = static_cast<int>(limits_of(kernel).cluster_blocks);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* /*kernel*/, const cudaLaunchConfig_t* config) {
  *clusters = sm_count() / static_cast<int>(grid_of(*config).cluster_blocks);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return last_message.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidDevice, "invalid device ordinal");
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {"Emulated GPU", capability() / 10, capability() % 10, sm_count(),
                 1 << 20,        size_t{1} << 30,   shared_limit(),    shared_limit() + 1024};
  return cudaSetDevice(device);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext /*context*/) { return CUDA_SUCCESS; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                             uint64_t /*flags*/, cudaDriverEntryPointQueryResult* result) {
  const std::string_view name = symbol;
  *function = nullptr;
  if (name == "cuTensorMapEncodeTiled") *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(cuCtxSetCurrent);
  if (name == "cuStreamGetCaptureInfo") *function = reinterpret_cast<void*>(cuStreamGetCaptureInfo_v3);
  if (name == "cuGraphNodeGetDependencies") *function = reinterpret_cast<void*>(cuGraphNodeGetDependencies_v2);
  *result = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes) != 0) return refuse(cudaErrorMemoryAllocation, "out of memory");
  return cudaMemsetAsync(*memory, lkv::emulator::kPoison, bytes, nullptr);
}

cudaError_t cudaFree(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t /*stream*/) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
