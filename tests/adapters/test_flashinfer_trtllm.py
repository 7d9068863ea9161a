"""FlashInfer's trtllm_batch_decode_with_kv_cache_mla, as vLLM and SGLang call it."""

import math

import pytest
import torch

from adapter_tools import graphed
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.sparse import SparseCase
from harness.spec import Spec, named, needs_the_cpu
from latentkv.compat import flashinfer

BASE = Spec(lengths=(70, 0, 131, 1), q_len=2, page_size=32)
RAGGED = (3, 1, 0, 2)
FP8 = dict(format="fp8", q_type="fp8")
TOPK = 48


def call(case, **changes):
    spec, given = case.spec, case.arguments
    options = dict(
        query=case.q,
        kv_cache=case.pool.cache.data.unsqueeze(1),
        workspace_buffer=torch.empty(0, dtype=torch.uint8, device=case.device),
        qk_nope_head_dim=128,
        kv_lora_rank=spec.latent_dim,
        qk_rope_head_dim=spec.rope_dim,
        block_tables=given.get("block_table", given.get("indices")),
        seq_lens=given.get("seq_lens"),
        max_seq_len=max(spec.lengths),
        sparse_mla_top_k=TOPK if "indices" in given else 0,
        bmm1_scale=spec.sm_scale * given.get("q_scale", 1) * case.pool.scale,
        bmm2_scale=case.pool.scale,
        sinks=given.get("sink"),
        cum_seq_lens_q=given.get("qo_indptr"),
        return_lse=True,
    )
    return graphed(case.device, lambda: flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(**options | changes))


def check(case, out, lse, base=2):
    assert (out.dtype, out.shape) == (torch.bfloat16, (*case.shape, case.spec.latent_dim))
    assert lse.shape == (len(case.owners), case.spec.heads)
    case.check(out, lse * math.log(base))


def cut_lists(case, counts):
    """The case's lists as they were, while its own now end after `counts` entries."""
    indices = case.arguments["indices"]
    whole = indices.clone()
    indices.masked_fill_(torch.arange(TOPK, device=case.device) >= counts.view(*indices.shape[:-1], 1), -1)
    return whole


@named(
    {
        "bf16": {},
        "fp16": dict(format="fp16"),
        "fp8": FP8,
        "fp8_cache_alone": dict(format="fp8"),
        "ragged": dict(q_len=RAGGED, padding=2),
        "sinks": dict(sink=True),
        "256_wide": dict(latent_dim=256),
    }
)
def test_dense(device, changes):
    case = Case(BASE.but(**changes), device)
    check(case, *call(case, backend="trtllm-gen"))


def test_the_second_scale_multiplies_a_16_bit_result(device):
    case = Case(BASE, device)
    out, lse = call(case, bmm2_scale=0.3)
    case.check(out.double().div(0.3).half(), lse * math.log(2))


def test_scales_on_the_device(device):
    case = Case(BASE.but(**FP8), device)
    scales = torch.tensor([case.spec.sm_scale * case.arguments["q_scale"], 1], device=device) * case.pool.scale
    check(case, *call(case, bmm1_scale=scales[0], bmm2_scale=scales[1:]))


@pytest.mark.parametrize(
    ("q_len", "changes", "base"),
    [
        (2, {}, 2),
        (RAGGED, {}, math.e),
        (2, dict(backend="cute-dsl"), math.e),
        (2, dict(backend="cute-dsl", return_lse_base="base2"), 2),
        (2, dict(return_lse_base="basee"), math.e),
    ],
)
def test_the_base_of_the_lse(device, q_len, changes, base):
    case = Case(BASE.but(q_len=q_len), device)
    check(case, *call(case, **changes), base)


@pytest.mark.parametrize("flat", [False, True])
def test_given_outputs_a_list_of_sinks_and_two_tables(device, flat):
    case = Case(BASE.but(sink=True), device)
    given = dict(out=case.out.tensor, lse=case.lse.tensor.flatten(0, 1) if flat else case.lse.tensor)
    tables = dict(block_tables=case.arguments["block_table"][:, None].repeat(1, 2, 1), uses_shared_paged_kv_idx=False)
    out, lse = call(case, kv_cache=case.pool.cache.data, sinks=[case.arguments["sink"]], **given, **tables)
    assert out is given["out"]
    assert lse is given["lse"]
    case.check(out, lse * math.log(2))


def test_batch_invariance(device):
    case = Case(BASE.but(lengths=(3000, 70), batch_invariant=True), device)
    assert_same_bits(call(case, batch_invariant=True, return_lse=False), case.call())


@pytest.mark.parametrize("q_len", [3, RAGGED])
@pytest.mark.parametrize("rank", [0, 2])
def test_context_parallelism_masks_global_positions(device, q_len, rank):
    totals = (210, 1, 392, 4)  # the second is padding, of which no rank holds a token
    held = [len(range(rank, total, 3)) * (total > 1) for total in totals]
    case = Case(BASE.but(lengths=tuple(held), q_len=q_len, mask="visible"), device)
    case.visible[:] = [
        min(len(range(rank, total - later, 3)), own)
        for total, own, count in zip(totals, held, case.spec.q_lens, strict=True)
        for later in reversed(range(count))
    ]
    sharding = dict(enable_dcp=True, cp_world=3, cp_rank=rank, causal_seqlens_kv_global=case.indices(totals))
    check(case, *call(case, backend="cute-dsl", **sharding), math.e)


@named({"bf16": {}, "fp8": FP8, "ragged": dict(q_len=RAGGED)})
def test_a_list_ends_at_its_tokens_causal_length(device, changes):
    case = SparseCase(BASE.but(**changes), device, TOPK)
    lengths = (20, 0, 131, 1)
    ends = zip(lengths, case.spec.q_lens, strict=True)
    whole = cut_lists(case, case.indices([end - later for end, count in ends for later in reversed(range(count))]))
    check(case, *call(case, block_tables=whole, seq_lens=case.indices(lengths), backend="trtllm-gen"))


@pytest.mark.parametrize(
    ("changes", "name"), [(dict(rope_dim=0), "sparse_mla_top_k_lens"), (dict(format="fp8_ds_mla"), "seq_lens")]
)
def test_a_length_for_each_list(device, changes, name):
    case = SparseCase(BASE.but(**changes), device, TOPK)
    counts = case.indices([7, 48, 0, 3, 30, 0, 48, 48])
    check(case, *call(case, block_tables=cut_lists(case, counts), **{name: counts}))


def test_656_byte_rows_with_whole_lists(device):
    case = SparseCase(BASE.but(format="fp8_ds_mla"), device, TOPK)
    for lengths in (None, case.indices([1] * 4)):
        check(case, *call(case, seq_lens=lengths, kv_scale_format="arbitrary_fp32"))


@needs_the_cpu
def test_refusals():
    dense, fp8 = Case(BASE, "cpu"), Case(BASE.but(**FP8), "cpu")
    sparse = SparseCase(BASE.but(format="fp8_ds_mla"), "cpu", TOPK)
    no_rope = SparseCase(BASE.but(format="fp8_ds_mla", rope_dim=0), "cpu", TOPK)
    table, lengths, codes = dense.arguments["block_table"], dense.arguments["seq_lens"], fp8.pool.cache.data
    two_tables = dict(block_tables=torch.stack([table, table.flip(0)], 1), uses_shared_paged_kv_idx=False)
    for case, changes, error, message in [
        (dense, dict(backend="fa3"), ValueError, "backend is 'fa3'"),
        (dense, dict(backend="cake"), NotImplementedError, "return_lse_base is None"),
        (dense, dict(query=dense.q[0]), ValueError, r"query has shape \[2, 16, 576\]"),
        (dense, dict(qk_rope_head_dim=0), ValueError, "kv_lora_rank . qk_rope_head_dim, 512"),
        (dense, dict(kv_cache=dense.pool.cache.data[:, :, None]), ValueError, "kv_cache has shape"),
        (dense, dict(seq_lens=None), ValueError, "seq_lens is None"),
        (dense, dict(cp_world=2), ValueError, "enable_dcp is False"),
        (dense, dict(enable_dcp=True), ValueError, "causal_seqlens_kv_global is None"),
        (dense, dict(bmm1_scale=torch.ones(1)), TypeError, "bmm1_scale is a tensor"),
        (dense, dict(lse=torch.empty(4, 16)), ValueError, r"lse has shape \[4, 16\]"),
        (dense, dict(out=dense.out.tensor.to(torch.float8_e4m3fn)), NotImplementedError, "the output's dtype"),
        (dense, two_tables, ValueError, r"block_table\[0, 0\] is -1"),
        (fp8, dict(bmm2_scale=0.0), ValueError, "bmm2_scale is 0.0"),
        (fp8, dict(kv_cache=codes.view(torch.float8_e5m2)), TypeError, "kv_cache has dtype torch.float8_e5m2"),
        (fp8, dict(query=fp8.q.view(torch.float8_e5m2)), TypeError, "query has dtype torch.float8_e5m2"),
        (fp8, dict(kv_cache=codes.view(torch.uint8)), NotImplementedError, "kv_cache has rows of 576 bytes"),
        (sparse, dict(sparse_mla_top_k=64), ValueError, "block_tables has shape"),
        (sparse, dict(sparse_mla_top_k_lens=lengths), ValueError, r"sparse_mla_top_k_lens has shape \[4\]"),
        (no_rope, {}, NotImplementedError, "qk_rope_head_dim is 0"),
    ]:
        with pytest.raises(error, match=message):
            call(case, **changes)
