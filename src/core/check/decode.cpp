// Turns a decode call's arguments, and its way of addressing the cache, into a Problem.
#include <cmath>

#include "core/check/check.hpp"

namespace lkv {
namespace {

constexpr DtypeSet kQueryTypes{LKV_BFLOAT16, LKV_FLOAT16, LKV_FLOAT32, LKV_FLOAT8_E4M3, LKV_FLOAT8_E4M3_FNUZ};

void refuse_both(const Argument& one, const Argument& other) {
  if (one && other) fail(LKV_ERROR_VALUE, one.name(), " and ", other.name(), " are both given; at most one may be");
}

class DecodeCheck {
 public:
  explicit DecodeCheck(const lkv_decode_args& args)
      : args_(args),
        cache_(check_cache(args.cache)),
        q_({"q"}, args.q, kQueryTypes),
        q_rope_({"q_rope"}, args.q_rope, q_ ? DtypeSet{q_.dtype()} : kQueryTypes),
        q_scale_({"q_scale"}, args.q_scale, kFloat32),
        block_table_({"block_table"}, args.block_table, kIntegers),
        seq_lens_({"seq_lens"}, args.seq_lens, kIntegers),
        kv_indptr_({"kv_indptr"}, args.kv_indptr, kIntegers),
        kv_indices_({"kv_indices"}, args.kv_indices, kIntegers),
        indices_({"indices"}, args.indices, kIntegers),
        qo_indptr_({"qo_indptr"}, args.qo_indptr, kIntegers),
        visible_({"visible"}, args.visible, kIntegers),
        sink_({"sink"}, args.sink, kFloat32) {}

  Checked<Problem> run(Purpose purpose) {
    problem_.cache = cache_.view;
    q_.require_given();
    cache_.data.require_beside({&q_, &q_rope_, &q_scale_, &block_table_, &seq_lens_, &kv_indptr_, &kv_indices_,
                                &indices_, &qo_indptr_, &visible_, &sink_});
    check_query_type();
    check_query_rows();
    count_queries();
    check_addressing();
    check_options();
    check_outputs(purpose);
    return {problem_, cache_.data.device()};
  }

 private:
  [[nodiscard]] bool q_is_batched() const { return q_.ndim() == 4; }

  // For q, and the tensors that have its first axes.
  [[nodiscard]] HeadRows rows_of(const Argument& tensor) const {
    HeadRows rows = tensor.head_rows(q_.ndim() - 1);
    if (!q_is_batched()) rows.request_stride = qo_indptr_ ? 0 : rows.token_stride;
    return rows;
  }

  void check_query_type() {
    const bool is_16_bit = q_.element_bytes() == 2;
    if (is_16_bit && cache_.data.element_bytes() == 2 && q_.dtype() != cache_.data.dtype()) {
      fail(LKV_ERROR_TYPE, "q has dtype ", dtype_name(q_.dtype()), "; a 16-bit query must have the cache's dtype, ",
           dtype_name(cache_.data.dtype()));
    }
    const bool is_fp8 = q_.element_bytes() == 1;
    const bool is_scaled = q_scale_ || args_.q_scale_value != 0;
    if (is_fp8 && !is_scaled) fail(LKV_ERROR_VALUE, "q_scale is missing; an fp8 q needs one");
    if (is_scaled && !is_fp8) {
      fail(LKV_ERROR_VALUE, "q_scale is given, but q has dtype ", dtype_name(q_.dtype()), "; only an fp8 q takes one");
    }
    problem_.q_scale = check_factor(q_scale_, args_.q_scale_value);
    problem_.q_type = static_cast<Scalar>(q_.dtype());
    problem_.out_type = is_fp8 ? Scalar::kBf16 : problem_.q_type;
  }

  void check_query_rows() {
    const CacheView& cache = cache_.view;
    q_.require_ndim(3, 4, "[batch, q_len, heads, width] or [tokens, heads, width]");
    if (q_rope_) {
      q_.require_shape(q_.shape().with_last(cache.latent_dim), "beside q_rope, its rows are the cache's latent part");
      q_rope_.require_shape(q_.shape().with_last(cache.rope_dim), "q's shape with the cache's rope_dim last");
    } else {
      q_.require_shape(q_.shape().with_last(cache.latent_dim + cache.rope_dim), "its rows are as wide as the cache's");
    }
    q_.require_vector_alignment();
    q_rope_.require_vector_alignment();
    problem_.q_latent = rows_of(q_);
    problem_.q_rope = q_rope_ ? rows_of(q_rope_) : shifted(problem_.q_latent, cache.latent_dim * q_.element_bytes());
  }

  void count_queries() {
    const int64_t heads = q_.size(q_.ndim() - 2);
    int64_t batch = q_.size(0);
    int64_t q_len = q_is_batched() ? q_.size(1) : 1;
    const int64_t tokens = batch * q_len;
    if (max(max(batch, q_len), max(tokens, heads)) > kMaxQueryRows || tokens * heads > kMaxQueryRows) {
      fail(LKV_ERROR_VALUE, "q has shape ", q_.shape(), "; it may have at most ", kMaxQueryRows, " rows");
    }
    if (args_.max_q_len < 0) fail(LKV_ERROR_VALUE, "max_q_len is ", args_.max_q_len, "; it must not be negative");
    if (qo_indptr_) {
      q_.require_ndim(3, 3, "[tokens, heads, width], since qo_indptr is given");
      if (qo_indptr_.ndim() != 1 || qo_indptr_.size(0) < 1 || qo_indptr_.size(0) - 1 > kMaxQueryRows) {
        fail(LKV_ERROR_VALUE, "qo_indptr has shape ", qo_indptr_.shape(), "; it must be [batch + 1], for a batch of ",
             "at most ", kMaxQueryRows);
      }
      batch = qo_indptr_.size(0) - 1;
      q_len = args_.max_q_len != 0 ? min(args_.max_q_len, tokens) : ceil_div(tokens, max<int64_t>(batch, 1));
    }
    problem_.qo_indptr = qo_indptr_.indices();
    problem_.batch = static_cast<int32_t>(batch);
    problem_.heads = static_cast<int32_t>(heads);
    problem_.q_len = static_cast<int32_t>(q_len);
    problem_.q_tokens = static_cast<int32_t>(tokens);
  }

  void check_addressing() {
    if (indices_) {
      for (const Argument* dense : {&block_table_, &seq_lens_, &kv_indptr_, &kv_indices_, &qo_indptr_, &visible_}) {
        refuse_both(indices_, *dense);
      }
      map_slots();
      return;
    }
    refuse_both(block_table_, kv_indptr_);
    refuse_both(block_table_, kv_indices_);
    if (block_table_) {
      map_block_table();
    } else if (kv_indptr_) {
      map_indptr();
    } else {
      fail(LKV_ERROR_VALUE, "block_table and kv_indptr are both missing; one of them must address the cache");
    }
    seq_lens_.require_shape({problem_.batch}, "a length for each request");
    problem_.map.lengths = seq_lens_.indices();
  }

  void map_block_table() {
    block_table_.require_ndim(2, 2, "[batch, pages a request]");
    block_table_.require_shape({problem_.batch, block_table_.width()}, "a row for each request");
    if (!seq_lens_) fail(LKV_ERROR_VALUE, "seq_lens is missing; block_table needs it");
    problem_.map.table = block_table_.indices();
    problem_.map.entries = block_table_.width();
    problem_.map.table_stride = block_table_.stride(0);
  }

  void map_indptr() {
    kv_indptr_.require_shape({int64_t{problem_.batch} + 1}, "one entry more than there are requests");
    kv_indices_.require_ndim(1, 1, "[entries]");
    problem_.map.indptr = kv_indptr_.indices();
    problem_.map.table = kv_indices_.indices();
    problem_.map.entries = kv_indices_ ? kv_indices_.size(0) : cache_.view.pages;
  }

  void map_slots() {
    indices_.require_ndim(2, 3, "[batch, q_len, topk] or [tokens, topk]");
    const int64_t topk = indices_.width();
    const bool has_token_axis = q_is_batched() || indices_.ndim() == 3;
    indices_.require_shape(has_token_axis ? Shape{problem_.batch, problem_.q_len, topk} : Shape{problem_.batch, topk},
                           "a row of slots for each query token");
    if (topk > kMaxLength) {
      fail(LKV_ERROR_VALUE, "indices has shape ", indices_.shape(), "; topk may be at most ", kMaxLength);
    }
    problem_.sparse = true;
    problem_.map.table = indices_.indices();
    problem_.map.entries = topk;
    problem_.map.table_stride = indices_.stride(0);
    problem_.map.token_stride = indices_.stride(indices_.ndim() - 2);
  }

  void check_options() {
    if (!std::isfinite(args_.sm_scale)) fail(LKV_ERROR_VALUE, "sm_scale is ", args_.sm_scale, "; it must be finite");
    check_flags(args_.flags, LKV_NOT_CAUSAL | LKV_BATCH_INVARIANT | LKV_VALIDATE);
    problem_.sm_scale = args_.sm_scale;
    problem_.causal = (args_.flags & LKV_NOT_CAUSAL) == 0 && !problem_.sparse;
    problem_.batch_invariant = (args_.flags & LKV_BATCH_INVARIANT) != 0;

    sink_.require_shape({problem_.heads}, "a score for each head");
    problem_.sink = reinterpret_cast<const float*>(sink_.data());

    if (!visible_) return;
    const bool is_flat = visible_.ndim() == 1 || qo_indptr_;
    visible_.require_shape(is_flat ? Shape{problem_.q_tokens} : Shape{problem_.batch, problem_.q_len},
                           "a length for each query token");
    problem_.visible = visible_.indices();
    if (!qo_indptr_) problem_.visible_stride = is_flat ? problem_.q_len : visible_.stride(0);
  }

  void check_outputs(Purpose purpose) {
    const Argument out({"out"}, args_.out, {static_cast<lkv_dtype>(problem_.out_type)});
    const Argument lse({"lse"}, args_.lse, kFloat32, LastAxis::kAnyStride);
    const Argument workspace = check_workspace(args_.workspace, args_.workspace_bytes, cache_.data.device());
    if (purpose == Purpose::kRun) out.require_given();
    out.require_shape(q_.shape().with_last(cache_.view.latent_dim), "q's shape with the cache's latent_dim last");
    lse.require_shape(q_.shape().without_last(), "q's shape without the last axis");
    cache_.data.require_beside({&out, &lse});
    out.require_vector_alignment();

    require_apart_from_inputs(out);
    require_apart_from_inputs(lse);
    require_apart_from_inputs(workspace);
    lse.require_sole_owner({&out});
    workspace.require_sole_owner({&out, &lse});
    problem_.out = rows_of(out);
    problem_.lse = rows_of(lse);
  }

  void require_apart_from_inputs(const Argument& written) const {
    if (!written) return;
    written.require_sole_owner({&cache_.data, &cache_.scale, &cache_.rope, &q_, &q_rope_, &q_scale_, &block_table_,
                                &seq_lens_, &kv_indptr_, &kv_indices_, &indices_, &qo_indptr_, &visible_, &sink_});
  }

  const lkv_decode_args& args_;
  CheckedCache cache_;
  Argument q_, q_rope_, q_scale_;
  Argument block_table_, seq_lens_, kv_indptr_, kv_indices_, indices_;
  Argument qo_indptr_, visible_, sink_;
  Problem problem_;
};

}  // namespace

Checked<Problem> check_decode(const lkv_decode_args& args, Purpose purpose) { return DecodeCheck(args).run(purpose); }

Argument check_workspace(void* memory, size_t bytes, lkv_device device) {
  if (memory == nullptr && bytes == 0) return {};
  if (bytes > kMaxElements) {
    fail(LKV_ERROR_VALUE, "workspace has ", bytes, " bytes; it may have at most ", kMaxElements);
  }
  if (reinterpret_cast<uintptr_t>(memory) % kVectorBytes != 0) {
    fail(LKV_ERROR_VALUE, "workspace is at address ", memory, "; it must be aligned to ", kVectorBytes, " bytes");
  }
  return {{"workspace"}, {memory, device, LKV_UINT8, 1, {static_cast<int64_t>(bytes)}, {1}}, {LKV_UINT8}};
}

}  // namespace lkv
