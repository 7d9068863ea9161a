// What attention and the indexer have in common: query tokens, the requests that own them, and those requests' pages.
#pragma once

#include "core/check/check.hpp"

namespace lkv {

void refuse_both(const Argument& one, const Argument& other);

// Fills in that part of a Problem, whose cache is already there.
class Requests {
 public:
  // `Args` is lkv_decode_args or lkv_index_args.
  template <class Args>
  Requests(const Args& args, const Argument& q, Problem& problem)
      : q_(q),
        problem_(problem),
        max_q_len_(args.max_q_len),
        block_table_({"block_table"}, args.block_table, kIntegers),
        seq_lens_({"seq_lens"}, args.seq_lens, kIntegers),
        kv_indptr_({"kv_indptr"}, args.kv_indptr, kIntegers),
        kv_indices_({"kv_indices"}, args.kv_indices, kIntegers),
        qo_indptr_({"qo_indptr"}, args.qo_indptr, kIntegers),
        visible_({"visible"}, args.visible, kIntegers) {}

  // For q, and the tensors that have its first axes.
  [[nodiscard]] HeadRows rows_of(const Argument& tensor) const;

  // For a tensor with q's axes before the heads, and perhaps one more.
  [[nodiscard]] HeadRows token_rows_of(const Argument& tensor) const;

  void count_queries();
  void map_pages();

  // Gives each query token of `problem` its entry of `lengths`, as the number of tokens that it sees.
  void map_lengths(const Argument& lengths, Problem& problem) const;

  void refuse_pages_beside(const Argument& indices) const;
  void require_beside(const Argument& cache) const;
  void require_apart_from(const Argument& written) const;

 private:
  [[nodiscard]] bool q_is_batched() const { return q_.ndim() == 4; }
  void map_block_table();
  void map_indptr();

  const Argument& q_;
  Problem& problem_;
  int64_t max_q_len_;
  Argument block_table_, seq_lens_, kv_indptr_, kv_indices_, qo_indptr_, visible_;
};

}  // namespace lkv
