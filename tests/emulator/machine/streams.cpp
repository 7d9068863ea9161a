// Streams, events, graphs and memory pools.
#include "emulator/streams.hpp"

#include <cuda_runtime.h>

#include <algorithm>

struct CUevent_st {
  std::shared_ptr<std::atomic<bool>> pending;
};

struct CUuserObject_st {
  std::shared_ptr<void> data;
};

namespace {
std::atomic<int> allocations;
}

int lkv::emulator::pooled_allocations() { return allocations; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  *id = stream != nullptr ? stream->id : 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->pending = stream != nullptr ? stream->busy : nullptr;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->pending != nullptr && *event->pending ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool capturing = stream != nullptr && stream->capturing != nullptr;
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** nodes, const CUgraphEdgeData** /*edges*/, size_t* count) {
  *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  *id = stream->capturing->id;
  *graph = stream->capturing;
  *nodes = stream->last_nodes.data();
  *count = stream->last_nodes.size();
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* /*edges*/,
                                       size_t* count) {
  if (nodes != nullptr) std::ranges::copy(node->predecessors, nodes);
  *count = node->predecessors.size();
  return CUDA_SUCCESS;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, void (*destroy)(void*), unsigned /*references*/,
                                 unsigned /*flags*/) {
  *object = new CUuserObject_st{{data, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(CUgraph graph, cudaUserObject_t object, unsigned /*count*/, unsigned /*flags*/) {
  graph->user_objects.emplace_back(object);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t /*pool*/, cudaStream_t /*stream*/) {
  ++allocations;
  return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t /*stream*/) {
  --allocations;
  return cudaFree(memory);
}
