"""Other libraries, called as their users call them, on the nearest thing to the case that they take.

Planning that a peer can do ahead is done ahead, outside its time.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

import latentkv as lkv
from latentkv._formats import INDEX_FORMATS
from latentkv.bench import aiter_calls, indexer
from latentkv.bench.cases import Case, Kind
from latentkv.bench.inputs import Inputs, causal_mask

# One call for each copy of the cache. Each returns the output, with the elements of `Inputs.out`.
Calls = list[Callable[[], torch.Tensor]]
# A peer's ways to do the job, by name. Only the fastest counts.
Variants = Iterator[tuple[str, Calls]]


@dataclass(frozen=True)
class Peer:
    name: str
    devices: tuple[str, ...]
    module: str
    variants: Callable[[ModuleType, Any], Variants]  # of the inputs of its kind of case
    page_size: int | None = None  # the only one it takes
    formats: tuple[str, ...] = ("bf16",)
    sparse_formats: tuple[str, ...] = ()
    kind: Kind = "decode"

    def nearest_case(self, case: Case) -> Case | None:
        """A dense cache that it can't read becomes one of its first format. It rounds the query itself."""
        if case.kind != self.kind or (case.topk and case.format not in self.sparse_formats):
            return None
        format = case.format if case.topk or case.format in self.formats else self.formats[0]
        page_size = self.page_size or case.page_size
        return replace(case, format=format, page_size=page_size, padded_scales=True, separate_rope=False, query=None)

    def installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None


def _weigh(scores: torch.Tensor, kv: torch.Tensor, hidden: torch.Tensor | None, latent_dim: int) -> torch.Tensor:
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    return scores.softmax(-1) @ kv[..., :latent_dim]


def _bmm(q: torch.Tensor, kv: torch.Tensor, hidden: torch.Tensor | None, latent_dim: int) -> torch.Tensor:
    return _weigh(q @ kv.mT, kv, hidden, latent_dim)


def _bmm_tokens_first(q: torch.Tensor, kv: torch.Tensor, hidden: torch.Tensor | None, latent_dim: int) -> torch.Tensor:
    return _weigh((kv @ q.mT).mT, kv, hidden, latent_dim)


def _sdpa(q: torch.Tensor, kv: torch.Tensor, hidden: torch.Tensor | None, latent_dim: int) -> torch.Tensor:
    # The fused kernel needs values as wide as the keys, which is cheaper than to do without it.
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(q[:, None], kv[:, None], kv[:, None], None if hidden is None else ~hidden, scale=1.0)
    return out[:, 0, :, :latent_dim]


def _pytorch(_torch: ModuleType, inputs: Inputs) -> Variants:
    """Over an unpaged cache that is already in the variant's dtype, with the scale already in the query."""
    case, device = inputs.case, inputs.q.device
    # Equal lengths make one batched call. Unequal ones make a call each, which costs less than padding.
    groups = [slice(0, case.batch)] if len(set(case.lengths)) == 1 else [slice(r, r + 1) for r in range(case.batch)]
    masks = [
        causal_mask(case.q_len, case.lengths[group.start], device).repeat_interleave(case.heads, dim=0)
        if case.q_len > 1
        else None
        for group in groups
    ]

    def run(attend: Callable[..., torch.Tensor], q: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        outs = [attend(q[g], kv, mask, case.latent_dim) for g, kv, mask in zip(groups, cache, masks, strict=True)]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    on_cpu = device.type == "cpu"
    ways = {"bmm": _bmm, "transposed bmm": _bmm_tokens_first, "SDPA": _sdpa} if on_cpu else {"bmm": _bmm}
    rows = inputs.caches[0].data.flatten(0, 1)
    unpaged = [torch.stack([rows[inputs.slots(r)] for r in range(group.start, group.stop)]) for group in groups]
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16} if on_cpu else {"bf16": torch.bfloat16}
    for dtype_name, dtype in dtypes.items():
        q = (inputs.q.flatten(1, 2).float() * case.sm_scale).to(dtype)
        count = max(2, len(inputs.caches) * 2 // dtype.itemsize)
        caches = [[kv.to(dtype, copy=True) for kv in unpaged] for _ in range(count)]
        for way, attend in ways.items():
            yield f"{way}, {dtype_name}", [partial(run, attend, q, cache) for cache in caches]


def _flash_mla(flash_mla: ModuleType, inputs: Inputs) -> Variants:
    # Old releases plan here. New ones ignore these arguments and plan in the first call, which is not timed.
    case = inputs.case
    schedule, splits = flash_mla.get_mla_metadata(inputs.seq_lens, case.q_len * case.heads, 1)
    addressing = (inputs.block_table, inputs.seq_lens, case.latent_dim, schedule, splits)

    def run(cache: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = flash_mla.flash_mla_with_kvcache(
            inputs.q, cache, *addressing, softmax_scale=case.sm_scale, causal=case.q_len > 1
        )[0]
        return out

    yield "bf16", [partial(run, cache.data[:, :, None]) for cache in inputs.caches]


def _flash_mla_fp8(flash_mla: ModuleType, inputs: Inputs) -> Variants:
    """Rounding the query to fp8 is left out of its time."""
    case = inputs.case
    plan = flash_mla.get_mla_metadata_dense_fp8(inputs.seq_lens, case.q_len * case.heads, 1)
    q, scale = inputs.q.to(torch.float8_e4m3fn), inputs.caches[0].scale
    arguments = (inputs.block_table, inputs.seq_lens, case.latent_dim, *plan, case.sm_scale, case.q_len > 1)
    scales = (torch.ones_like(scale), scale)

    def run(cache: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = flash_mla.flash_mla_with_kvcache_fp8(q, cache, *arguments, *scales)[0]
        return out

    yield "an fp8 cache and query", [partial(run, cache.data[:, :, None]) for cache in inputs.caches]


def _flash_mla_sparse_decode(flash_mla: ModuleType, inputs: Inputs) -> Variants:
    """Padding the query to 64 heads is left out of its time."""
    case, plan = inputs.case, flash_mla.get_mla_metadata()[0]
    q = torch.nn.functional.pad(inputs.q, (0, 0, 0, -case.heads % 64))
    options = {"softmax_scale": case.sm_scale, "is_fp8_kvcache": True}
    unpaged = (None, None, case.latent_dim, plan)

    def run(cache: torch.Tensor, **lists: Any) -> torch.Tensor:
        out: torch.Tensor = flash_mla.flash_mla_with_kvcache(q, cache, *unpaged, **options, **lists)[0]
        return out[:, :, : case.heads]

    caches = [cache.data[:, :, None] for cache in inputs.caches]
    if inputs.window is None or inputs.sink is None:
        yield "sparse decode", [partial(run, cache, indices=inputs.indices) for cache in caches]
        return
    sink = torch.nn.functional.pad(inputs.sink, (0, -case.heads % 64))
    both = partial(run, indices=inputs.window_slots, extra_indices_in_kvcache=inputs.indices, attn_sink=sink)
    pairs = zip(inputs.window.caches, caches, strict=True)
    yield "sparse decode", [partial(both, recent.data[:, :, None], extra_k_cache=cache) for recent, cache in pairs]


def _flash_mla_sparse_prefill(flash_mla: ModuleType, inputs: Inputs) -> Variants:
    assert inputs.indices is not None
    case, q, indices = inputs.case, inputs.q.flatten(0, 1), inputs.indices.flatten(0, 1)[:, None]

    def run(rows: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = flash_mla.flash_mla_sparse_fwd(q, rows, indices, case.sm_scale)[0]
        return out

    yield "sparse prefill", [partial(run, cache.data.view(-1, 1, case.width)) for cache in inputs.caches]


def _vllm_flash_mla(flash_mla: ModuleType, inputs: Inputs) -> Variants:
    if inputs.case.format == "bf16":
        return (_flash_mla_sparse_prefill if inputs.case.topk else _flash_mla)(flash_mla, inputs)
    return (_flash_mla_sparse_decode if inputs.case.topk else _flash_mla_fp8)(flash_mla, inputs)


def _flashinfer(mla: ModuleType, inputs: Inputs) -> Variants:
    case, device = inputs.case, inputs.q.device
    wrapper = mla.BatchMLAPagedAttentionWrapper(torch.empty(128 << 20, dtype=torch.uint8, device=device))
    wrapper.plan(
        qo_indptr=torch.arange(case.batch + 1, dtype=torch.int32, device=device) * case.q_len,
        kv_indptr=torch.tensor([0, *case.page_counts], device=device).cumsum(0).int(),
        kv_indices=inputs.block_table[inputs.used_entries],
        kv_len_arr=inputs.seq_lens,
        num_heads=case.heads,
        head_dim_ckv=case.latent_dim,
        head_dim_kpe=case.rope_dim,
        page_size=case.page_size,
        causal=case.q_len > 1,
        sm_scale=case.sm_scale,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )
    widths = [case.latent_dim, case.rope_dim]
    q = inputs.q.flatten(0, 1).split(widths, dim=-1)
    yield "bf16", [partial(wrapper.run, *q, *cache.data.split(widths, dim=-1)) for cache in inputs.caches]


def _flash_attention(flash: ModuleType, inputs: Inputs) -> Variants:
    # It takes the rope parts as query and key, the latent as value, and the query's latent as `qv`.
    case = inputs.case
    widths = [case.latent_dim, case.rope_dim]
    q_latent, q_rope = inputs.q.split(widths, dim=-1)
    shared = {"cache_seqlens": inputs.seq_lens, "causal": case.q_len > 1, "num_splits": 0}
    schedule = flash.get_scheduler_metadata(
        batch_size=case.batch,
        max_seqlen_q=case.q_len,
        max_seqlen_k=inputs.block_table.shape[1] * case.page_size,
        num_heads_q=case.heads,
        num_heads_kv=1,
        headdim=case.rope_dim,
        headdim_v=case.latent_dim,
        page_size=case.page_size,
        **shared,
    )
    attend = partial(
        flash.flash_attn_with_kvcache,
        qv=q_latent,
        page_table=inputs.block_table,
        softmax_scale=case.sm_scale,
        scheduler_metadata=schedule,
        **shared,
    )
    parts = [cache.data[:, :, None].split(widths, dim=-1) for cache in inputs.caches]
    yield "bf16", [partial(attend, q_rope, rope, latent) for latent, rope in parts]


def _vllm_flash_attention(flash: ModuleType, inputs: Inputs) -> Variants:
    """As vLLM's back end calls it under graphs, with at most 32 splits."""
    case = inputs.case
    widths = [case.latent_dim, case.rope_dim]
    q_latent, q_rope = inputs.q.flatten(0, 1).split(widths, dim=-1)
    starts = torch.arange(case.batch + 1, dtype=torch.int32, device=q_rope.device) * case.q_len
    shared = {
        "max_seqlen_q": case.q_len,
        "max_seqlen_k": max(case.lengths),
        "cu_seqlens_q": starts,
        "causal": True,
        "num_splits": 32,
    }
    schedule = flash.get_scheduler_metadata(
        batch_size=case.batch,
        num_heads_q=case.heads,
        num_heads_kv=1,
        headdim=case.rope_dim,
        headdim_v=case.latent_dim,
        cache_seqlens=inputs.seq_lens,
        page_size=case.page_size,
        **shared,
    )
    attend = partial(
        flash.flash_attn_varlen_func,
        q_v=q_latent,
        seqused_k=inputs.seq_lens,
        block_table=inputs.block_table,
        softmax_scale=case.sm_scale,
        scheduler_metadata=schedule,
        fa_version=3,
        **shared,
    )
    parts = [cache.data[:, :, None].split(widths, dim=-1) for cache in inputs.caches]
    yield "bf16", [partial(attend, q_rope, rope, latent) for latent, rope in parts]


def _vllm_amx(ops: ModuleType, inputs: Inputs) -> Calls:
    case = inputs.case
    q, out = inputs.q[:, 0], inputs.out[:, 0]
    # As many splits as vLLM's back end asks for: a power of two that leaves about 512 tokens each, up to two a thread.
    splits = min(1 << (max(1, max(case.lengths) // 512) - 1).bit_length(), 2 * torch.get_num_threads())
    partials = torch.zeros(case.batch, case.heads, splits, case.latent_dim + 1)
    slots = (inputs.block_table[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1).int()
    addressing = (slots, torch.arange(case.batch), inputs.seq_lens.long())
    no_new_token, no_extras = (None, None, None), (0.0, False, 0, None, None)

    def run(keys: torch.Tensor) -> torch.Tensor:
        values = keys[..., : case.latent_dim]
        ops.cpu_mla_decode(q, keys, values, out, *no_new_token, partials, *addressing, case.sm_scale, *no_extras)
        return out

    return [partial(run, cache.data.view(-1, 1, case.width)) for cache in inputs.caches]


def _vllm(ops: ModuleType, inputs: Inputs) -> Variants:
    case = inputs.case
    if (case.q_len, case.latent_dim, case.rope_dim) != (1, 512, 64):
        raise NotImplementedError("it takes one query token, and rows of 512 + 64")
    if hasattr(ops, "cpu_mla_decode") and "amx" in lkv.system_info()["cpu"]["available"]:
        yield "its AMX kernel", _vllm_amx(ops, inputs)
    if not hasattr(ops, "mla_decode_kvcache_cpu"):
        ops = importlib.import_module("vllm._cpu_ops")  # where some versions keep it
    q, out = inputs.q[:, 0], inputs.out[:, 0]

    def run(cache: torch.Tensor) -> torch.Tensor:
        ops.mla_decode_kvcache_cpu(out, q, cache, case.sm_scale, inputs.block_table, inputs.seq_lens)
        return out

    yield "its reference kernel", [partial(run, cache.data) for cache in inputs.caches]


PEERS = (
    Peer("PyTorch", ("cpu", "cuda", "hip"), "torch", _pytorch, page_size=64),
    Peer("FlashMLA", ("cuda",), "flash_mla", _flash_mla, page_size=64),
    Peer("FlashInfer", ("cuda",), "flashinfer.mla", _flashinfer),
    Peer("FA3", ("cuda",), "flash_attn_interface", _flash_attention),
    Peer(
        "vLLM FlashMLA",
        ("cuda",),
        "vllm.v1.attention.ops.flashmla",
        _vllm_flash_mla,
        page_size=64,
        formats=("bf16", "fp8"),
        sparse_formats=("bf16", "fp8_ds_mla", "fp8_ds_v4"),
    ),
    Peer("vLLM FA3", ("cuda",), "vllm.vllm_flash_attn", _vllm_flash_attention),
    Peer("aiter", ("hip",), "aiter.mla", aiter_calls.variants, page_size=1, formats=("bf16", "fp8", "fp8_fnuz")),
    Peer("vLLM", ("cpu",), "vllm._custom_ops", _vllm, page_size=16),
    Peer("PyTorch", ("cpu", "hip"), "torch", indexer.pytorch, formats=INDEX_FORMATS, kind="index"),
    Peer(
        "DeepGEMM",
        ("cuda",),
        "vllm.third_party.deep_gemm",
        indexer.deep_gemm,
        page_size=64,
        formats=("fp8_index",),
        sparse_formats=("fp8_index",),
        kind="index",
    ),
)


def installed_peers(device: str) -> list[Peer]:
    return [peer for peer in PEERS if device in peer.devices and peer.installed()]
