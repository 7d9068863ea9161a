"""aiter.mla."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from latentkv.compat._common import mark_empty_rows, require_axes, unsupported
from latentkv.compat.aiter._attend import addressing, attend_into, fp8_scale, masking, wrap_cache

if TYPE_CHECKING:
    from torch import Tensor


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Fills `o`. The arguments that divide the work (splits, `work_*`, `reduce_*`) are not read.

    Returns `o`, or with `return_logits` its float32 copy as the only split, and the natural `lse` `[tokens, heads]` if
    `return_lse`, which is +inf for a row with nothing to attend.
    """
    import torch

    require_axes("q", q, "tokens", "heads", "width")
    if logit_cap > 0:
        raise unsupported("logit_cap", logit_cap, "0")
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    attend_into(
        o,
        q,
        wrap_cache(kv_buffer, page_size, nhead_kv, o.shape[-1], kv_scale),
        sm_scale=1 / math.sqrt(q.shape[-1]) if sm_scale is None else sm_scale,
        q_scale=fp8_scale("q_scale", q_scale, q),
        max_q_len=max_seqlen_q or None,
        lse=lse,
        **addressing(qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, page_size),
        **masking(q, qo_indptr, causal, g_kv_indptr, cp_world_size, cp_rank),
    )
    return o.float()[:, None] if return_logits else o, None if lse is None else mark_empty_rows(lse)
