"""The calls to aiter, AMD's own library, as a peer."""

from __future__ import annotations

import importlib
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from types import ModuleType

    from latentkv.bench.inputs import Inputs
    from latentkv.bench.peers import Calls, Variants

# As mla_decode_fwd names the buffers, in the order of their sizes.
_PLAN = ("work_meta_data", "work_indptr", "work_info_set", "reduce_indptr", "reduce_final_map", "reduce_partial_map")


def variants(mla: ModuleType, inputs: Inputs) -> Variants:
    """On pages of one token, since some of its kernels ignore the size. Rounding to its fp8 is left out of its time."""
    aiter, case = importlib.import_module("aiter"), inputs.case
    if case.heads % 16 or case.q_len > 4 or (case.latent_dim, case.rope_dim) != (512, 64):
        raise NotImplementedError("it takes a multiple of 16 heads, up to 4 query tokens, and rows of 512 + 64")
    q, out = inputs.q.flatten(0, 1), inputs.out.flatten(0, 1)
    caches = [cache.data[:, :, None] for cache in inputs.caches]
    options: dict[str, Any] = {"sm_scale": case.sm_scale}
    precision = "bf16"
    if case.format != "bf16":
        # It reads only the GPU's own fp8. The cache's codes are far from the largest, so either type holds them.
        q, caches = q.to(aiter.dtypes.fp8), [cache.bfloat16().to(aiter.dtypes.fp8) for cache in caches]
        options |= {"q_scale": torch.ones_like(inputs.caches[0].scale), "kv_scale": inputs.caches[0].scale}
        precision = "an fp8 cache and query"

    qo_indptr = torch.arange(case.batch + 1, dtype=torch.int32, device=q.device) * case.q_len
    kv_indptr = torch.tensor([0, *case.lengths], device=q.device).cumsum(0).int()
    last_page_lens = torch.ones_like(inputs.seq_lens)
    addressing = (qo_indptr, kv_indptr, inputs.block_table[inputs.used_entries], last_page_lens, case.q_len)

    def calls(**plan: torch.Tensor) -> Calls:
        def run(cache: torch.Tensor) -> torch.Tensor:
            mla.mla_decode_fwd(q, cache, out, *addressing, **options, **plan)
            return out

        return [partial(run, cache) for cache in caches]

    yield precision, calls()

    sizes = aiter.get_mla_metadata_info_v1(case.batch, case.q_len, case.heads, q.dtype, q.dtype, is_sparse=False)
    buffers = [torch.empty(shape, dtype=dtype, device=q.device) for shape, dtype in sizes]
    pointers, work_indptr, work_info_set, *reductions = buffers
    aiter.get_mla_metadata_v1(
        *(qo_indptr, kv_indptr, last_page_lens, case.heads, 1, True),
        *(pointers, work_info_set, work_indptr, *reductions),  # it takes the middle two the other way round
        max_seqlen_qo=case.q_len,
        uni_seqlen_qo=case.q_len,
        dtype_q=q.dtype,
        dtype_kv=q.dtype,
    )
    yield f"{precision}, persistent", calls(**dict(zip(_PLAN, buffers, strict=True)))
