"""DeepGEMM's logits calls."""

import math

import pytest
import torch

from harness import engine_formats
from harness.indexer import BOUND, IndexCase
from harness.spec import INDEX_FORMATS, Spec
from latentkv.compat import deep_gemm

both_formats = pytest.mark.parametrize("format", INDEX_FORMATS)


def case_and_query(device, format, **changes):
    """The query has the keys' type, as a pair of values and scales."""
    case = IndexCase(Spec(format, q_type="fp8", cache_axes=4, **changes), device)
    if format == "fp8_index":
        return case, (case.q, None)
    planes = engine_formats.encode(case.q.float().flatten(0, -2), format)
    case.q_values = engine_formats.decode(planes, format).double().view(case.q_values.shape)
    return case, (
        planes["data"].view(torch.int8).view(*case.shape, 64),
        planes["scale"].view(torch.int32).view(case.shape),
    )


def assert_logits(got, want):
    assert (got[: len(want)] - want).norm() <= BOUND * want.norm()
    assert (got[len(want) :] == -math.inf).all()


@both_formats
@pytest.mark.parametrize("mask", ["causal", "visible"])
def test_paged(device, format, mask):
    case, q = case_and_query(device, format, q_len=3, mask=mask)
    lengths = case.arguments.get("visible", case.arguments["seq_lens"])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    rest = (case.pool.cache.data, case.weights.flatten(0, 1), lengths, case.arguments["block_table"], schedule, 200)
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(q, *rest, clean_logits=True)
    assert logits.shape == (9, 200)
    for got, want in zip(logits, case.expected_scores(), strict=True):
        assert_logits(got, want)
    assert torch.equal(deep_gemm.fp8_fp4_paged_mqa_logits(q, *rest, True, torch.bfloat16), logits.bfloat16())
    if format == "fp8_index":
        written = logits.isfinite()
        assert torch.equal(deep_gemm.fp8_paged_mqa_logits(q[0], *rest)[written], logits[written])


@both_formats
@pytest.mark.parametrize("max_seqlen_k", [0, 140])
def test_unpaged(device, format, max_seqlen_k):
    case, q = case_and_query(device, format, q_len=(4, 7, 2))
    codes, scales = case.planes["data"], case.planes["scale"]
    starts = case.indices(case.starts[case.owners])
    rest = (case.weights, starts, starts + case.indices(case.limits()))
    if format == "fp8_index":
        kv = (codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[:, 0])
        logits = deep_gemm.fp8_mqa_logits(q[0], kv, *rest, max_seqlen_k=max_seqlen_k)
    else:
        kv = (codes.view(torch.int8), scales.view(torch.int32)[:, 0])
        logits = deep_gemm.fp8_fp4_mqa_logits(q, kv, *rest, max_seqlen_k=max_seqlen_k)
    assert logits.shape == (13, max_seqlen_k or 206)
    for got, want, start in zip(logits, case.expected_scores(), starts * (max_seqlen_k == 0), strict=True):
        assert (got[:start] == -math.inf).all()
        assert_logits(got[start:], want)


def test_refusals():
    case, q = case_and_query("cpu", "fp8_index")
    rest = (case.weights[:, 0], case.arguments["seq_lens"], case.arguments["block_table"], None)
    pages = case.pool.cache.data
    with pytest.raises(ValueError, match="kv_cache has 128 bytes a key"):
        deep_gemm.fp8_fp4_paged_mqa_logits(q, pages[..., :128], *rest, 200)
    with pytest.raises(TypeError, match=r"q has dtype torch\.float8_e4m3fnuz"):
        deep_gemm.fp8_paged_mqa_logits(case.q.view(torch.float8_e4m3fnuz), pages, *rest, 200)
    with pytest.raises(ValueError, match="must have at least 131"):
        deep_gemm.fp8_fp4_paged_mqa_logits(q, pages, *rest, 130)
