"""Turns aiter's description of a problem into a latentkv call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import require_axes, require_dtype, result_dtype, unsupported
from latentkv.integrations.context_parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor


def wrap_cache(kv_buffer: Tensor, page_size: int, nhead_kv: int, latent_dim: int, kv_scale: Tensor | None) -> lkv.Cache:
    """As in aiter, the scale of a tensor that is not fp8 is ignored."""
    require_axes("kv_buffer", kv_buffer, "pages", "page_size", "nhead_kv", "width")
    if nhead_kv != 1:
        raise unsupported("nhead_kv", nhead_kv, "1")
    if kv_buffer.shape[1:3] != (page_size, 1):
        raise ValueError(
            f"kv_buffer has shape {list(kv_buffer.shape)}; with page_size {page_size} it must be "
            f"[pages, {page_size}, 1, width]"
        )
    require_dtype("kv_buffer", kv_buffer, "bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e4m3fnuz")
    return lkv.Cache(kv_buffer, scale=fp8_scale("kv_scale", kv_scale, kv_buffer), latent_dim=latent_dim)


def fp8_scale(name: str, scale: Tensor | None, tensor: Tensor) -> Tensor | None:
    if tensor.element_size() != 1:
        return None
    if scale is None:
        raise ValueError(f"{name} is None; for a tensor of {tensor.dtype} it must be one float32")
    return scale


def addressing(
    qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_last_page_lens: Tensor, page_size: int
) -> dict[str, Any]:
    options = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_indices": kv_indices}
    if page_size == 1:  # aiter ignores kv_last_page_lens here, and some callers put whole lengths in it
        return options
    pages = kv_indptr.diff()
    return options | {"seq_lens": ((pages - 1) * page_size + kv_last_page_lens) * (pages != 0)}


def masking(
    q: Tensor, qo_indptr: Tensor, causal: bool, g_kv_indptr: Tensor | None, cp_world_size: int, cp_rank: int
) -> dict[str, Any]:
    """Under context parallelism, tokens are dealt to the ranks one at a time and the mask is on global positions."""
    if cp_world_size == 1 or not causal:
        return {"causal": causal}
    if g_kv_indptr is None:
        raise ValueError(f"g_kv_indptr is None; with cp_world_size {cp_world_size} it must give the global lengths")
    return {"visible": Shard(cp_rank, cp_world_size).visible(g_kv_indptr.diff(), len(q), qo_indptr)}


def attend_into(out: Tensor, q: Tensor, cache: lkv.Cache, **options: Any) -> None:
    """aiter's output may have another dtype than latentkv's, which follows the query."""
    require_dtype("the output", out, "bfloat16", "float16", "float32")
    if out.dtype == result_dtype(q.dtype):
        lkv.decode(q, cache, out=out, **options)
    elif out.shape[:-1] == q.shape[:-1]:
        out.copy_(lkv.decode(q, cache, **options))
    else:
        raise ValueError(f"the output has shape {list(out.shape)}; it must begin as q's does, {list(q.shape[:-1])}")
