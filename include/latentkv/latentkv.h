/* latentkv: MLA decode attention over a paged cache. This is the C ABI; docs/api.md is its manual.
 *
 * Zero every struct, set its `struct_size` to its sizeof, and fill in what you use: a zero field is always the
 * default, and later releases only add fields at the end. Every function may be called from any thread. None keeps a
 * pointer to an argument struct, and none ends the process. */
#ifndef LATENTKV_LATENTKV_H
#define LATENTKV_LATENTKV_H

#include <stddef.h>
#include <stdint.h>

#define LKV_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t lkv_status;
enum {
  LKV_OK = 0,
  LKV_ERROR_TYPE = 1,        /* a wrong dtype */
  LKV_ERROR_VALUE = 2,       /* a wrong shape, stride, device or value */
  LKV_ERROR_UNSUPPORTED = 3, /* a valid call that no kernel takes */
  LKV_ERROR_DEVICE = 4       /* the driver, the device or an allocation failed */
};

typedef int32_t lkv_dtype;
enum {
  LKV_ABSENT = 0, /* the tensor is not given */
  LKV_BFLOAT16 = 1,
  LKV_FLOAT16 = 2,
  LKV_FLOAT32 = 3,
  LKV_FLOAT8_E4M3 = 4,   /* e4m3fn */
  LKV_FLOAT8_E8M0 = 5,   /* a block scale */
  LKV_FLOAT4_E2M1X2 = 6, /* an element is one byte: two values */
  LKV_UINT8 = 7,
  LKV_INT32 = 8,
  LKV_INT64 = 9,
  LKV_FLOAT8_E4M3_FNUZ = 12, /* the fp8 of AMD's MI300 */
  /* No argument takes the rest. They let a binding pass on what it was given, so that the refusal can name it. */
  LKV_FLOAT64 = 10,
  LKV_FLOAT8_E5M2 = 11,
  LKV_BOOL = 13,
  LKV_INT8 = 14,
  LKV_INT16 = 15,
  LKV_UINT16 = 16,
  LKV_UINT32 = 17,
  LKV_UINT64 = 18
};

typedef int32_t lkv_format;
enum {
  LKV_FORMAT_INFER = 0, /* from the dtype of the cache's data */
  LKV_FORMAT_BF16 = 1,
  LKV_FORMAT_FP16 = 2,
  LKV_FORMAT_FP32 = 3,
  LKV_FORMAT_FP8 = 4,
  LKV_FORMAT_MXFP4 = 5,
  LKV_FORMAT_MXFP4_ROPE16 = 6,
  LKV_FORMAT_FP8_DS_MLA = 7,
  LKV_FORMAT_FP8_FNUZ = 8, /* as fp8, in e4m3fnuz. It is for the CPU and AMD only */
  LKV_FORMAT_FP8_DS_V4 = 9,
  LKV_FORMAT_FP8_DS_V41 = 10,
  LKV_FORMAT_NVFP4_DS_V41 = 11,
  LKV_FORMAT_NVFP4_DS_MLA = 12,
  LKV_FORMAT_MXFP4_BLOCK16 = 13,
  LKV_FORMAT_FP8_INDEX = 14, /* these two hold an indexer's keys */
  LKV_FORMAT_MXFP4_INDEX = 15
};

enum { LKV_DEVICE_CPU = 0, LKV_DEVICE_CUDA = 1, LKV_DEVICE_HIP = 2 };

typedef struct lkv_device {
  int32_t type;
  int32_t index;
} lkv_device;

enum { LKV_MAX_DIMS = 4 };

/* A view of the caller's memory. Strides count elements; the last axis is contiguous. */
typedef struct lkv_tensor {
  void* data;
  lkv_device device;
  lkv_dtype dtype;
  int32_t ndim;
  int64_t shape[LKV_MAX_DIMS];
  int64_t strides[LKV_MAX_DIMS];
} lkv_tensor;

/* A cache row is R latent values, then P rope values. docs/formats.md gives the bytes. */
typedef struct lkv_cache {
  size_t struct_size;
  lkv_tensor data;  /* [pages, page_size, row] or [tokens, row]; one more axis of size 1 is accepted */
  lkv_tensor scale; /* fp8: one float32. Else a row of block scales for each slot, where `data` lacks them */
  lkv_tensor rope;  /* the rope part, where it is a tensor of its own */
  lkv_format format;
  int32_t latent_dim; /* R; 0 means the format's own, or else 512 */
  float scale_value;  /* fp8 without a `scale` tensor; 0 means 1 */
} lkv_cache;

/* What lkv_cache_describe finds a cache to be. */
typedef struct lkv_cache_info {
  size_t struct_size;
  int64_t pages;
  int64_t page_size;
  lkv_format format;
  int32_t latent_dim;
  int32_t rope_dim;
} lkv_cache_info;

/* The tensors that hold a format: each one's dtype, and its bytes for one token. */
typedef struct lkv_format_info {
  size_t struct_size;
  const char* name;
  int64_t data_bytes;
  int64_t scale_bytes;
  int64_t rope_bytes;
  lkv_dtype data_dtype;
  lkv_dtype scale_dtype; /* LKV_ABSENT: no such tensor. LKV_FLOAT32: one scale for the whole cache */
  lkv_dtype rope_dtype;  /* LKV_ABSENT: the rope part lies in `data` */
  int32_t latent_dim;    /* the widths that those sizes are for */
  int32_t rope_dim;
  int32_t has_fixed_widths; /* it takes no others */
  int32_t holds_index_keys;
} lkv_format_info;

enum {
  LKV_NOT_CAUSAL = 1,       /* every query token sees the whole request */
  LKV_BATCH_INVARIANT = 2,  /* a request's bits depend on that request alone */
  LKV_VALIDATE = 4,         /* on a GPU: wait for the stream, and refuse bad values as the CPU does */
  LKV_NO_SATURATION = 8,    /* append: a row that fp8's scale would clip or flush is refused, or on a GPU becomes NaN */
  LKV_POSITIONS = 16,       /* select: give places in the request, not slots */
  LKV_LSE_WITHOUT_SINK = 32 /* the sink scales `out` but stays out of `lse`, as in FlashMLA. It may then be +inf */
};

/* One decode call. Address the cache with block_table and seq_lens; with kv_indptr, and optionally kv_indices and
 * seq_lens; or, for sparse attention, with indices alone. */
typedef struct lkv_decode_args {
  size_t struct_size;
  const lkv_cache* cache;
  lkv_tensor q;           /* [batch, q_len, heads, R + P] or [tokens, heads, R + P]; R last where q_rope is given */
  lkv_tensor q_rope;      /* q's shape with P last */
  lkv_tensor q_scale;     /* one float32, for an fp8 q */
  lkv_tensor out;         /* q's shape with R last; q's dtype, or bfloat16 for an fp8 q */
  lkv_tensor lse;         /* optional: float32, q's shape without the last axis; natural log */
  lkv_tensor block_table; /* [batch, pages a request] */
  lkv_tensor seq_lens;    /* [batch], in tokens */
  lkv_tensor kv_indptr;   /* [batch + 1], in pages */
  lkv_tensor kv_indices;  /* [entries] */
  lkv_tensor indices;     /* [batch, q_len, topk] or [tokens, topk]: slots; negative ones are skipped */
  lkv_tensor qo_indptr;   /* [batch + 1], for a q of [tokens, heads, ...] */
  lkv_tensor visible;     /* [batch, q_len] or [tokens]: how many rows each query token sees */
  lkv_tensor sink;        /* float32 [heads]: one more score, whose value is zero */
  void* workspace;        /* prepared by lkv_workspace_init; NULL: the library lends one */
  size_t workspace_bytes;
  void* stream;        /* a cudaStream_t or hipStream_t */
  int64_t max_q_len;   /* the longest query in qo_indptr, to choose a kernel by; 0: unknown */
  float sm_scale;      /* taken as given: it has no default */
  float q_scale_value; /* for an fp8 q without a `q_scale` tensor */
  uint32_t flags;
  uint32_t reserved;  /* never read: it was padding in the first release */
  int64_t window;     /* each query token sees at most its last so many rows; 0: all */
  lkv_tensor lengths; /* indices' shape without the last axis: only that prefix of each list counts */
  /* With `indices`: a second cache of the same widths under the same softmax, with lists of its own. */
  const lkv_cache* extra_cache;
  lkv_tensor extra_indices;
  lkv_tensor extra_lengths;
} lkv_decode_args;

/* One call of a sparse model's indexer. Address the keys as a dense decode call addresses its cache. */
typedef struct lkv_index_args {
  size_t struct_size;
  const lkv_cache* cache; /* the keys, in an index format */
  lkv_tensor q;           /* [batch, q_len, heads, 128] or [tokens, heads, 128]; bfloat16 or e4m3 */
  lkv_tensor weights;     /* float32, q's shape without the last axis. An fp8 q's scale is folded in */
  lkv_tensor block_table;
  lkv_tensor seq_lens;
  lkv_tensor kv_indptr;
  lkv_tensor kv_indices;
  lkv_tensor qo_indptr;
  lkv_tensor visible;
  lkv_tensor scores; /* lkv_index_scores writes it: float32 [batch, q_len, keys] or [tokens, keys] */
  lkv_tensor chosen; /* lkv_select writes it: int32 [batch, q_len, topk] or [tokens, topk] */
  lkv_tensor counts; /* lkv_select writes it, if given: int32, chosen's shape without the last axis */
  void* workspace;   /* as for lkv_decode */
  size_t workspace_bytes;
  void* stream;
  int64_t max_q_len;
  uint64_t flags; /* LKV_NOT_CAUSAL, LKV_VALIDATE, LKV_POSITIONS */
} lkv_index_args;

/* Quantizes rows and scatters them into a cache. */
typedef struct lkv_append_args {
  size_t struct_size;
  const lkv_cache* cache;
  lkv_tensor kv;      /* [tokens, R + P] or [pages, page_size, R + P]; R last where kv_rope is given */
  lkv_tensor kv_rope; /* kv's shape with P last */
  lkv_tensor slots;   /* [tokens]; negative ones are skipped. Absent: row i goes to slot i */
  void* stream;
  uint64_t flags; /* LKV_VALIDATE, LKV_NO_SATURATION. The second is implied where an fp8 cache has no scale */
} lkv_append_args;

/* Reads the rows of some slots. */
typedef struct lkv_gather_args {
  size_t struct_size;
  const lkv_cache* cache;
  lkv_tensor slots; /* [rows]; a negative one gives zeros */
  lkv_tensor out;   /* [rows, R + P], in bfloat16, float16 or float32 */
  void* stream;
  uint64_t flags; /* LKV_VALIDATE */
} lkv_gather_args;

/* Merges partial results over disjoint tokens. */
typedef struct lkv_merge_args {
  size_t struct_size;
  const lkv_tensor* outs; /* `count` tensors of one shape and dtype, [..., R] */
  const lkv_tensor* lses; /* `count` float32 tensors, [...] */
  int64_t count;
  lkv_tensor out;
  lkv_tensor lse; /* optional */
  void* stream;
} lkv_merge_args;

LKV_API const char* lkv_version(void);

/* The message of this thread's last failed call. It stays valid until the thread's next failure. */
LKV_API const char* lkv_last_error(void);

/* The devices, instruction sets and kernels of this build on this machine, as JSON. Like lkv_explain's, the text stays
 * valid until this thread asks again. */
LKV_API lkv_status lkv_describe_system(const char** json);

/* How many threads a CPU call uses. Setting 0 follows OpenMP again. */
LKV_API lkv_status lkv_set_threads(int32_t threads);
LKV_API int32_t lkv_threads(void);

/* The formats are 1 to lkv_format_count(). A latent_dim of 0 asks for a format's own widths, or else 512 + rope_dim. */
LKV_API int32_t lkv_format_count(void);
LKV_API lkv_status lkv_format_describe(lkv_format format, int32_t latent_dim, int32_t rope_dim, lkv_format_info* info);

LKV_API lkv_status lkv_cache_describe(const lkv_cache* cache, lkv_cache_info* info);

LKV_API lkv_status lkv_decode(const lkv_decode_args* args);

/* These two need neither `out`, `lse` nor a workspace, and read no tensor's contents. */
LKV_API lkv_status lkv_explain(const lkv_decode_args* args, const char** kernel, const char** reason);
LKV_API lkv_status lkv_workspace_size(const lkv_decode_args* args, size_t* bytes);

/* Zeroes a workspace's counters, in stream order. Once is enough: every call leaves them ready for the next. */
LKV_API lkv_status lkv_workspace_init(void* workspace, size_t bytes, lkv_device device, void* stream);

/* The same for memory that has just been allocated, and it waits: the workspace is then ready on any stream. */
LKV_API lkv_status lkv_workspace_prepare(void* workspace, size_t bytes, lkv_device device, void* stream);

/* A graph owns the workspaces that the library lends its calls. Graphs that never run at the same time, such as those
 * of one PyTorch memory pool, may share them: `query` is asked once for each capture, and returns the same number for
 * all such graphs, or 0 for a graph that shares with none. It holds for the whole process; NULL removes it. */
typedef uint64_t (*lkv_graph_pool_query)(lkv_device device, void* capturing_stream);
LKV_API void lkv_set_graph_pool_query(lkv_graph_pool_query query);

/* Memory for callers without an allocator of their own. */
LKV_API lkv_status lkv_allocate(lkv_device device, size_t bytes, void** memory);
LKV_API lkv_status lkv_free(lkv_device device, void* memory);
LKV_API lkv_status lkv_synchronize(lkv_device device, void* stream);

LKV_API lkv_status lkv_append(const lkv_append_args* args);

/* Writes into `scale`, one float32, an fp8 scale for kv that leaves room for larger values; docs/formats.md has the
 * rule. Append with LKV_NO_SATURATION, so that a value past that room is not clipped. */
LKV_API lkv_status lkv_fp8_scale(const lkv_tensor* kv, const lkv_tensor* scale, void* stream);

/* The same for fp8_fnuz. */
LKV_API lkv_status lkv_fp8_fnuz_scale(const lkv_tensor* kv, const lkv_tensor* scale, void* stream);

/* `out` is float32 [pages, page_size, R + P]. */
LKV_API lkv_status lkv_dequantize(const lkv_cache* cache, const lkv_tensor* out, void* stream);

LKV_API lkv_status lkv_gather(const lkv_gather_args* args);

LKV_API lkv_status lkv_merge(const lkv_merge_args* args);

/* For each query token and each key that it sees: the sum over heads of weight * max(0, q . key). */
LKV_API lkv_status lkv_index_scores(const lkv_index_args* args);

/* Each query token's best keys by that score, in the order of their positions, padded with -1. */
LKV_API lkv_status lkv_select(const lkv_index_args* args);

/* For lkv_select if `chosen` is given, else for lkv_index_scores. It reads no tensor's contents. */
LKV_API lkv_status lkv_index_workspace_size(const lkv_index_args* args, size_t* bytes);

#ifdef __cplusplus
}
#endif

#endif
