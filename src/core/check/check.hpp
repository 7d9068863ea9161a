// From the C ABI's structs to the descriptions that back ends work from. Bad arguments throw Failure.
#pragma once

#include "core/backend.hpp"
#include "core/check/argument.hpp"

namespace lkv {

// What messages call a cache and its fields.
struct CacheNames {
  const char *cache, *data, *scale, *rope, *format, *latent_dim;
};
inline constexpr CacheNames kCacheNames{"cache",      "cache.data",   "cache.scale",
                                        "cache.rope", "cache.format", "cache.latent_dim"};

struct CheckedCache {
  CacheView view;
  Argument data;
  Argument scale;
  Argument rope;
};

template <class Job>
struct Checked {
  Job job;
  lkv_device device{};  // where all its tensors are
};

// A question about a call (explain, workspace_size) needs neither outputs nor a workspace.
enum class Purpose : uint8_t { kRun, kAsk };

enum class IndexResult : uint8_t { kScores, kSelection };

lkv_format_info describe_format(lkv_format number, int32_t latent_dim, int32_t rope_dim);

// These read no tensor's contents.
CheckedCache check_cache(const lkv_cache* given, const CacheNames& names = kCacheNames);
Checked<DecodeJob> check_decode(const lkv_decode_args& args, Purpose purpose);
Checked<IndexJob> check_index(const lkv_index_args& args, IndexResult result, Purpose purpose);
Checked<AppendJob> check_append(const lkv_append_args& args);
Checked<SourceRows> check_fp8_scale(const lkv_tensor& kv_tensor, const lkv_tensor& scale_tensor);
Checked<DequantizeJob> check_dequantize(const lkv_cache* given, const lkv_tensor& out_tensor);
Checked<GatherJob> check_gather(const lkv_gather_args& args);
Checked<MergeJob> check_merge(const lkv_merge_args& args);
void require_contents(const CheckedCache& cache, bool index_keys);
Argument check_workspace(void* memory, size_t bytes, lkv_device device);

// These read index arrays and scales, which must be in host memory.
void check_values(const CacheView& cache);
void check_values(const DecodeJob& job);
void check_values(const IndexJob& job);
void check_values(const AppendJob& job);
void check_values(const GatherJob& job);

// Waits for the queue, and checks copies.
void check_values_on_device(const DecodeJob& job, const Backend& backend, Queue queue);
void check_values_on_device(const IndexJob& job, const Backend& backend, Queue queue);
void check_values_on_device(const AppendJob& job, const Backend& backend, Queue queue);
void check_values_on_device(const GatherJob& job, const Backend& backend, Queue queue);

}  // namespace lkv
