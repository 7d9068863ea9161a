"""flashinfer.decode: MLA over a block table or top-k lists, with no plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from latentkv.compat._common import ds_mla_cache, keep_first, require_axes, require_dtype, unsupported
from latentkv.compat.flashinfer._call import Call, one_sink, require_choice
from latentkv.compat.flashinfer._scales import with_bmm_scales
from latentkv.integrations.context_parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["trtllm_batch_decode_with_kv_cache_mla"]

_BACKENDS = ("auto", "trtllm-gen", "cute-dsl", "xqa", "cake", "cudnn", "sparse")


def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    sinks: Tensor | Sequence[Tensor] | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Causal attention over `block_tables`, or with `sparse_mla_top_k` over the slots that it lists for each token.

    `query` is `[batch, q_len, heads, width]`, or `[tokens, heads, width]` with `cum_seq_lens_q`. Returns `out`, or
    `(out, lse)` with `lse` `[tokens, heads]`. Arguments that only choose, feed or approximate a kernel are not read.
    """
    import torch

    require_choice("backend", backend, *_BACKENDS)
    require_choice("return_lse_base", return_lse_base, None, "base2", "basee")
    require_axes("query", query, *(("batch", "q_len") if cum_seq_lens_q is None else ("tokens",)), "heads", "width")
    if query.shape[-1] != kv_lora_rank + qk_rope_head_dim:
        raise ValueError(
            f"query has shape {list(query.shape)}; its last axis must be kv_lora_rank + qk_rope_head_dim, "
            f"{kv_lora_rank + qk_rope_head_dim}"
        )
    if not enable_dcp and (cp_world, cp_rank, causal_seqlens_kv_global is None) != (1, 0, True):
        raise ValueError("enable_dcp is False; it must be True with cp_world, cp_rank or causal_seqlens_kv_global")
    call = _call_for(query, kv_cache, kv_lora_rank, bmm1_scale, bmm2_scale)

    addressing: dict[str, Any]
    if sparse_mla_top_k > 0:
        if enable_dcp:
            raise ValueError(f"enable_dcp is True; with sparse_mla_top_k {sparse_mla_top_k} it must be False")
        counts = sparse_mla_top_k_lens
        if counts is None and seq_lens is not None and not batch_invariant:
            counts = _list_lengths(query, seq_lens, cum_seq_lens_q, call.cache.format == "fp8_ds_mla")
        addressing = {"indices": _lists(query, block_tables, sparse_mla_top_k, counts)}
    else:
        if seq_lens is None:
            raise ValueError("seq_lens is None; it must be given unless sparse_mla_top_k is")
        if sparse_mla_top_k_lens is not None:
            raise ValueError("sparse_mla_top_k_lens is given; it must be None unless sparse_mla_top_k is above 0")
        addressing = {
            "block_table": block_tables if uses_shared_paged_kv_idx else _shared_table(block_tables),
            "seq_lens": seq_lens,
            "qo_indptr": cum_seq_lens_q,
            "max_q_len": None if cum_seq_lens_q is None else max_q_len or None,
        }
        if enable_dcp:
            shard = Shard(cp_rank, cp_world)
            addressing["visible"] = _visible(query, shard, seq_lens, causal_seqlens_kv_global, cum_seq_lens_q)

    if lse is None and return_lse:
        lse = query.new_empty((query.shape[:-2].numel(), query.shape[-2]), dtype=torch.float32)
    base_e = lse is not None and _lse_is_natural(return_lse_base, backend, enable_dcp or cum_seq_lens_q is not None)
    options = {"sink": one_sink(sinks), "batch_invariant": batch_invariant}
    out = call.run(out, torch.bfloat16, _shaped_as(query, lse), base_e, **addressing, **options)
    return (out, lse) if return_lse else out


def _call_for(
    query: Tensor, kv_cache: Tensor, latent_dim: int, bmm1_scale: float | Tensor, bmm2_scale: float | Tensor
) -> Call:
    import torch

    if kv_cache.ndim != 3 and (kv_cache.ndim != 4 or kv_cache.shape[1] != 1):
        raise ValueError(
            f"kv_cache has shape {list(kv_cache.shape)}; it must be [pages, page_size, row] or "
            "[pages, 1, page_size, row]"
        )
    rows = kv_cache.flatten(1, -2)
    require_dtype("query", query, "bfloat16", "float16", "float32", "float8_e4m3fn")
    require_dtype("kv_cache", rows, "bfloat16", "float16", "float32", "float8_e4m3fn", "uint8")
    if rows.dtype != torch.uint8:
        return with_bmm_scales(query, rows, latent_dim, bmm1_scale, bmm2_scale)
    if query.shape[-1] == latent_dim:
        raise unsupported("qk_rope_head_dim", 0, "64 for a cache of uint8, which is in DeepSeek V3.2's layout")
    for name, scale in (("bmm1_scale", bmm1_scale), ("bmm2_scale", bmm2_scale)):
        if isinstance(scale, torch.Tensor):
            raise TypeError(f"{name} is a tensor; with a cache of uint8 it must be a float")
    options = {"sm_scale": bmm1_scale, "q_scale": 1.0 if query.element_size() == 1 else None}
    return Call(query, ds_mla_cache("kv_cache", rows, latent_dim), options, float(bmm2_scale))


def _shared_table(block_tables: Tensor) -> Tensor:
    """MLA's values lie in its keys' rows. Where the two tables differ the page becomes -1, which decode reports."""
    if block_tables.ndim != 3 or block_tables.shape[1] != 2:
        raise ValueError(
            f"block_tables has shape {list(block_tables.shape)}; without uses_shared_paged_kv_idx it must be "
            "[batch, 2, pages]"
        )
    keys, values = block_tables.unbind(1)
    return keys.masked_fill(keys != values, -1)


def _require_batch(name: str, lengths: Tensor, query: Tensor, qo_indptr: Tensor | None) -> None:
    batch = len(query) if qo_indptr is None else len(qo_indptr) - 1
    if lengths.shape != (batch,):
        raise ValueError(f"{name} has shape {list(lengths.shape)}; it must be [{batch}], one for each request")


def _visible(
    query: Tensor, shard: Shard, seq_lens: Tensor, global_lens: Tensor | None, qo_indptr: Tensor | None
) -> Tensor:
    """The mask is on global positions. A padding request may have a global length and no local tokens."""
    import torch

    if global_lens is None:
        raise ValueError("causal_seqlens_kv_global is None; with enable_dcp it must give the lengths over all ranks")
    _require_batch("seq_lens", seq_lens, query, qo_indptr)
    _require_batch("causal_seqlens_kv_global", global_lens, query, qo_indptr)
    counts = shard.visible(global_lens, query.shape[-3], qo_indptr)
    if qo_indptr is None:
        return counts.minimum(seq_lens[:, None])
    if not len(seq_lens):
        return counts
    tokens = torch.arange(len(query), dtype=qo_indptr.dtype, device=query.device)
    return counts.minimum(seq_lens[torch.searchsorted(qo_indptr[1:-1].contiguous(), tokens, right=True)])


def _list_lengths(query: Tensor, seq_lens: Tensor, qo_indptr: Tensor | None, packed_rows: bool) -> Tensor | None:
    """A token's list ends at its causal length. Over 656-byte rows only lengths given for each token count."""
    if packed_rows and seq_lens.numel() == query.shape[:-2].numel():
        return seq_lens
    _require_batch("seq_lens", seq_lens, query, qo_indptr)
    return None if packed_rows else Shard(0, 1).visible(seq_lens, query.shape[-3], qo_indptr)


def _lists(query: Tensor, block_tables: Tensor, top_k: int, counts: Tensor | None) -> Tensor:
    tokens = query.shape[:-2]
    if block_tables.shape != (*tokens, top_k):
        raise ValueError(
            f"block_tables has shape {list(block_tables.shape)}; with sparse_mla_top_k it must be {[*tokens, top_k]}"
        )
    if counts is None:
        return block_tables
    if counts.numel() != tokens.numel():
        raise ValueError(
            f"sparse_mla_top_k_lens has shape {list(counts.shape)}; it must be [{tokens.numel()}], one for each token"
        )
    return keep_first(block_tables, counts.reshape(tokens))


def _lse_is_natural(base: str | None, backend: str, needs_cute_dsl: bool) -> bool:
    """Unless it is named, the base is that of the kernel that FlashInfer would take."""
    if base is not None:
        return base == "basee"
    if backend == "cake":
        raise unsupported("return_lse_base", base, "'base2' or 'basee' for backend 'cake', whose kernels differ in it")
    return backend == "cute-dsl" or (backend == "auto" and needs_cute_dsl)


def _shaped_as(query: Tensor, lse: Tensor | None) -> Tensor | None:
    if lse is None or lse.shape == query.shape[:-1]:
        return lse
    flat = (query.shape[:-2].numel(), query.shape[-2])
    if lse.shape != flat:
        raise ValueError(f"lse has shape {list(lse.shape)}; it must be {list(flat)} or {list(query.shape[:-1])}")
    return lse.view(query.shape[:-1])
