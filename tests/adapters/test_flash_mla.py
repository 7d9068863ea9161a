"""FlashMLA's calls, old and new."""

import math
from unittest import mock

import pytest
import torch

import latentkv as lkv
from adapter_tools import from_plus_infinity, graphed
from harness.cases import Case
from harness.checker import assert_same_bits, check_result
from harness.sparse import SparseCase, TwoCacheCase
from harness.spec import Spec, named
from latentkv.compat import flash_mla

BASE = Spec(lengths=(70, 0, 131, 1), q_len=2, cache_axes=4, scale_tensors=True)
TOPK = 48


def k_cache_of(case):
    cache = case.pool.cache
    return cache.data.reshape(cache.pages, cache.page_size, 1, -1)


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


def test_vllm_keeps_its_fp8_schedule_in_the_metadata(device):
    case = Case(BASE.but(format="fp8", q_type="fp8", raw_bytes=True), device)
    lengths = case.arguments["seq_lens"]
    metadata, _ = flash_mla.get_mla_metadata(lengths, 32, 1, is_fp8_kvcache=True)
    assert (metadata.tile_scheduler_metadata, metadata.have_initialized) == (None, False)
    schedule, splits = flash_mla.get_mla_metadata_dense_fp8(lengths, 32, 1)
    assert (schedule.shape[1], splits.shape) == (8, (5,))
    metadata.tile_scheduler_metadata, metadata.num_splits = schedule, splits
    given = dict(tile_scheduler_metadata=metadata.tile_scheduler_metadata, num_splits=metadata.num_splits)
    scales = dict(descale_q=case.arguments["q_scale"], descale_k=case.pool.cache.scale)
    check(case, *call(case, flash_mla.flash_mla_with_kvcache_fp8, **given, **scales))


@pytest.mark.parametrize("flags", [{}, dict(is_fp8_kvcache=True, use_legacy=True, kv_format=None)])
def test_sglang_gives_its_fp8_scales_to_the_main_call(device, flags):
    case = Case(BASE.but(format="fp8", q_type="fp8"), device)
    schedule, splits = flash_mla.get_mla_metadata(case.arguments["seq_lens"], 32, 1, is_fp8_kvcache=True)
    scales = dict(descale_q=case.arguments["q_scale"], descale_k=case.pool.cache.scale)
    check(case, *call(case, tile_scheduler_metadata=schedule, num_splits=splits, **scales, **flags))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8, torch.int8])
def test_sglang_sparse_with_its_empty_table(device, dtype):
    case = sparse_case(device, q_len=1)
    unused = dict(block_table=torch.empty(4, 0, dtype=torch.int32, device=device), cache_seqlens=case.indices([9] * 4))
    check(case, *call(case, k_cache=k_cache_of(case).view(dtype), kv_format="V32", **unused))


@pytest.mark.parametrize("sparse", [False, True])
def test_writes_to_a_given_output(device, sparse):
    case = sparse_case(device) if sparse else Case(BASE, device)
    out, lse = call(case, out=case.out.tensor)
    assert out is case.out.tensor
    check(case, out, lse)


@pytest.mark.parametrize("how", ["flag", "sparse_flag", "one_part", "one_part_on_a_tensor", "not_asked"])
def test_batch_invariance(device, how):
    spec = BASE.but(lengths=(3000, 70))
    case = SparseCase(spec.but(format="fp8_ds_mla"), device, 1024) if how == "sparse_flag" else Case(spec, device)
    metadata = flash_mla.get_mla_metadata(*(() if how == "one_part" else (case.indices(spec.lengths), 32, 1)))[0]
    if how.startswith("one_part"):
        metadata.tile_scheduler_metadata = torch.zeros(1, 8, dtype=torch.int32, device=device)
    with mock.patch.object(lkv, case.function, wraps=getattr(lkv, case.function)) as core:
        out, _ = call(case, tile_scheduler_metadata=metadata, enable_batch_invariant=how.endswith("flag"))
    assert core.call_args.kwargs["batch_invariant"] == (how != "not_asked")
    assert_same_bits(out, case.call(batch_invariant=how != "not_asked"))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.bool])
def test_bytes_of_another_type_are_refused(dtype):
    sparse, fp8 = sparse_case("cpu"), Case(BASE.but(format="fp8", q_type="fp8"), "cpu")
    extra = dict(extra_k_cache=k_cache_of(sparse).view(dtype), extra_indices_in_kvcache=sparse.arguments["indices"])
    for case, name, changes in [
        (sparse, "k_cache", dict(k_cache=k_cache_of(sparse).view(dtype))),
        (sparse, "extra_k_cache", extra),
        (fp8, "k_cache", dict(k_cache=k_cache_of(fp8).view(dtype))),
        (fp8, "k_cache", dict(k_cache=k_cache_of(fp8).view(dtype), function=flash_mla.flash_mla_with_kvcache_fp8)),
        (fp8, "q", dict(q=fp8.q.view(dtype))),
    ]:
        with pytest.raises(TypeError, match=f"^{name} "):
            call(case, **changes)


@pytest.mark.parametrize(
    ("rope_dim", "row_bytes", "sizes"), [(64, 584, "656, 352, 576"), (0, 352, "656, 584, 528, 288")]
)
def test_a_row_size_that_fits_no_layout_is_refused(rope_dim, row_bytes, sizes):
    with pytest.raises(NotImplementedError, match=f"k_cache has rows of {row_bytes} bytes; .* one of {sizes}"):
        call(sparse_case("cpu", rope_dim=rope_dim), k_cache=torch.zeros(2, 64, 1, row_bytes, dtype=torch.uint8))


def test_nvfp4_rows(device):
    case = sparse_case(device, format="nvfp4_ds_mla")
    check(case, *call(case))


def test_a_query_without_rope_over_656_bytes(device):
    case = sparse_case(device, rope_dim=0, row_gap=128)
    rows = k_cache_of(case)
    check(case, *call(case, k_cache=rows.as_strided((*rows.shape[:3], 656), rows.stride())))


@pytest.mark.parametrize(
    ("first", "second", "split_pages"),
    [
        ("fp8_ds_v4", "fp8_ds_v4", False),
        ("fp8_ds_v41", "fp8_ds_v41", False),
        ("fp8_ds_v41", "nvfp4_ds_v41", False),
        ("fp8_ds_v41", "nvfp4_ds_v41", True),
    ],
)
def test_a_window_and_compressed_rows_are_one_call(device, first, second, split_pages):
    spec = BASE.but(q_len=1, page_gap=560, split_pages=split_pages)
    compressed = SparseCase(spec.but(format=second, page_size=2, seed=1), device, 100).cut_lists()
    case = TwoCacheCase(spec.but(format=first), device, TOPK, compressed).cut_lists()
    with mock.patch.object(lkv, "sparse_decode", wraps=lkv.sparse_decode) as core:
        results = call(
            case,
            k_cache=case.pool.whole[:, :, None],
            topk_length=case.arguments["lengths"][:, 0],
            extra_k_cache=compressed.pool.whole[:, :, None],
            extra_indices_in_kvcache=compressed.arguments["indices"],
            extra_topk_length=compressed.arguments["lengths"][:, 0],
            split_pages=split_pages,
        )
    assert core.call_count == 1
    check(case, *results)


@pytest.mark.parametrize("rope_dim", [64, 0])
def test_sparse_prefill(device, rope_dim):
    case = sparse_case(device, format="bf16", rope_dim=rope_dim, q_len=1, page_size=1)
    indices, lengths = case.arguments["indices"].clone(), case.indices([TOPK + 9, 5, 0, 20])
    case.arguments["indices"].masked_fill_(torch.arange(TOPK, device=device) >= lengths[:, None, None], -1)
    operands, out = (case.q[:, 0], k_cache_of(case)[:, 0], indices, case.spec.sm_scale), case.out.tensor[:, 0]
    written, _, lse = flash_mla.flash_mla_sparse_fwd(*operands, topk_length=lengths, out=out)
    assert written is out
    case.check(out, from_plus_infinity(lse))

    sink = case.arguments["sink"] = torch.linspace(-3, 9, 16, device=device)
    out, _, same_lse = flash_mla.flash_mla_sparse_fwd(*operands, 512, sink, lengths)
    case.check(out)
    assert_same_bits(same_lse, lse)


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


@pytest.mark.parametrize("kind", ["sparse", "dense", "split"])
def test_the_sink_scales_the_output_and_stays_out_of_the_lse(device, kind):
    lengths = (1500, 0, 1) if kind == "split" else BASE.lengths
    case = sparse_case(device) if kind == "sparse" else Case(BASE.but(lengths=lengths), device)
    sink = torch.tensor([-math.inf, math.inf, 60, *range(-4, 9)], device=device)
    out, lse = call(case, attn_sink=sink)
    assert_same_bits(lse, call(case)[1])
    assert not out[:, :, 1].any()

    case.arguments["sink"] = sink.clamp(max=1e4)
    check_result(out.flatten(0, 1), None, case.expected(), case.owners)


def test_refusals():
    dense, sparse = Case(BASE, "cpu"), sparse_case("cpu")
    fp8 = Case(BASE.but(format="fp8"), "cpu")
    lengths, k_cache = dense.arguments["seq_lens"], k_cache_of(sparse)
    fp8_function = flash_mla.flash_mla_with_kvcache_fp8
    for case, changes, error, message in [
        (dense, dict(block_table=None), ValueError, "block_table is None"),
        (dense, dict(topk_length=lengths), ValueError, "topk_length is given without indices"),
        (dense, dict(is_fp8_kvcache=True), TypeError, "is_fp8_kvcache is True"),
        (dense, dict(q=dense.q[0]), ValueError, r"q has shape \[2, 16, 576\]"),
        (dense, dict(k_cache=k_cache_of(dense).expand(-1, -1, 3, -1)), ValueError, "k_cache has 3 KV heads"),
        (fp8, dict(function=fp8_function, descale_k=torch.ones(4)), NotImplementedError, "descale_k is a tensor"),
        (sparse, dict(causal=True), ValueError, "causal is True"),
        (sparse, dict(attn_sink=torch.zeros(1)), ValueError, r"attn_sink has shape \[1\]"),
        (sparse, dict(extra_k_cache=k_cache), ValueError, "without extra_indices_in_kvcache"),
        (sparse, dict(topk_length=lengths[:1]), ValueError, r"lengths of indices have shape \[1\]"),
        (sparse, dict(descale_k=torch.ones(1)), ValueError, "descale_k is given"),
        (dense, dict(descale_q=torch.ones(1)), ValueError, "descale_q is given"),
        (dense, dict(out=True), TypeError, "out is True"),
        (sparse, dict(kv_format="V32_NO_ROPE"), NotImplementedError, "kv_format is 'V32_NO_ROPE'"),
        (sparse, dict(heads_per_group=8), NotImplementedError, "heads_per_group is 8"),
        (sparse_case("cpu", format="fp8_ds_v41"), dict(kv_format="V32"), ValueError, "rows of 528 bytes"),
    ]:
        with pytest.raises(error, match=message):
            call(case, **changes)
