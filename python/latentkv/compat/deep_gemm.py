"""DeepGEMM's calls for an indexer's logits, as vLLM and SGLang make them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import require_axes, require_dtype

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_WIDTH = 128
_FORMATS = {132: "fp8_index", 68: "mxfp4_index"}


def get_num_sms() -> int:
    """It only sizes the schedule, which nothing reads."""
    return 1


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A schedule of DeepGEMM's shape. Each call divides its work by itself."""
    return context_lens.new_zeros(num_sms + 1, 2).int()


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """`[batch * next_n, max_context_len]`. Past a token's length they are unwritten, or with `clean_logits` -inf.

    `context_lens` has a length for each query token, or one for each request, under the causal rule. `indices` only
    tells DeepGEMM which rows have equal tables, and is not read.
    """
    query = _query(*q)
    require_axes("q", query, "batch", "next_n", "heads", "width")
    require_axes("weights", weights, "batch * next_n", "heads")
    batch, next_n = query.shape[:2]
    addressing: dict[str, Any] = {"block_table": block_table, "seq_lens": context_lens}
    if context_lens.ndim == 2:
        addressing |= {"seq_lens": context_lens.amax(1), "visible": context_lens}
    logits = _new_logits(query, (batch, next_n, max_context_len), clean_logits)
    lkv.index_scores(
        query, weights.unflatten(0, (batch, next_n)), _keys("kv_cache", kv_cache), out=logits, **addressing
    )
    return logits.flatten(0, 1).to(logits_dtype or logits.dtype)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` for an fp8 query."""
    leading = (kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits)
    return fp8_fp4_paged_mqa_logits((q, None), *leading, indices=indices)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each token's logits over its range of unpaged keys, and -inf outside that.

    They are `[tokens, keys]`, or with `max_seqlen_k` that many columns from the start of each token's range.
    """
    import torch

    query, count = _query(*q), len(kv[0])
    require_axes("q", query, "tokens", "heads", "width")
    logits = _new_logits(query, (len(query), max(count, 1)), is_clean=True)
    if count > 0:
        one_request = torch.arange(2, device=query.device)
        ends = cu_seq_len_k_end.clamp(0, count)[None]
        lkv.index_scores(
            query[None], weights[None], _one_page(*kv), kv_indptr=one_request, visible=ends, out=logits[None]
        )
    starts = cu_seq_len_k_start[:, None]
    columns = torch.arange(max_seqlen_k or count, device=query.device)
    if max_seqlen_k:
        columns = columns + starts
        logits = logits.gather(1, columns.clamp(0, logits.shape[1] - 1))
    logits = logits[:, : columns.shape[-1]].masked_fill_((columns < starts) | (columns >= count), -math.inf)
    return logits.to(logits_dtype or logits.dtype)


def fp8_mqa_logits(q: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """`fp8_fp4_mqa_logits` for an fp8 query."""
    return fp8_fp4_mqa_logits((q, None), *arguments, **named)


def _new_logits(q: Tensor, shape: tuple[int, ...], is_clean: bool) -> Tensor:
    import torch

    logits: Tensor = q.new_empty(shape, dtype=torch.float32)
    return logits.fill_(-math.inf) if is_clean else logits


def _query(values: Tensor, scales: Tensor | None) -> Tensor:
    """An MXFP4 query has a head's four scales in one int32. bfloat16 holds its values exactly."""
    import torch

    if scales is None:
        require_dtype("q", values, "float8_e4m3fn")
        return values
    require_dtype("q", values, "int8", "uint8", "float4_e2m1fn_x2")
    require_dtype("q's scales", scales, "int32")
    scale_bytes = scales.contiguous().view(torch.uint8).view(-1, 4)
    heads = lkv.Cache(values.view(torch.uint8).flatten(0, -2), "mxfp4", scale_bytes, latent_dim=_WIDTH)
    rows: Tensor = lkv.gather(heads, torch.arange(heads.pages, device=values.device))
    return rows.view(*values.shape[:-1], _WIDTH)


def _keys(name: str, pages: Tensor) -> lkv.Cache:
    require_dtype(name, pages, "uint8")
    if pages.shape[-1] not in _FORMATS:
        raise ValueError(f"{name} has {pages.shape[-1]} bytes a key; it must have 132 (fp8) or 68 (MXFP4)")
    return lkv.Cache(pages, _FORMATS[pages.shape[-1]])


def _one_page(values: Tensor, scales: Tensor) -> lkv.Cache:
    import torch

    is_fp8 = values.shape[-1] == _WIDTH
    require_dtype("kv", values, *(("float8_e4m3fn",) if is_fp8 else ("int8", "uint8", "float4_e2m1fn_x2")))
    require_dtype("kv's scales", scales, "float32" if is_fp8 else "int32")
    if scales.numel() != len(values):
        raise ValueError(
            f"kv's scales have shape {list(scales.shape)}; there must be one for each of {len(values)} keys"
        )
    page = torch.cat([part.contiguous().view(torch.uint8).flatten() for part in (values, scales)])
    return _keys("kv", page.view(1, len(values), -1))
