// The functions that python/latentkv calls: tensors in, C ABI out. tvm-ffi releases the GIL around each.
// Each takes the fields of its class in _arguments.py, then optionally a stream and whether to wait for it.
#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/error.hpp"
#include "python/packed_call.hpp"

namespace lkv::python {
namespace {

template <class Struct>
Struct blank() {
  Struct fields{};
  fields.struct_size = sizeof fields;
  return fields;
}

void read_cache_tensors(PackedCall& call, lkv_cache& cache) {
  call.read("cache.data", cache.data);
  call.scale("cache.scale", cache.scale, cache.scale_value);
  call.read("cache.rope", cache.rope);
}

void read_cache_numbers(PackedCall& call, lkv_cache& cache) {
  cache.format = call.small_integer("cache.format");
  cache.latent_dim = call.small_integer("cache.latent_dim");
  // The C ABI would take a zero for its default.
  if (cache.latent_dim == 0) fail(LKV_ERROR_VALUE, "cache.latent_dim is 0; it must be a positive multiple of 32");
}

template <class Launch>
void run_on_stream(PackedCall& call, lkv_device device, const Launch& launch) {
  void* stream = call.stream(device);
  check(launch(stream));
  if (!call.done() && call.integer("wait") != 0) check(lkv_synchronize(device, stream));
}

template <class Args>
void use_workspace(const lkv_tensor& workspace, Args& args) {
  if (workspace.dtype == LKV_ABSENT) return;
  const lkv_device needed = args.cache->data.device;
  if (workspace.device.type != needed.type || workspace.device.index != needed.index) {
    fail(LKV_ERROR_VALUE, "workspace is on ", device_name(workspace.device), " but cache.data is on ",
         device_name(needed), "; all tensors of a call must be on one device");
  }
  if (workspace.dtype != LKV_UINT8 || workspace.ndim != 1 || (workspace.shape[0] > 1 && workspace.strides[0] != 1)) {
    fail(LKV_ERROR_VALUE, "workspace is not contiguous bytes; it must be the data of a Workspace");
  }
  // An empty tensor may have no address, which the C ABI would take for "use your own".
  alignas(64) static char nothing;
  args.workspace_bytes = workspace.shape[0];
  args.workspace = args.workspace_bytes == 0 ? &nothing : workspace.data;
}

// Not copyable, since `args` points at the caches.
struct DecodeCall {
  lkv_decode_args args = blank<lkv_decode_args>();
  lkv_cache cache = blank<lkv_cache>();
  lkv_cache extra_cache = blank<lkv_cache>();

  explicit DecodeCall(PackedCall& call) {
    call.read("q", args.q);
    call.read("q_rope", args.q_rope);
    call.read("out", args.out);
    call.read("lse", args.lse);
    const lkv_tensor workspace = call.tensor("workspace");
    read_cache_tensors(call, cache);
    args.cache = &cache;
    call.scale("q_scale", args.q_scale, args.q_scale_value);
    call.read("block_table", args.block_table);
    call.read("seq_lens", args.seq_lens);
    call.read("kv_indptr", args.kv_indptr);
    call.read("kv_indices", args.kv_indices);
    call.read("indices", args.indices);
    call.read("qo_indptr", args.qo_indptr);
    call.read("visible", args.visible);
    call.read("sink", args.sink);
    use_workspace(workspace, args);
    read_cache_numbers(call, cache);
    args.sm_scale = call.number("sm_scale");
    args.max_q_len = call.integer("max_q_len");
    args.flags = call.small_integer("flags");
    args.window = call.integer("window");
    call.read("lengths", args.lengths);
    call.read("extra_data", extra_cache.data);
    call.scale("extra_scale", extra_cache.scale, extra_cache.scale_value);
    call.read("extra_rope", extra_cache.rope);
    extra_cache.format = call.small_integer("extra_format");
    extra_cache.latent_dim = call.small_integer("extra_latent_dim");
    call.read("extra_indices", args.extra_indices);
    call.read("extra_lengths", args.extra_lengths);
    if (extra_cache.data.dtype != LKV_ABSENT) args.extra_cache = &extra_cache;
  }
  DecodeCall(const DecodeCall&) = delete;
  DecodeCall& operator=(const DecodeCall&) = delete;
};

struct IndexCall {
  lkv_index_args args = blank<lkv_index_args>();
  lkv_cache keys = blank<lkv_cache>();

  explicit IndexCall(PackedCall& call) {
    call.read("q", args.q);
    call.read("weights", args.weights);
    call.read("scores", args.scores);
    call.read("chosen", args.chosen);
    call.read("counts", args.counts);
    const lkv_tensor workspace = call.tensor("workspace");
    read_cache_tensors(call, keys);
    read_cache_numbers(call, keys);
    args.cache = &keys;
    call.read("block_table", args.block_table);
    call.read("seq_lens", args.seq_lens);
    call.read("kv_indptr", args.kv_indptr);
    call.read("kv_indices", args.kv_indices);
    call.read("qo_indptr", args.qo_indptr);
    call.read("visible", args.visible);
    use_workspace(workspace, args);
    args.max_q_len = call.integer("max_q_len");
    args.flags = call.small_integer("flags");
  }
  IndexCall(const IndexCall&) = delete;
  IndexCall& operator=(const IndexCall&) = delete;
};

void decode(PackedCall& call) {
  DecodeCall decode(call);
  run_on_stream(call, decode.cache.data.device, [&](void* stream) {
    decode.args.stream = stream;
    return lkv_decode(&decode.args);
  });
}

void explain(PackedCall& call) {
  const DecodeCall decode(call);
  call.end_of_arguments();
  const char* kernel = nullptr;
  const char* reason = nullptr;
  check(lkv_explain(&decode.args, &kernel, &reason));
  call.give(text(kernel, '\n', reason));
}

void workspace_size(PackedCall& call) {
  const DecodeCall decode(call);
  call.end_of_arguments();
  size_t bytes = 0;
  check(lkv_workspace_size(&decode.args, &bytes));
  call.give(static_cast<int64_t>(bytes));
}

void index(PackedCall& call) {
  IndexCall index(call);
  const auto run = index.args.chosen.dtype == LKV_ABSENT ? lkv_index_scores : lkv_select;
  run_on_stream(call, index.keys.data.device, [&](void* stream) {
    index.args.stream = stream;
    return run(&index.args);
  });
}

void index_workspace_size(PackedCall& call) {
  const IndexCall index(call);
  call.end_of_arguments();
  size_t bytes = 0;
  check(lkv_index_workspace_size(&index.args, &bytes));
  call.give(static_cast<int64_t>(bytes));
}

void workspace_prepare(PackedCall& call) {
  const lkv_tensor memory = call.tensor("workspace");
  run_on_stream(call, memory.device, [&](void* stream) {
    return lkv_workspace_prepare(memory.data, memory.shape[0], memory.device, stream);
  });
}

void format_names(PackedCall& call) {
  std::string names;
  for (lkv_format format = 1; format <= lkv_format_count(); ++format) {
    auto info = blank<lkv_format_info>();
    check(lkv_format_describe(format, 0, 0, &info));
    names += text(info.name, ' ');
  }
  call.give(names);
}

void format_describe(PackedCall& call) {
  const lkv_format format = call.small_integer("format");
  const int32_t latent_dim = call.small_integer("latent_dim");
  auto info = blank<lkv_format_info>();
  check(lkv_format_describe(format, latent_dim, call.small_integer("rope_dim"), &info));
  call.give_bytes({reinterpret_cast<const char*>(&info), sizeof info});
}

void cache_describe(PackedCall& call) {
  auto cache = blank<lkv_cache>();
  read_cache_tensors(call, cache);
  read_cache_numbers(call, cache);
  call.end_of_arguments();
  auto info = blank<lkv_cache_info>();
  check(lkv_cache_describe(&cache, &info));
  call.give_bytes({reinterpret_cast<const char*>(&info), sizeof info});
}

void append(PackedCall& call) {
  auto args = blank<lkv_append_args>();
  call.read("kv", args.kv);
  call.read("kv_rope", args.kv_rope);
  call.read("slots", args.slots);
  auto cache = blank<lkv_cache>();
  call.read("cache.data", cache.data);
  call.read("block_scales", cache.scale);
  call.scale("cache.scale", cache.scale, cache.scale_value);
  call.read("cache.rope", cache.rope);
  read_cache_numbers(call, cache);
  args.cache = &cache;
  args.flags = call.small_integer("flags");
  run_on_stream(call, cache.data.device, [&](void* stream) {
    args.stream = stream;
    return lkv_append(&args);
  });
}

void fp8_scale(PackedCall& call) {
  const lkv_tensor kv = call.tensor("kv");
  const lkv_tensor scale = call.tensor("scale");
  const auto choose = call.small_integer("format") == LKV_FORMAT_FP8_FNUZ ? lkv_fp8_fnuz_scale : lkv_fp8_scale;
  run_on_stream(call, kv.device, [&](void* stream) { return choose(&kv, &scale, stream); });
}

void dequantize(PackedCall& call) {
  auto cache = blank<lkv_cache>();
  read_cache_tensors(call, cache);
  const lkv_tensor out = call.tensor("out");
  read_cache_numbers(call, cache);
  run_on_stream(call, out.device, [&](void* stream) { return lkv_dequantize(&cache, &out, stream); });
}

void gather(PackedCall& call) {
  auto cache = blank<lkv_cache>();
  read_cache_tensors(call, cache);
  read_cache_numbers(call, cache);
  auto args = blank<lkv_gather_args>();
  args.cache = &cache;
  call.read("slots", args.slots);
  call.read("out", args.out);
  args.flags = call.small_integer("flags");
  run_on_stream(call, cache.data.device, [&](void* stream) {
    args.stream = stream;
    return lkv_gather(&args);
  });
}

void merge(PackedCall& call) {
  auto args = blank<lkv_merge_args>();
  const std::vector<lkv_tensor> outs = call.tensors("outs");
  const std::vector<lkv_tensor> lses = call.tensors("lses");
  args.count = static_cast<int64_t>(std::min(outs.size(), lses.size()));
  args.outs = outs.data();
  args.lses = lses.data();
  call.read("out", args.out);
  call.read("lse", args.lse);
  run_on_stream(call, args.out.device, [&](void* stream) {
    args.stream = stream;
    return lkv_merge(&args);
  });
}

// The function is given a device's index and a stream. If it raises, the graph shares with none.
void set_graph_pool_query(PackedCall& call) {
  static TVMFFIObjectHandle query = nullptr;
  query = call.function("query");
  lkv_set_graph_pool_query([](lkv_device device, void* stream) -> uint64_t {
    std::array<TVMFFIAny, 2> arguments{};
    arguments[0].type_index = arguments[1].type_index = kTVMFFIInt;
    arguments[0].v_int64 = device.index;
    arguments[1].v_int64 = reinterpret_cast<intptr_t>(stream);
    TVMFFIAny pool{};
    if (TVMFFIFunctionCall(query, arguments.data(), arguments.size(), &pool) == 0) return pool.v_int64;
    TVMFFIObjectHandle error = nullptr;
    TVMFFIErrorMoveFromRaised(&error);
    TVMFFIObjectDecRef(error);
    return 0;
  });
}

void describe_system(PackedCall& call) {
  const char* json = nullptr;
  check(lkv_describe_system(&json));
  call.give(json);
}

void set_threads(PackedCall& call) { check(lkv_set_threads(call.small_integer("threads"))); }

void threads(PackedCall& call) { call.give(lkv_threads()); }

}  // namespace
}  // namespace lkv::python

// tvm-ffi finds a module's functions by this prefix.
#define LKV_EXPORT(name)                                                                                         \
  extern "C" LKV_API int __tvm_ffi_##name(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) { \
    return lkv::python::serve(lkv::python::name, arguments, count, result);                                      \
  }

// For one that takes arrays. Python compares its parameters with its own list of them.
#define LKV_EXPORT_WITH_PARAMETERS(name)                                                          \
  LKV_EXPORT(name)                                                                                \
  namespace lkv::python {                                                                         \
  static void name##_parameters(PackedCall& call) { call.give(PackedCall::parameters_of(name)); } \
  }                                                                                               \
  LKV_EXPORT(name##_parameters)

LKV_EXPORT_WITH_PARAMETERS(decode)
LKV_EXPORT_WITH_PARAMETERS(explain)
LKV_EXPORT_WITH_PARAMETERS(workspace_size)
LKV_EXPORT_WITH_PARAMETERS(workspace_prepare)
LKV_EXPORT_WITH_PARAMETERS(cache_describe)
LKV_EXPORT_WITH_PARAMETERS(append)
LKV_EXPORT_WITH_PARAMETERS(fp8_scale)
LKV_EXPORT_WITH_PARAMETERS(dequantize)
LKV_EXPORT_WITH_PARAMETERS(gather)
LKV_EXPORT_WITH_PARAMETERS(merge)
LKV_EXPORT_WITH_PARAMETERS(index)
LKV_EXPORT_WITH_PARAMETERS(index_workspace_size)
LKV_EXPORT(set_graph_pool_query)
LKV_EXPORT(format_names)
LKV_EXPORT(format_describe)
LKV_EXPORT(describe_system)
LKV_EXPORT(set_threads)
LKV_EXPORT(threads)
