"""FlashMLA's decode calls, in their old and new forms."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import mark_empty_rows, require_axes, unsupported

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "flash_mla_with_kvcache_fp8", "get_mla_metadata"]

_SCHEDULE_SHAPE = (1, 8)  # the old form's [SM parts, fields of a part]
_DS_MLA_LATENT, _DS_MLA_ROW_BYTES = 512, 656


@dataclasses.dataclass
class FlashMLASchedMeta:
    """Stands where FlashMLA keeps its schedule. It stays empty, so one serves any shapes and lengths."""

    have_initialized: bool = False
    config: None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(cache_seqlens: Tensor | None = None, *hints: Any, **named_hints: Any) -> tuple[Any, Any]:
    """A schedule that nothing reads, since each call divides its work on the device.

    With no arguments it is `(FlashMLASchedMeta(), None)`. With the old form's, it is two int32 tensors, which engines
    copy into their graph buffers.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return cache_seqlens.new_zeros(_SCHEDULE_SHAPE).int(), cache_seqlens.new_zeros(len(cache_seqlens) + 1).int()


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
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense attention, or with `indices` sparse. Returns `out` and `lse`, which is `[batch, heads, q_len]`.

    `lse` is +inf for a row with nothing to attend, and leaves `attn_sink` out.
    """
    out, lse = _results_for(q, head_dim_v)
    sm_scale = _scale_for(q, softmax_scale)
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
    caches = _head_caches("k_cache", k_cache, head_dim_v, is_fp8_kvcache)

    if indices is None:
        _attend_dense(q, caches, block_table, cache_seqlens, out, lse, sm_scale=sm_scale, causal=causal)
    elif causal:
        raise ValueError("causal is True; with indices it must be False")
    else:
        lists = [_top_k("indices", caches, indices, topk_length)]
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = _head_caches("extra_k_cache", extra_k_cache, head_dim_v, is_fp8_kvcache)
            lists.append(_top_k("extra_indices_in_kvcache", extra, extra_indices_in_kvcache, extra_topk_length))
        _attend_sparse(q, lists, out, lse, sm_scale)

    if attn_sink is not None:
        # decode's own `sink` would enter `lse`, and a large one can't be taken out again.
        share = (lse - attn_sink).sigmoid_().masked_fill_(lse == -math.inf, 0)
        out.mul_(share[..., None])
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
    for name, scale in (("descale_q", descale_q), ("descale_k", descale_k)):
        if scale is not None and scale.numel() != 1:
            raise unsupported(name, scale, "one scale for the whole tensor")
    out, lse = _results_for(q, head_dim_v)
    caches = [lkv.Cache(rows, "fp8", descale_k, latent_dim=head_dim_v) for rows in _head_rows("k_cache", k_cache)]
    q_scale = 1.0 if descale_q is None and q.element_size() == 1 else descale_q
    sm_scale = _scale_for(q, softmax_scale)
    _attend_dense(q, caches, block_table, cache_seqlens, out, lse, sm_scale=sm_scale, causal=causal, q_scale=q_scale)
    return out, mark_empty_rows(lse.mT)


def _scale_for(q: Tensor, softmax_scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if softmax_scale is None else softmax_scale


def _require_with(needed: str, value: Tensor | None, **dependents: Tensor | None) -> None:
    for name, dependent in dependents.items():
        if dependent is not None and value is None:
            raise ValueError(f"{name} is given without {needed}; it must be None, or come with that")


def _results_for(q: Tensor, head_dim_v: int) -> tuple[Tensor, Tensor]:
    """`out`, and `lse` as a `[batch, q_len, heads]` view of FlashMLA's layout."""
    import torch

    require_axes("q", q, "batch", "q_len", "heads", "width")
    batch, q_len, heads, _ = q.shape
    out = q.new_empty((batch, q_len, heads, head_dim_v), dtype=torch.bfloat16 if q.element_size() == 1 else q.dtype)
    return out, q.new_empty((batch, heads, q_len), dtype=torch.float32).mT


def _head_rows(name: str, k_cache: Tensor) -> tuple[Tensor, ...]:
    require_axes(name, k_cache, "pages", "page_size", "KV heads", "row")
    return k_cache.unbind(2)


def _head_caches(name: str, k_cache: Tensor, head_dim_v: int, is_fp8_kvcache: bool) -> list[lkv.Cache]:
    """A cache for each KV head."""
    import torch

    if is_fp8_kvcache != (k_cache.element_size() == 1):
        raise TypeError(
            f"{name} has dtype {k_cache.dtype} and is_fp8_kvcache is {is_fp8_kvcache}; it must be True for a cache of "
            "bytes, and only then"
        )
    if not is_fp8_kvcache:
        return [lkv.Cache(rows, latent_dim=head_dim_v) for rows in _head_rows(name, k_cache)]
    if head_dim_v == _DS_MLA_LATENT and k_cache.shape[-1] != _DS_MLA_ROW_BYTES:
        raise unsupported(name, k_cache, f"in DeepSeek V3.2's layout, with rows of {_DS_MLA_ROW_BYTES} bytes")
    return [
        lkv.Cache(rows, "fp8_ds_mla", latent_dim=head_dim_v) for rows in _head_rows(name, k_cache.view(torch.uint8))
    ]


def _attend_dense(
    q: Tensor,
    caches: list[lkv.Cache],
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    out: Tensor,
    lse: Tensor,
    **options: Any,
) -> None:
    if block_table is None or cache_seqlens is None:
        missing = "block_table" if block_table is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; it must be given unless indices is")
    if not caches or q.shape[2] % len(caches):
        raise ValueError(f"k_cache has {len(caches)} KV heads; they must divide q's {q.shape[2]} heads")
    options |= {"block_table": block_table, "seq_lens": cache_seqlens}
    if len(caches) == 1:
        lkv.decode(q, caches[0], out=out, lse=lse, **options)
        return
    groups = (tensor.chunk(len(caches), 2) for tensor in (q, out, lse))
    for cache, group_q, group_out, group_lse in zip(caches, *groups, strict=True):
        lkv.decode(group_q, cache, out=group_out, lse=group_lse, **options)


def _top_k(name: str, caches: list[lkv.Cache], indices: Tensor, lengths: Tensor | None) -> tuple[lkv.Cache, Tensor]:
    """The cache and its slots, with -1 for those that FlashMLA skips: past the cache's end, or past `lengths`."""
    import torch

    require_axes(name, indices, "batch", "q_len", "topk")
    if len(caches) != 1:
        raise ValueError(f"{name} is given for a cache of {len(caches)} KV heads; it must have one")
    last_slot = min(caches[0].pages * caches[0].page_size - 1, torch.iinfo(indices.dtype).max)
    skipped = indices > last_slot
    if lengths is not None:
        skipped |= torch.arange(indices.shape[-1], device=indices.device) >= lengths[:, None, None]
    return caches[0], torch.where(skipped, -1, indices)


def _attend_sparse(q: Tensor, lists: list[tuple[lkv.Cache, Tensor]], out: Tensor, lse: Tensor, sm_scale: float) -> None:
    if len(lists) == 1:
        lkv.sparse_decode(q, *lists[0], sm_scale=sm_scale, out=out, lse=lse)
        return
    outs, lses = zip(*(lkv.sparse_decode(q, *each, sm_scale=sm_scale, return_lse=True) for each in lists), strict=True)
    lkv.merge(outs, lses, out=out, lse=lse)
