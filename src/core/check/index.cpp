// Turns the arguments of lkv_index_scores and lkv_select into an IndexJob.
#include "core/check/requests.hpp"
#include "core/schedule/ranking.hpp"

namespace lkv {
namespace {

constexpr CacheNames kKeyNames{"keys", "keys.data", "keys.scale", "keys.rope", "keys.format", "keys.latent_dim"};
constexpr int64_t kMaxHeads = 256;

class IndexCheck {
 public:
  IndexCheck(const lkv_index_args& args, IndexJob& job)
      : args_(args),
        job_(job),
        problem_(job.problem),
        keys_(check_cache(args.cache, kKeyNames)),
        q_({"q"}, args.q, {LKV_BFLOAT16, LKV_FLOAT8_E4M3}),
        weights_({"weights"}, args.weights, kFloat32),
        requests_(args, q_, problem_),
        scores_({"scores"}, args.scores, kFloat32),
        chosen_({"chosen"}, args.chosen, {LKV_INT32}),
        counts_({"counts"}, args.counts, {LKV_INT32}, LastAxis::kAnyStride) {}

  lkv_device run(IndexResult result, Purpose purpose) {
    require_contents(keys_, true);
    problem_.cache = keys_.view;
    keys_.data.require_beside({&q_, &weights_, &scores_, &chosen_, &counts_});
    requests_.require_beside(keys_.data);
    check_queries();
    requests_.map_pages();

    job_.selects = result == IndexResult::kSelection;
    check_flags(args_.flags, LKV_NOT_CAUSAL | LKV_VALIDATE | (job_.selects ? LKV_POSITIONS : 0));
    problem_.causal = (args_.flags & LKV_NOT_CAUSAL) == 0;
    job_.positions = (args_.flags & LKV_POSITIONS) != 0;
    job_.most_keys =
        static_cast<int32_t>(min(min(problem_.map.entries, kMaxLength) * keys_.view.page_size, kMaxLength));
    if (job_.selects) {
      check_selection();
    } else if (scores_ || purpose == Purpose::kRun) {
      check_scores();
    }
    check_overlaps();
    return keys_.data.device();
  }

 private:
  void check_queries() {
    q_.require_given();
    weights_.require_given();
    q_.require_ndim(3, 4, "[batch, q_len, heads, width] or [tokens, heads, width]");
    q_.require_shape(q_.shape().with_last(keys_.view.latent_dim), "its rows are as wide as the keys");
    q_.require_vector_alignment();
    weights_.require_shape(q_.shape().without_last(), "q's shape without the last axis");
    requests_.count_queries();
    if (problem_.heads < 1 || problem_.heads > kMaxHeads) {
      fail(LKV_ERROR_VALUE, "q has shape ", q_.shape(), "; it must have 1 to ", kMaxHeads, " heads");
    }
    problem_.q_type = static_cast<Scalar>(q_.dtype());
    problem_.q_latent = requests_.rows_of(q_);
    job_.weights = requests_.rows_of(weights_);
  }

  // Returns the length of its rows.
  int32_t check_token_rows(const Argument& written, const char* meaning) const {
    written.require_given();
    written.require_ndim(q_.ndim() - 1, q_.ndim() - 1, meaning);
    written.require_shape(weights_.shape().with_last(written.width()), meaning);
    if (written.width() > kMaxLength) {
      fail(LKV_ERROR_VALUE, written.name(), " has shape ", written.shape(), "; its last axis may be at most ",
           kMaxLength);
    }
    return static_cast<int32_t>(written.width());
  }

  void check_scores() {
    job_.most_keys = check_token_rows(scores_, "a row of scores for each query token");
    refuse_both(scores_, chosen_);
    refuse_both(scores_, counts_);
    job_.scores = requests_.token_rows_of(scores_);
  }

  void check_selection() {
    job_.topk = check_token_rows(chosen_, "a list for each query token");
    refuse_both(scores_, chosen_);
    counts_.require_shape(chosen_.shape().without_last(), "chosen's shape without the last axis");
    if (!job_.positions && keys_.view.slots() > kBadSlot) {
      fail(LKV_ERROR_VALUE, "keys.data has ", keys_.view.slots(), " slots; to be chosen as int32 it may have at most ",
           kBadSlot, ", or ask for positions");
    }
    job_.chosen = requests_.token_rows_of(chosen_);
    job_.counts = requests_.token_rows_of(counts_);
  }

  void check_overlaps() const {
    const Argument workspace = check_workspace(args_.workspace, args_.workspace_bytes, keys_.data.device());
    for (const Argument* written : {&scores_, &chosen_, &counts_, &workspace}) {
      written->require_sole_owner({&keys_.data, &q_, &weights_});
      requests_.require_apart_from(*written);
    }
    counts_.require_sole_owner({&chosen_});
    workspace.require_sole_owner({&scores_, &chosen_, &counts_});
  }

  const lkv_index_args& args_;
  IndexJob& job_;
  Problem& problem_;
  CheckedCache keys_;
  Argument q_, weights_;
  Requests requests_;
  Argument scores_, chosen_, counts_;
};

}  // namespace

Checked<IndexJob> check_index(const lkv_index_args& args, IndexResult result, Purpose purpose) {
  Checked<IndexJob> checked;
  checked.device = IndexCheck(args, checked.job).run(result, purpose);
  return checked;
}

}  // namespace lkv
