// The arguments of the calls on whole rows, and of merge.
#include "core/check/check.hpp"

namespace lkv {
namespace {

constexpr int64_t kMaxParts = int64_t{1} << 16;  // of one merge

SourceRows source_rows(const Argument& kv) {
  kv.require_given();
  const PagedRows paged(kv);
  if (paged.page_size > kMaxLength) {
    fail(LKV_ERROR_VALUE, "kv has shape ", kv.shape(), "; its page_size may be at most ", kMaxLength);
  }
  SourceRows rows;
  rows.latent = paged.plane;
  rows.count = paged.pages * paged.page_size;
  rows.page_size = static_cast<int32_t>(max<int64_t>(paged.page_size, 1));
  rows.type = static_cast<Scalar>(kv.dtype());
  return rows;
}

// The rope part may have an axis of size 1 that the latent part lacks, as it has in vLLM.
Plane source_rope(const Argument& kv_rope, const Argument& kv, const CacheView& cache) {
  const PagedRows rope(kv_rope);
  const PagedRows latent(kv);
  if (rope.pages != latent.pages || rope.page_size != latent.page_size || kv_rope.width() != cache.rope_dim) {
    kv_rope.require_shape(kv.shape().with_last(cache.rope_dim), "kv's shape with the cache's rope_dim last");
  }
  return rope.plane;
}

Partial partial_of(const Argument& out, const Argument& lse) {
  return {out.head_rows(out.ndim() - 1), lse.head_rows(out.ndim() - 1)};
}

}  // namespace

Checked<AppendJob> check_append(const lkv_append_args& args) {
  const CheckedCache cache = check_cache(args.cache);
  const CacheView& view = cache.view;
  const Argument kv({"kv"}, args.kv, kFloats);
  SourceRows rows = source_rows(kv);
  const Argument kv_rope({"kv_rope"}, args.kv_rope, {kv.dtype()});
  const Argument slots({"slots"}, args.slots, kIntegers);
  cache.data.require_beside({&kv, &kv_rope, &slots});

  const FormatRow& format = format_row(view.format);
  const Widths stored = format.stored(view.widths());
  rows.latent_dim = stored.latent;
  rows.rope_dim = stored.rope;
  if (kv_rope) {
    kv.require_shape(kv.shape().with_last(view.latent_dim), "beside kv_rope, its rows are the cache's latent part");
    rows.rope = source_rope(kv_rope, kv, view);
  } else {
    kv.require_shape(kv.shape().with_last(view.latent_dim + view.rope_dim), "its rows are as wide as the cache's");
  }
  if (!kv_rope || view.rope_dim == 0) rows.rope = shifted(rows.latent, stored.latent * kv.element_bytes());
  slots.require_shape({rows.count}, "a slot for each row of kv");
  if (!slots && rows.count > view.slots()) {
    fail(LKV_ERROR_VALUE, "kv has ", rows.count, " rows; without slots it may have at most the cache's ", view.slots());
  }

  cache.data.require_sole_owner({&kv, &kv_rope, &slots, &cache.scale, &cache.rope});
  cache.rope.require_sole_owner({&kv, &kv_rope, &slots, &cache.scale});
  if (!format.has_tensor_scale()) cache.scale.require_sole_owner({&kv, &kv_rope, &slots});
  check_flags(args.flags, LKV_VALIDATE | LKV_NO_SATURATION);
  const bool scale_is_ours = !cache.scale && args.cache->scale_value == 0;
  const bool must_fit = format.has_tensor_scale() && (scale_is_ours || (args.flags & LKV_NO_SATURATION) != 0);
  return {{view, rows, slots.indices(), must_fit}, cache.data.device()};
}

Checked<SourceRows> check_fp8_scale(const lkv_tensor& kv_tensor, const lkv_tensor& scale_tensor) {
  const Argument kv({"kv"}, kv_tensor, kFloats);
  SourceRows rows = source_rows(kv);
  if (kv.width() == 0 || kv.width() % kWidthStep != 0 || kv.width() > 2 * kMaxWidth) {
    fail(LKV_ERROR_VALUE, "kv has shape ", kv.shape(), "; its last axis must be a positive multiple of ", kWidthStep,
         ", at most ", 2 * kMaxWidth);
  }
  rows.latent_dim = static_cast<int32_t>(kv.width());

  const Argument scale({"scale"}, scale_tensor, kFloat32);
  scale.require_given();
  check_factor(scale, 0);
  kv.require_beside({&scale});
  scale.require_sole_owner({&kv});
  return {rows, kv.device()};
}

Checked<DequantizeJob> check_dequantize(const lkv_cache* given, const lkv_tensor& out_tensor) {
  const CheckedCache cache = check_cache(given);
  const CacheView& view = cache.view;
  const Argument out({"out"}, out_tensor, kFloat32);
  out.require_given();
  out.require_shape({view.pages, view.page_size, view.latent_dim + view.rope_dim}, "the cache's pages, in full");
  cache.data.require_beside({&out});
  out.require_vector_alignment();
  out.require_sole_owner({&cache.data, &cache.scale, &cache.rope});
  return {{view, PagedRows(out).plane}, cache.data.device()};
}

Checked<GatherJob> check_gather(const lkv_gather_args& args) {
  const CheckedCache cache = check_cache(args.cache);
  const CacheView& view = cache.view;
  const Argument slots({"slots"}, args.slots, kIntegers);
  const Argument out({"out"}, args.out, kFloats);
  slots.require_given();
  out.require_given();
  slots.require_ndim(1, 1, "[rows]");
  out.require_shape({slots.count(), view.latent_dim + view.rope_dim}, "a whole row of the cache for each slot");
  cache.data.require_beside({&slots, &out});
  out.require_vector_alignment();
  out.require_sole_owner({&cache.data, &cache.scale, &cache.rope, &slots});
  check_flags(args.flags, LKV_VALIDATE);
  return {{view, slots.indices(), slots.count(), out.data(), out.byte_stride(0), static_cast<Scalar>(out.dtype())},
          cache.data.device()};
}

Checked<MergeJob> check_merge(const lkv_merge_args& args) {
  if (args.count < 1 || args.count > kMaxParts) {
    fail(LKV_ERROR_VALUE, "count, the number of outs, is ", args.count, "; it must be 1 to ", kMaxParts);
  }
  const Argument first({"outs", 0}, checked_pointer("outs", args.outs), kFloats);
  checked_pointer("lses", args.lses);
  first.require_given();
  first.require_ndim(1, LKV_MAX_DIMS, "[..., width]");
  if (first.width() < 1 || first.width() > kMaxWidth) {
    fail(LKV_ERROR_VALUE, "outs[0] has shape ", first.shape(), "; its last axis must be 1 to ", kMaxWidth);
  }
  const auto check_pair = [&](const Argument& out, const Argument& lse) {
    out.require_given();
    out.require_shape(first.shape(), "that of outs[0]");
    lse.require_shape(first.shape().without_last(), "that of outs[0] without the last axis");
    first.require_beside({&out, &lse});
  };

  const Argument out({"out"}, args.out, {first.dtype()});
  const Argument lse({"lse"}, args.lse, kFloat32, LastAxis::kAnyStride);
  check_pair(out, lse);
  lse.require_sole_owner({&out});

  MergeJob job;
  job.parts.reserve(args.count);
  for (int64_t i = 0; i < args.count; ++i) {
    const Argument part({"outs", i}, args.outs[i], {first.dtype()});
    const Argument part_lse({"lses", i}, args.lses[i], kFloat32, LastAxis::kAnyStride);
    part_lse.require_given();
    check_pair(part, part_lse);
    out.require_sole_owner({&part, &part_lse});
    lse.require_sole_owner({&part, &part_lse});
    job.parts.push_back(partial_of(part, part_lse));
  }
  const auto size_before_last = [&](int back) { return first.ndim() > back ? first.size(first.ndim() - 1 - back) : 1; };
  job.result = partial_of(out, lse);
  job.requests = size_before_last(3);
  job.tokens = size_before_last(2);
  job.heads = size_before_last(1);
  job.width = static_cast<int32_t>(first.width());
  job.type = static_cast<Scalar>(first.dtype());
  return {std::move(job), first.device()};
}

}  // namespace lkv
