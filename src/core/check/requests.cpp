#include "core/check/requests.hpp"

namespace lkv {

void refuse_both(const Argument& one, const Argument& other) {
  if (one && other) fail(LKV_ERROR_VALUE, one.name(), " and ", other.name(), " are both given; at most one may be");
}

HeadRows Requests::rows_of(const Argument& tensor) const {
  HeadRows rows = tensor.head_rows(q_.ndim() - 1);
  if (!q_is_batched()) rows.request_stride = qo_indptr_ ? 0 : rows.token_stride;
  return rows;
}

HeadRows Requests::token_rows_of(const Argument& tensor) const {
  if (!tensor) return {};
  const int64_t token_stride = tensor.byte_stride(q_.ndim() - 3);
  return {tensor.data(), qo_indptr_ ? 0 : tensor.byte_stride(0), token_stride, 0};
}

void Requests::count_queries() {
  const int64_t heads = q_.size(q_.ndim() - 2);
  int64_t batch = q_.size(0);
  int64_t q_len = q_is_batched() ? q_.size(1) : 1;
  const int64_t tokens = batch * q_len;
  if (max(max(batch, q_len), max(tokens, heads)) > kMaxQueryRows || tokens * heads > kMaxQueryRows) {
    fail(LKV_ERROR_VALUE, "q has shape ", q_.shape(), "; it may have at most ", kMaxQueryRows, " rows");
  }
  if (max_q_len_ < 0) fail(LKV_ERROR_VALUE, "max_q_len is ", max_q_len_, "; it must not be negative");
  if (qo_indptr_) {
    q_.require_ndim(3, 3, "[tokens, heads, width], since qo_indptr is given");
    if (qo_indptr_.ndim() != 1 || qo_indptr_.size(0) < 1 || qo_indptr_.size(0) - 1 > kMaxQueryRows) {
      fail(LKV_ERROR_VALUE, "qo_indptr has shape ", qo_indptr_.shape(), "; it must be [batch + 1], for a batch of ",
           "at most ", kMaxQueryRows);
    }
    batch = qo_indptr_.size(0) - 1;
    q_len = max_q_len_ != 0 ? min(max_q_len_, tokens) : ceil_div(tokens, max<int64_t>(batch, 1));
    problem_.may_be_ragged = batch > 1 && (max_q_len_ == 0 || q_len * batch != tokens);
  }
  problem_.qo_indptr = qo_indptr_.indices();
  problem_.batch = static_cast<int32_t>(batch);
  problem_.heads = static_cast<int32_t>(heads);
  problem_.q_len = static_cast<int32_t>(q_len);
  problem_.q_tokens = static_cast<int32_t>(tokens);
}

void Requests::map_pages() {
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
  map_lengths(visible_, problem_);
}

void Requests::map_block_table() {
  block_table_.require_ndim(2, 2, "[batch, pages a request]");
  block_table_.require_shape({problem_.batch, block_table_.width()}, "a row for each request");
  if (!seq_lens_) fail(LKV_ERROR_VALUE, "seq_lens is missing; block_table needs it");
  problem_.map.table = block_table_.indices();
  problem_.map.entries = block_table_.width();
  problem_.map.table_stride = block_table_.stride(0);
}

void Requests::map_indptr() {
  kv_indptr_.require_shape({int64_t{problem_.batch} + 1}, "one entry more than there are requests");
  kv_indices_.require_ndim(1, 1, "[entries]");
  problem_.map.indptr = kv_indptr_.indices();
  problem_.map.table = kv_indices_.indices();
  problem_.map.entries = kv_indices_ ? kv_indices_.size(0) : problem_.cache.pages;
}

void Requests::map_lengths(const Argument& lengths, Problem& problem) const {
  problem.visible = lengths.indices();
  if (!lengths) return;
  const bool is_flat = lengths.ndim() == 1 || qo_indptr_;
  lengths.require_shape(is_flat ? Shape{problem.q_tokens} : Shape{problem.batch, problem.q_len},
                        "a length for each query token");
  if (!qo_indptr_) problem.visible_stride = is_flat ? problem.q_len : lengths.stride(0);
}

void Requests::refuse_pages_beside(const Argument& indices) const {
  for (const Argument* dense : {&block_table_, &seq_lens_, &kv_indptr_, &kv_indices_, &qo_indptr_, &visible_}) {
    refuse_both(indices, *dense);
  }
}

void Requests::require_beside(const Argument& cache) const {
  cache.require_beside({&block_table_, &seq_lens_, &kv_indptr_, &kv_indices_, &qo_indptr_, &visible_});
}

void Requests::require_apart_from(const Argument& written) const {
  written.require_sole_owner({&block_table_, &seq_lens_, &kv_indptr_, &kv_indices_, &qo_indptr_, &visible_});
}

}  // namespace lkv
