"""FlashMLA's calls, old and new."""

import math

import pytest
import torch

from adapter_tools import from_plus_infinity, graphed
from harness.cases import Case
from harness.checker import assert_same_bits, check_result
from harness.sparse import SparseCase
from harness.spec import Spec, named
from latentkv.compat import flash_mla

BASE = Spec(lengths=(70, 0, 131, 1), q_len=2, cache_axes=4, scale_tensors=True)
TOPK = 48


def k_cache_of(case):
    cache = case.pool.cache
    return cache.data.view(cache.pages, cache.page_size, 1, -1)


def call(case, function=flash_mla.flash_mla_with_kvcache, **changes):
    given = case.arguments
    options = dict(
        q=case.q,
        k_cache=k_cache_of(case),
        block_table=given.get("block_table"),
        cache_seqlens=given.get("seq_lens"),
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        num_splits=None,
        softmax_scale=case.spec.sm_scale,
    )
    if "indices" in given:
        options["indices"] = given["indices"]
    else:
        options["causal"] = case.spec.mask == "causal"
    if case.spec.format == "fp8_ds_mla":
        options["is_fp8_kvcache"] = True
    return graphed(case.device, lambda: function(**options | changes))


def check(case, out, lse):
    assert lse.shape == (len(case.lengths), case.spec.heads, case.spec.q_len)
    assert lse.is_contiguous()
    case.check(out, from_plus_infinity(lse).mT)


def sparse_case(device, **changes):
    return SparseCase(BASE.but(**dict(format="fp8_ds_mla") | changes), device, TOPK)


@named(
    {
        "causal": {},
        "not_causal": dict(mask="none"),
        "fp16": dict(format="fp16"),
        "656_bytes": dict(format="fp8_ds_mla"),
        "no_rope": dict(rope_dim=0),
        "128_heads": dict(heads=128, q_len=1),
    }
)
def test_dense(device, changes):
    case = Case(BASE.but(**changes), device)
    check(case, *call(case))


def test_the_old_form_with_its_defaults(device):
    case = Case(BASE.but(sm_scale=576**-0.5, mask="none"), device)
    lengths = case.arguments["seq_lens"]
    schedule, splits = flash_mla.get_mla_metadata(lengths, 2 * 16, 1, num_heads_q=16)
    assert (schedule.shape[1], splits.shape) == (8, (5,))
    assert (schedule.dtype, splits.dtype, splits.device) == (torch.int32, torch.int32, lengths.device)
    table = case.arguments["block_table"]
    check(case, *flash_mla.flash_mla_with_kvcache(case.q, k_cache_of(case), table, lengths, 512, schedule, splits))


def test_each_kv_head_serves_its_group(device):
    cases = [Case(BASE.but(heads=5, seed=seed), device) for seed in range(3)]
    q, k_cache = torch.cat([case.q for case in cases], 2), torch.cat([k_cache_of(case) for case in cases], 2)
    out, lse = call(cases[0], q=q, k_cache=k_cache)
    for case, group_out, group_lse in zip(cases, out.chunk(3, 2), lse.chunk(3, 1), strict=True):
        check(case, group_out, group_lse.contiguous())


def test_dense_fp8(device):
    case = Case(BASE.but(format="fp8", q_type="fp8"), device)
    scales = dict(descale_q=case.arguments["q_scale"], descale_k=case.pool.cache.scale)
    check(case, *call(case, flash_mla.flash_mla_with_kvcache_fp8, **scales))


@pytest.mark.parametrize("format", ["fp8_ds_mla", "bf16"])
def test_sparse_skips_negative_and_too_large_slots(device, format):
    case = sparse_case(device, format=format)
    indices, cache = case.arguments["indices"], case.pool.cache
    check(case, *call(case, indices=indices.masked_fill(indices == -5, cache.pages * cache.page_size)))


def test_a_second_cache_and_top_k_lengths(device):
    case = sparse_case(device)
    indices = case.arguments["indices"]
    first, second = (half.clone() for half in indices.chunk(2, -1))
    lengths = torch.tensor([[7, 3, 0, 24], [24, 0, 11, 9]], dtype=torch.int32, device=device)
    for half, kept in zip(indices.chunk(2, -1), lengths, strict=True):
        half.masked_fill_(torch.arange(TOPK // 2, device=device) >= kept[:, None, None], -1)
    other_pages = k_cache_of(case).view(-1, 2, 1, 656)
    extra = dict(extra_k_cache=other_pages, extra_indices_in_kvcache=second, extra_topk_length=lengths[1])
    check(case, *call(case, indices=first, topk_length=lengths[0], **extra))


def test_the_sink_scales_the_output_and_stays_out_of_the_lse(device):
    case = sparse_case(device)
    sink = torch.tensor([-math.inf, math.inf, 60, *range(-4, 9)], device=device)
    out, lse = call(case, attn_sink=sink)
    assert_same_bits(lse, call(case)[1])
    assert not out[:, :, 1].any()

    case.arguments["sink"] = sink.clamp(max=1e4)
    check_result(out.flatten(0, 1), None, case.expected(), case.owners)


def test_refusals():
    dense, sparse = Case(BASE, "cpu"), sparse_case("cpu")
    lengths, k_cache = dense.arguments["seq_lens"], k_cache_of(sparse)
    fp8_function = flash_mla.flash_mla_with_kvcache_fp8
    for case, changes, error, message in [
        (dense, dict(block_table=None), ValueError, "block_table is None"),
        (dense, dict(topk_length=lengths), ValueError, "topk_length is given without indices"),
        (dense, dict(is_fp8_kvcache=True), TypeError, "is_fp8_kvcache is True"),
        (dense, dict(q=dense.q[0]), ValueError, r"q has shape \[2, 16, 576\]"),
        (dense, dict(k_cache=k_cache_of(dense).expand(-1, -1, 3, -1)), ValueError, "k_cache has 3 KV heads"),
        (dense, dict(function=fp8_function, descale_k=torch.ones(4)), NotImplementedError, "descale_k is a tensor"),
        (sparse, dict(causal=True), ValueError, "causal is True"),
        (sparse, dict(attn_sink=torch.zeros(1)), ValueError, r"attn_sink has shape \[1\]"),
        (sparse, dict(extra_k_cache=k_cache), ValueError, "without extra_indices_in_kvcache"),
        (sparse, dict(k_cache=k_cache[..., :584]), NotImplementedError, "k_cache is .* rows of 656 bytes"),
    ]:
        with pytest.raises(error, match=message):
            call(case, **changes)
