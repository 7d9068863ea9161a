"""aiter.ops.attention: the metadata calls, and decode in two stages.

latentkv divides and merges its work inside one call. So the metadata says that no request is split, and stage 1 does
the whole job, leaving the partial results as one split that holds everything.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

from latentkv.compat._common import mark_empty_rows, require_axes, unsupported
from latentkv.compat.aiter._attend import addressing, attend_into, fp8_scale, masking, wrap_cache

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_WORK_INFO_FIELDS = 8
_MLA_VERSION_V32 = 0

# For the memory of each `splitData` that stage 1 has served, the address of the output that it last filled. With it the
# reducer, which reads no map, can refuse partial results from elsewhere without waiting for the device.
_filled_outputs: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[int | tuple[int, int], torch.dtype], ...]:
    """The `(shape, dtype)` of work_metadata_ptrs, work_indptr, work_info_set and the three `reduce_*` buffers."""
    import torch

    # Callers size the partial results by the last one: max_seqlen_qo rows for each entry.
    tiles = batch_size * max_seqlen_qo if is_sparse else batch_size
    shapes = (2, (tiles, _WORK_INFO_FIELDS), tiles + 1, (tiles, 2), tiles)
    return ((2, torch.uint64), *((shape, torch.int32) for shape in shapes))


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
    *,
    is_cp_round_robin: bool = False,
    mla_version: int = _MLA_VERSION_V32,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
) -> None:
    """Empties the lists of work and of reductions, which then hold for any lengths.

    As in aiter, `is_causal` is a hint for dividing the work. The mask is set by the attention call's `causal`.
    """
    if num_heads_k != 1:
        raise unsupported("num_heads_k", num_heads_k, "1")
    if topk >= 0:
        raise unsupported("topk", topk, "-1; latentkv.sparse_decode takes top-k lists")
    if mla_version != _MLA_VERSION_V32:
        raise unsupported("mla_version", mla_version, f"{_MLA_VERSION_V32}, DeepSeek V3's layout")
    work_indptr.zero_()
    reduce_indptr.zero_()


def mla_decode_stage1_asm_fwd(
    Q: Tensor,
    KV: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    kv_last_page_lens: Tensor,
    num_kv_splits_indptr: Tensor | None,
    work_meta_data: Tensor | None,
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    max_seqlen_q: int,
    page_size: int,
    nhead_kv: int,
    softmax_scale: float,
    splitData: Tensor,
    splitLse: Tensor,
    output: Tensor,
    *rest: Any,
    **named: Any,
) -> None:
    """Fills `output`. With `num_kv_splits_indptr`, the first split gets the result too, and the others 0 and -inf.

    What follows `output` is `q_scale, kv_scale` in the old form. In the new one it is `lse, q_scale, kv_scale,
    g_kv_indptr, cp_world_size, cp_rank, valid_split_count, use_valid_split_count_reduce, causal`.
    """

    def run(
        lse: Tensor | None = None,
        q_scale: Tensor | None = None,
        kv_scale: Tensor | None = None,
        g_kv_indptr: Tensor | None = None,
        cp_world_size: int = 1,
        cp_rank: int = 0,
        valid_split_count: Tensor | None = None,
        use_valid_split_count_reduce: int = 0,
        causal: bool = True,
    ) -> None:
        require_axes("Q", Q, "tokens", "heads", "width")
        first_lse = _first_split("splitLse", splitLse, Q.shape[:2])
        cache = wrap_cache(KV, page_size, nhead_kv, output.shape[-1], kv_scale)
        options = {"sm_scale": softmax_scale, "q_scale": fp8_scale("q_scale", q_scale, Q), "lse": first_lse}
        options |= addressing(qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens, page_size)
        options |= masking(Q, qo_indptr, causal, g_kv_indptr, cp_world_size, cp_rank)
        if num_kv_splits_indptr is not None:
            _empty_later_splits(splitData, splitLse, output)
        attend_into(output, Q, cache, max_q_len=max_seqlen_q or None, **options)

        if num_kv_splits_indptr is not None and splitData.data_ptr() != output.data_ptr():
            splitData[:, 0] = output
        if lse is not None:
            mark_empty_rows(lse.copy_(first_lse))
        if valid_split_count is not None and use_valid_split_count_reduce:
            valid_split_count.fill_(1)
        _filled_outputs[splitData.untyped_storage()] = output.data_ptr()

    if _is_old_form(rest, named):
        run(None, *rest, **named)
    else:
        run(*rest, **named)


def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor | None,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    *rest: Any,
    **named: Any,
) -> None:
    """Follows `mla_decode_stage1_asm_fwd`, which has filled `final_output` already, and fills `final_lse`.

    What follows `max_seqlen_q` is `final_output, final_lse=None`, after `num_kv_splits` in the new form.
    """

    def run(final_output: Tensor, final_lse: Tensor | None = None, *, num_kv_splits: int = 0) -> None:
        filled = _filled_outputs.get(partial_output.untyped_storage())
        if filled is None:
            raise unsupported("partial_output", partial_output, "the splitData of mla_decode_stage1_asm_fwd")
        if filled != final_output.data_ptr():
            raise unsupported("final_output", final_output, "the output that mla_decode_stage1_asm_fwd was given")
        if final_lse is not None:
            mark_empty_rows(final_lse.copy_(_first_split("partial_lse", partial_lse, final_output.shape[:2])))

    run(*(rest[1:] if rest and isinstance(rest[0], int) else rest), **named)


def _is_old_form(rest: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether stage 1's arguments after `output` begin with `q_scale`, not `lse`."""
    if len(rest) == 1:
        return rest[0] is not None and rest[0].ndim < 2
    return len(rest) == 2 and "kv_scale" not in named


def _first_split(name: str, split_lse: Tensor, shape: torch.Size) -> Tensor:
    """The `[tokens, heads]` of a `[rows, splits, heads, 1]` that hold the whole result's `lse`."""
    tokens, heads = shape
    if split_lse.ndim not in (3, 4) or len(split_lse) < tokens or split_lse.shape[2] != heads:
        raise ValueError(f"{name} has shape {list(split_lse.shape)}; it must be [{tokens} or more, splits, {heads}, 1]")
    return split_lse[:tokens, 0].view(shape)


def _empty_later_splits(split_data: Tensor, split_lse: Tensor, output: Tensor) -> None:
    tokens, heads, width = output.shape
    if split_data.ndim != 4 or (len(split_data), *split_data.shape[2:]) != (tokens, heads, width):
        raise ValueError(
            f"splitData has shape {list(split_data.shape)}; it must be [{tokens}, splits, {heads}, {width}]"
        )
    split_data[:, 1:] = 0
    split_lse[:, 1:] = -math.inf
