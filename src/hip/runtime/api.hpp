// The part of the HIP runtime that the back end calls. It is opened on demand, so the library builds without ROCm and
// loads where there is none. No struct crosses this boundary, and these names and numbers are the same in ROCm 6 and 7.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace lkv::hip {

using Stream = struct OpaqueStream*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using UserObject = struct OpaqueUserObject*;
using CaptureId = unsigned long long;  // NOLINT(google-runtime-int): HIP's type

enum class Status : int { kSuccess = 0, kCaptureInvalidated = 901 };
enum class Attribute : int { kL2Bytes = 19, kMajorVersion = 23, kMinorVersion = 61, kComputeUnits = 63 };
enum class CopyKind : int { kHostToDevice = 1, kDeviceToHost = 2 };
enum class CaptureMode : int { kRelaxed = 2 };
enum class CaptureStatus : int { kNone = 0, kActive = 1 };

// The keys of hipModuleLaunchKernel's `extra` list.
enum class LaunchKey : uintptr_t { kArguments = 1, kArgumentBytes = 2, kEnd = 3 };

constexpr uintptr_t kStreamPerThread = 2;  // a handle that means another stream in each thread
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kHostMemoryCoherent = 0x40000000;
constexpr unsigned kUserObjectNoDestructorSync = 1;
constexpr unsigned kGraphUserObjectMove = 1;

class Runtime {
  struct Symbol {
    void* address;

    template <class Signature>
    operator Signature*() const {
      return reinterpret_cast<Signature*>(address);
    }
  };

  struct Library {
    void* handle;
    bool was_loaded;  // by someone else
  };

  static Library open();
  [[nodiscard]] Symbol find(const char* name) const;
  [[nodiscard]] int version() const;

  Library library_ = open();

 public:
  Runtime();

  [[nodiscard]] std::string release() const;  // as in "7.1"

  // Fails if a framework has brought its own copy since this one was opened by name.
  void require_no_rival() const;

#define LKV_HIP_FUNCTION(result, name, ...) result (*const name)(__VA_ARGS__) = find(#name)
  LKV_HIP_FUNCTION(const char*, hipGetErrorString, Status);
  LKV_HIP_FUNCTION(Status, hipGetLastError);
  LKV_HIP_FUNCTION(Status, hipRuntimeGetVersion, int* version);

  LKV_HIP_FUNCTION(Status, hipGetDeviceCount, int* count);
  LKV_HIP_FUNCTION(Status, hipGetDevice, int* device);
  LKV_HIP_FUNCTION(Status, hipSetDevice, int device);
  LKV_HIP_FUNCTION(Status, hipDeviceGetAttribute, int* value, Attribute, int device);
  LKV_HIP_FUNCTION(Status, hipDeviceGetName, char* name, int room, int device);
  LKV_HIP_FUNCTION(Status, hipDeviceTotalMem, size_t* bytes, int device);

  LKV_HIP_FUNCTION(Status, hipMalloc, void** memory, size_t bytes);
  LKV_HIP_FUNCTION(Status, hipFree, void* memory);
  LKV_HIP_FUNCTION(Status, hipHostMalloc, void** memory, size_t bytes, unsigned flags);
  LKV_HIP_FUNCTION(Status, hipHostFree, void* memory);
  LKV_HIP_FUNCTION(Status, hipMemcpyAsync, void* to, const void* from, size_t bytes, CopyKind, Stream);

  LKV_HIP_FUNCTION(Status, hipStreamCreateWithFlags, Stream*, unsigned flags);
  LKV_HIP_FUNCTION(Status, hipStreamSynchronize, Stream);

  LKV_HIP_FUNCTION(Status, hipThreadExchangeStreamCaptureMode, CaptureMode*);
  LKV_HIP_FUNCTION(Status, hipStreamIsCapturing, Stream, CaptureStatus*);
  LKV_HIP_FUNCTION(Status, hipStreamGetCaptureInfo_v2, Stream, CaptureStatus*, CaptureId*, Graph*,
                   const GraphNode** last_nodes, size_t* count);
  LKV_HIP_FUNCTION(Status, hipGraphNodeGetDependencies, GraphNode, GraphNode* predecessors, size_t* count);
  LKV_HIP_FUNCTION(Status, hipUserObjectCreate, UserObject*, void* data, void (*destroy)(void*), unsigned references,
                   unsigned flags);
  LKV_HIP_FUNCTION(Status, hipGraphRetainUserObject, Graph, UserObject, unsigned references, unsigned flags);

  LKV_HIP_FUNCTION(Status, hipModuleLoadData, Module*, const void* image);
  LKV_HIP_FUNCTION(Status, hipModuleGetFunction, Function*, Module, const char* name);
  LKV_HIP_FUNCTION(Status, hipModuleLaunchKernel, Function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned dynamic_lds_bytes, Stream,
                   void** parameters, void** extra);
#undef LKV_HIP_FUNCTION
};

// Fails where there is no runtime, and tries again when next asked.
const Runtime& runtime();

[[noreturn]] void fail_with(Status status, const char* action);

// `action` completes "HIP could not ...".
inline void check(Status status, const char* action) {
  if (status != Status::kSuccess) fail_with(status, action);
}

}  // namespace lkv::hip
