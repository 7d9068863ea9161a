"""FlashMLA's decode and sparse prefill calls: its old and new forms, and those of vLLM's and SGLang's forks."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import (
    mark_empty_rows,
    require_axes,
    require_dtype,
    result_dtype,
    unsupported,
)
from latentkv.compat._flash_mla_caches import fp8_scale, head_caches

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

# The old form's [SM parts, fields of a part]. Ours has two parts, since a schedule of one asks for batch invariance.
_SCHEDULE_SHAPE = (2, 8)


@dataclasses.dataclass
class FlashMLASchedMeta:
    """Stands where FlashMLA keeps its schedule. No call fills it, so one serves any shapes and lengths."""

    have_initialized: bool = False
    config: None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(cache_seqlens: Tensor | None = None, *hints: Any, **named_hints: Any) -> tuple[Any, Any]:
    """A schedule whose contents nothing reads, since each call divides its work on the device.

    With no arguments it is `(FlashMLASchedMeta(), None)`. With the old form's, it is two int32 tensors, which SGLang
    copies into its graph buffers. vLLM passes the same arguments and expects a `FlashMLASchedMeta`, so the first tensor
    has that class's attributes too.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    schedule, num_splits = get_mla_decoding_metadata(cache_seqlens)
    vars(schedule).update(vars(FlashMLASchedMeta()))
    return schedule, num_splits


def get_mla_decoding_metadata(cache_seqlens: Tensor, *hints: Any, **named_hints: Any) -> tuple[Tensor, Tensor]:
    """The old form's two int32 tensors, under SGLang's name for the call."""
    return cache_seqlens.new_zeros(_SCHEDULE_SHAPE).int(), cache_seqlens.new_zeros(len(cache_seqlens) + 1).int()


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """The old form's two int32 tensors, under vLLM's name for the call."""
    return get_mla_decoding_metadata(cache_seqlens)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    kv_format: str | None = None,
    use_legacy: bool = True,
    heads_per_group: int = 0,
    split_pages: bool = False,
) -> tuple[Tensor, Tensor]:
    """Dense attention, or with `indices` sparse. Returns `out` and `lse`, which is `[batch, heads, q_len]`.

    A cache of bytes whose rows are as wide as `q` is fp8 with the one scale `descale_k`. Any other has the format
    that its rows' size tells. With `split_pages`, a page of 528 or 288 bytes a token has its scales after its codes.
    `lse` is +inf for a row with nothing to attend, and leaves `attn_sink` out.
    """
    out, lse = _results_for(q, head_dim_v, out)
    if kv_format not in (None, "V32"):
        raise unsupported("kv_format", kv_format, "None or 'V32'")
    if heads_per_group:
        raise unsupported("heads_per_group", heads_per_group, "0, with one token in each row of q")
    if attn_sink is not None and attn_sink.shape != q.shape[2:3]:
        raise ValueError(f"attn_sink has shape {list(attn_sink.shape)}; it must be [{q.shape[2]}], one for each head")
    _require_with("indices", indices, topk_length=topk_length, extra_k_cache=extra_k_cache)
    _require_with("extra_indices_in_kvcache", extra_indices_in_kvcache, extra_k_cache=extra_k_cache)
    _require_with(
        "extra_k_cache",
        extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
    )
    require_dtype("q", q, "bfloat16", "float16", "float32", "float8_e4m3fn")
    layout = (q.shape[-1], head_dim_v, is_fp8_kvcache, descale_k, split_pages)
    caches = head_caches("k_cache", k_cache, *layout)
    options: dict[str, Any] = {
        "sm_scale": 1 / math.sqrt(q.shape[-1]) if softmax_scale is None else softmax_scale,
        "q_scale": fp8_scale("descale_q", descale_q, "q", q.element_size() == 1),
        "batch_invariant": enable_batch_invariant or _has_one_part(tile_scheduler_metadata),
        "sink_in_lse": False,
    }
    sink = None if attn_sink is None else attn_sink.float().contiguous()

    if kv_format == "V32" and k_cache.shape[-1] in (584, 528, 352, 288):
        raise ValueError(f"kv_format is 'V32', but k_cache has rows of {k_cache.shape[-1]} bytes; they must have 656")

    if indices is None:
        _attend_dense(q, caches, block_table, cache_seqlens, out, lse, sink, causal=causal, **options)
    elif causal:
        raise ValueError("causal is True; with indices it must be False")
    else:
        cache, slots, lengths = _top_k("indices", caches, indices, topk_length)
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = head_caches("extra_k_cache", extra_k_cache, *layout)
            options["extra"] = _top_k("extra_indices_in_kvcache", extra, extra_indices_in_kvcache, extra_topk_length)
        lkv.sparse_decode(q, cache, slots, lengths=lengths, sink=sink, out=out, lse=lse, **options)

    return out, mark_empty_rows(lse.mT)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense attention over a cache with one fp8 scale, as in vLLM's fork of FlashMLA."""
    require_dtype("k_cache", k_cache, "float8_e4m3fn", "uint8")
    leading = (q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits)
    return flash_mla_with_kvcache(*leading, softmax_scale, causal, descale_q=descale_q, descale_k=descale_k)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Sparse prefill over unpaged rows. Returns `out`, None in place of the largest scores, and the natural `lse`."""
    require_axes("q", q, "tokens", "heads", "width")
    require_axes("kv", kv, "tokens", "KV heads", "width")
    require_axes("indices", indices, "tokens", "KV heads", "topk")
    require_dtype("kv", kv, "bfloat16", "float16")
    result, lse = flash_mla_with_kvcache(
        *(q[:, None], kv[:, None], None, None, d_v, FlashMLASchedMeta()),
        softmax_scale=sm_scale,
        indices=indices,
        attn_sink=attn_sink,
        topk_length=topk_length,
        out=None if out is None else out[:, None],
    )
    return result[:, 0] if out is None else out, None, lse[..., 0]


def _has_one_part(schedule: FlashMLASchedMeta | Tensor | None) -> bool:
    """vLLM makes FlashMLA batch-invariant by putting a schedule of one part in the metadata, and passes no flag."""
    own = getattr(schedule, "tile_scheduler_metadata", None)
    return getattr(schedule if own is None else own, "shape", ())[:1] == (1,)


def _require_with(needed: str, value: Tensor | None, **dependents: Tensor | None) -> None:
    for name, dependent in dependents.items():
        if dependent is not None and value is None:
            raise ValueError(f"{name} is given without {needed}; it must be None, or come with that")


def _results_for(q: Tensor, head_dim_v: int, out: Tensor | None) -> tuple[Tensor, Tensor]:
    """`out`, and `lse` as a `[batch, q_len, heads]` view of FlashMLA's layout."""
    import torch

    require_axes("q", q, "batch", "q_len", "heads", "width")
    batch, q_len, heads, _ = q.shape
    if out is None:
        out = q.new_empty((batch, q_len, heads, head_dim_v), dtype=result_dtype(q.dtype))
    elif not isinstance(out, torch.Tensor):
        raise TypeError(f"out is {out!r}; it must be a tensor or None, and enable_batch_invariant comes after it")
    return out, q.new_empty((batch, heads, q_len), dtype=torch.float32).mT


def _attend_dense(
    q: Tensor,
    caches: list[lkv.Cache],
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    out: Tensor,
    lse: Tensor,
    sink: Tensor | None,
    **options: Any,
) -> None:
    if block_table is None or cache_seqlens is None:
        missing = "block_table" if block_table is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; it must be given unless indices is")
    if not caches or q.shape[2] % len(caches):
        raise ValueError(f"k_cache has {len(caches)} KV heads; they must divide q's {q.shape[2]} heads")
    options |= {"block_table": block_table, "seq_lens": cache_seqlens}
    if len(caches) == 1:
        lkv.decode(q, caches[0], sink=sink, out=out, lse=lse, **options)
        return
    groups = (tensor.chunk(len(caches), 2) for tensor in (q, out, lse))
    sinks = [None] * len(caches) if sink is None else sink.chunk(len(caches))
    for cache, group_sink, group_q, group_out, group_lse in zip(caches, sinks, *groups, strict=True):
        lkv.decode(group_q, cache, sink=group_sink, out=group_out, lse=group_lse, **options)


def _top_k(
    name: str, caches: list[lkv.Cache], indices: Tensor, lengths: Tensor | None
) -> tuple[lkv.Cache, Tensor, Tensor | None]:
    """As `sparse_decode` takes them. FlashMLA skips slots past the cache's end, and stops at the end of a list."""
    import torch

    require_axes(name, indices, "batch", "q_len", "topk")
    if len(caches) != 1:
        raise ValueError(f"{name} is given for a cache of {len(caches)} KV heads; it must have one")
    last_slot = min(caches[0].pages * caches[0].page_size - 1, torch.iinfo(indices.dtype).max)
    if lengths is not None:
        if lengths.shape != indices.shape[:1]:
            raise ValueError(
                f"the top-k lengths of {name} have shape {list(lengths.shape)}; it must be [{len(indices)}]"
            )
        lengths = lengths[:, None].expand(indices.shape[:2]).clamp(0, indices.shape[2]).contiguous()
    return caches[0], torch.where(indices > last_slot, -1, indices), lengths
