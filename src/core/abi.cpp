// The C ABI: each function checks its arguments, hands the work to a back end, and turns a failure into a status.
#include <algorithm>
#include <array>
#include <cstddef>
#include <new>
#include <string>
#include <string_view>

#include "core/check/check.hpp"
#include "latentkv/latentkv.h"

namespace lkv {
namespace {

constexpr int32_t kMaxThreads = 4096;

// Of fixed size, so that recording a failure can't fail.
thread_local std::array<char, 1024> last_error{};

lkv_status record(lkv_status status, std::string_view message) noexcept {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

template <class Body>
lkv_status guarded(const Body& body) noexcept {
  try {
    body();
    return LKV_OK;
  } catch (const Failure& failure) {
    return record(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return record(LKV_ERROR_DEVICE, "out of host memory");
  } catch (const std::exception& error) {
    return record(LKV_ERROR_DEVICE, error.what());
  }
}

// Null where this build lacks it.
const Backend* backend_of(const DeviceKind& kind) {
  if (kind.type == LKV_DEVICE_CPU) return &cpu::backend();
#ifdef LATENTKV_WITH_CUDA
  if (kind.type == LKV_DEVICE_CUDA) return &cuda::backend();
#endif
#ifdef LATENTKV_WITH_HIP
  if (kind.type == LKV_DEVICE_HIP) return &hip::backend();
#endif
  return nullptr;
}

const Backend& backend_for(lkv_device device) {
  check_device({"the memory"}, device);
  const DeviceKind& kind = serving_kind(device);
  const Backend* backend = backend_of(kind);
  if (backend == nullptr) {
    fail(LKV_ERROR_DEVICE, "the call is on ", device_name(device), ", but this build has no ", kind.name,
         " back end; build it with its compiler on PATH");
  }
  return *backend;
}

std::string describe_system() {
  std::string json = R"({"version": ")" LATENTKV_VERSION R"(", "commit": ")" LATENTKV_COMMIT "\"";
  for (const DeviceKind& kind : kDeviceKinds) {
    const Backend* backend = backend_of(kind);
    json += text(R"(, ")", kind.prefix, R"(": )", backend != nullptr ? backend->describe() : "null");
  }
  return json + "}";
}

// Values in the host's memory are always checked. Those on a GPU are copied and checked only under LKV_VALIDATE.
template <class Job>
void check_values_if_due(const Job& job, lkv_device device, void* stream, uint64_t flags) {
  if (!serving_kind(device).is_gpu) {
    check_values(job);
  } else if ((flags & LKV_VALIDATE) != 0) {
    check_values_on_device(job, backend_for(device), {device.index, stream});
  }
}

// No back end sees a call without a row to write.
bool is_empty(const Problem& problem) { return problem.q_tokens == 0 || problem.heads == 0; }

// For the calls that take a workspace. `launch` is the back end's method for the job.
template <class Job, class Args>
void run(const Checked<Job>& checked, const Args& args, void (Backend::*launch)(const Job&, Workspace, Queue) const) {
  const auto& [job, device] = checked;
  const Backend& backend = backend_for(device);
  const Queue queue{device.index, args.stream};
  if (args.workspace != nullptr && !is_empty(job.problem)) {
    const size_t needed = backend.workspace_size(job, queue);
    if (args.workspace_bytes < needed) {
      fail(LKV_ERROR_VALUE, "workspace has ", args.workspace_bytes, " bytes; this call needs ", needed);
    }
  }
  check_values_if_due(job, device, args.stream, args.flags);
  if (!is_empty(job.problem)) (backend.*launch)(job, {args.workspace, args.workspace_bytes}, queue);
}

lkv_decode_args completed(const lkv_decode_args* args) {
  return checked_copy("args", args, offsetof(lkv_decode_args, window));
}

void decode(const lkv_decode_args& args) { run(check_decode(args, Purpose::kRun), args, &Backend::decode); }

void run_indexer(const lkv_index_args& args, IndexResult result) {
  run(check_index(args, result, Purpose::kRun), args, &Backend::index);
}

// Without max_q_len a call's kernel follows its mean query length, which a smaller batch can raise.
template <class Job>
size_t largest_workspace(Checked<Job> checked, int64_t max_q_len, void* stream) {
  Problem& problem = checked.job.problem;
  if (problem.qo_indptr && max_q_len == 0) problem.q_len = problem.q_tokens;
  return is_empty(problem) ? 0
                           : backend_for(checked.device).workspace_size(checked.job, {checked.device.index, stream});
}

void choose_scale(Codec codec, const lkv_tensor* kv, const lkv_tensor* scale, void* stream) {
  const auto [rows, device] = check_fp8_scale(checked_pointer("kv", kv), checked_pointer("scale", scale));
  backend_for(device).fp8_scale(rows, codec, static_cast<float*>(scale->data), {device.index, stream});
}

}  // namespace
}  // namespace lkv

using namespace lkv;

const char* lkv_version(void) { return LATENTKV_VERSION; }

const char* lkv_last_error(void) { return last_error.data(); }

lkv_status lkv_describe_system(const char** json) {
  return guarded([&] {
    thread_local std::string description;
    const char*& result = checked_pointer("json", json);
    description = describe_system();
    result = description.c_str();
  });
}

lkv_status lkv_set_threads(int32_t threads) {
  return guarded([&] {
    if (threads < 0 || threads > kMaxThreads) {
      fail(LKV_ERROR_VALUE, "threads is ", threads, "; it must be 1 to ", kMaxThreads, ", or 0 to follow OpenMP");
    }
    cpu::set_threads(threads);
  });
}

int32_t lkv_threads(void) { return cpu::threads(); }

int32_t lkv_format_count(void) { return static_cast<int32_t>(kFormats.size()); }

lkv_status lkv_format_describe(lkv_format format, int32_t latent_dim, int32_t rope_dim, lkv_format_info* info) {
  return guarded([&] {
    const size_t struct_size = checked_struct("info", info).struct_size;
    *info = describe_format(format, latent_dim, rope_dim);
    info->struct_size = struct_size;
  });
}

lkv_status lkv_cache_describe(const lkv_cache* cache, lkv_cache_info* info) {
  return guarded([&] {
    checked_struct("info", info);
    const CheckedCache checked = check_cache(cache);
    const CacheView& view = checked.view;
    if (!serving_kind(checked.data.device()).is_gpu) check_values(view);
    *info = {info->struct_size, view.pages,   view.page_size, static_cast<lkv_format>(view.format),
             view.latent_dim,   view.rope_dim};
  });
}

lkv_status lkv_decode(const lkv_decode_args* args) {
  return guarded([&] { decode(completed(args)); });
}

lkv_status lkv_explain(const lkv_decode_args* args, const char** kernel, const char** reason) {
  return guarded([&] {
    thread_local KernelChoice choice;
    const char*& kernel_result = checked_pointer("kernel", kernel);
    const char*& reason_result = checked_pointer("reason", reason);
    const auto [job, device] = check_decode(completed(args), Purpose::kAsk);
    choice = is_empty(job.problem) ? KernelChoice{"none", "the call has no query rows"}
                                   : backend_for(device).explain(job, {device.index, args->stream});
    kernel_result = choice.kernel.c_str();
    reason_result = choice.reason.c_str();
  });
}

lkv_status lkv_workspace_size(const lkv_decode_args* args, size_t* bytes) {
  return guarded([&] {
    size_t& result = checked_pointer("bytes", bytes);
    const lkv_decode_args complete = completed(args);
    result = largest_workspace(check_decode(complete, Purpose::kAsk), complete.max_q_len, complete.stream);
  });
}

lkv_status lkv_workspace_init(void* workspace, size_t bytes, lkv_device device, void* stream) {
  return guarded([&] {
    check_workspace(workspace, bytes, device);
    if (bytes != 0) backend_for(device).init_workspace({workspace, bytes}, {device.index, stream});
  });
}

lkv_status lkv_workspace_prepare(void* workspace, size_t bytes, lkv_device device, void* stream) {
  return guarded([&] {
    check_workspace(workspace, bytes, device);
    if (bytes != 0) backend_for(device).prepare_workspace({workspace, bytes}, {device.index, stream});
  });
}

void lkv_set_graph_pool_query(lkv_graph_pool_query query) { graph_pool_query = query; }

lkv_status lkv_allocate(lkv_device device, size_t bytes, void** memory) {
  return guarded([&] {
    void*& result = checked_pointer("memory", memory);
    if (bytes > kMaxElements) fail(LKV_ERROR_VALUE, "bytes is ", bytes, "; it may be at most ", kMaxElements);
    result = backend_for(device).allocate(std::max<size_t>(bytes, 1), device.index);
  });
}

lkv_status lkv_free(lkv_device device, void* memory) {
  return guarded([&] {
    if (memory != nullptr) backend_for(device).free(memory, device.index);
  });
}

lkv_status lkv_synchronize(lkv_device device, void* stream) {
  return guarded([&] { backend_for(device).synchronize({device.index, stream}); });
}

lkv_status lkv_append(const lkv_append_args* args) {
  return guarded([&] {
    const lkv_append_args complete = checked_copy("args", args, offsetof(lkv_append_args, flags));
    const auto [job, device] = check_append(complete);
    check_values_if_due(job, device, complete.stream, complete.flags);
    if (job.rows.count != 0) backend_for(device).append(job, {device.index, complete.stream});
  });
}

lkv_status lkv_fp8_scale(const lkv_tensor* kv, const lkv_tensor* scale, void* stream) {
  return guarded([&] { choose_scale(Codec::kE4m3, kv, scale, stream); });
}

lkv_status lkv_fp8_fnuz_scale(const lkv_tensor* kv, const lkv_tensor* scale, void* stream) {
  return guarded([&] { choose_scale(Codec::kFnuz, kv, scale, stream); });
}

lkv_status lkv_dequantize(const lkv_cache* cache, const lkv_tensor* out, void* stream) {
  return guarded([&] {
    const auto [job, device] = check_dequantize(cache, checked_pointer("out", out));
    if (!serving_kind(device).is_gpu) check_values(job.cache);
    if (job.cache.pages != 0) backend_for(device).dequantize(job, {device.index, stream});
  });
}

lkv_status lkv_gather(const lkv_gather_args* args) {
  return guarded([&] {
    const auto [job, device] = check_gather(checked_struct("args", args));
    check_values_if_due(job, device, args->stream, args->flags);
    if (job.count != 0) backend_for(device).gather(job, {device.index, args->stream});
  });
}

lkv_status lkv_index_scores(const lkv_index_args* args) {
  return guarded([&] { run_indexer(checked_struct("args", args), IndexResult::kScores); });
}

lkv_status lkv_select(const lkv_index_args* args) {
  return guarded([&] { run_indexer(checked_struct("args", args), IndexResult::kSelection); });
}

lkv_status lkv_index_workspace_size(const lkv_index_args* args, size_t* bytes) {
  return guarded([&] {
    size_t& result = checked_pointer("bytes", bytes);
    const bool selects = checked_struct("args", args).chosen.dtype != LKV_ABSENT;
    const IndexResult wanted = selects ? IndexResult::kSelection : IndexResult::kScores;
    result = largest_workspace(check_index(*args, wanted, Purpose::kAsk), args->max_q_len, args->stream);
  });
}

lkv_status lkv_merge(const lkv_merge_args* args) {
  return guarded([&] {
    const auto [job, device] = check_merge(checked_struct("args", args));
    if (job.requests * job.tokens * job.heads != 0) backend_for(device).merge(job, {device.index, args->stream});
  });
}
