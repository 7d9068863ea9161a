"""Faults that have been reported against other MLA decode kernels, each as a small input of the same kind.

Those about graphs and streams are in test_graphs.py.
"""

import math
import subprocess
import sys

import pytest
import torch

import latentkv as lkv
from harness.cases import Case, verify
from harness.checker import assert_same_bits, check_result
from harness.inputs import draw_inputs
from harness.memory import Pool, filled_workspace
from harness.spec import Spec, every_format, named, narrow_and_wide, one_format_of_each_size, runs_gpu_code

pytestmark = pytest.mark.every_kernel


def assert_holds_token(case, out, request=0):
    token = case.pool.values_at(case.slots_of(request))[:, : case.spec.latent_dim]
    torch.testing.assert_close(out[request].float(), token.expand_as(out[request]), rtol=2**-8, atol=0)


@every_format
def test_nan_in_unused_slots(device, format):
    case = Case(Spec(format, (1,)), device)
    assert_holds_token(case, case.verify()[0])
    verify(Spec(format, (13,), page_size=4), device)


@every_format
def test_a_padding_row_is_not_stored(device, format):
    pool = Pool(Spec(format), 2, device)
    pool.write(torch.arange(128, device=device), dict.fromkeys(pool.planes, 17))
    before = pool.snapshot()
    rows = torch.full((1, 576), math.nan, dtype=torch.bfloat16, device=device)
    lkv.append(pool.cache, rows, torch.tensor([-1], device=device))
    assert_same_bits(pool.snapshot(), before)


@every_format
@named(
    {
        "one_padded_request": dict(lengths=(5, 0)),
        "padding_with_a_large_capacity": dict(lengths=(1, 0, 0, 0), spare_entries=160 * 1024 // 64),
        "all_empty": dict(lengths=(0, 0, 0), spare_entries=128),
    }
)
def test_empty_rows_are_written(device, format, changes):
    out, lse = verify(Spec(format, **changes), device)
    assert (out[1:] == 0).all()
    assert (lse[1:] == -math.inf).all()


@every_format
def test_one_token_where_the_table_suggests_many_splits(device, format):
    verify(Spec(format, (1,), spare_entries=4096), device)
    verify(Spec(format, ()), device)


@every_format
def test_stale_partial_results(device, format):
    case = Case(Spec(format, (1, 8192)), device)
    assert_same_bits(case.verify(), case.run(workspace=filled_workspace(case.workspace_size(), device, 0)))


def test_merging_empty_results(device):
    x = (torch.randn(2, 16, 512, device=device).bfloat16(), torch.randn(2, 16, device=device))
    empty = (torch.zeros_like(x[0]), torch.full_like(x[1], -math.inf))
    for parts, expected in [((empty, empty), empty), ((empty, x), x), ((x, empty), x)]:
        torch.testing.assert_close(lkv.merge(*zip(*parts, strict=True)), expected, rtol=0, atol=0)


@every_format
@named(
    {
        "past_2^31_elements": dict(first_page=58_255),
        "past_2^32_elements": dict(first_page=116_509),
        "pages_of_480": dict(first_page=7768, page_size=480),
    }
)
def test_large_page_numbers(device, format, changes):
    """On the CPU the pages before are never touched, so they take no memory."""
    spec = Spec(format, (1, 130), **changes)
    if format.startswith("mxfp4"):
        spec = spec.but(first_page=2 * spec.first_page)
    case = Case(spec, device)
    assert_holds_token(case, case.verify()[0])
    rows, slots = draw_inputs(spec.but(lengths=(1,), seed=1), device)[0], case.slots_of(0)
    lkv.append(case.pool.cache, rows, slots)
    case.pool.spec = spec.but(power_of_two_scales=True)
    assert_same_bits(case.pool.bytes_at(slots)["data"], case.pool.encode(rows)["data"])
    if device == "cuda":
        del case
        torch.cuda.empty_cache()


@every_format
@pytest.mark.parametrize("heads", [16, 20])
def test_no_store_past_the_last_query_token(device, format, heads):
    verify(Spec(format, (70, 300), q_len=(4, 1), max_q_len=4, heads=heads), device)


def test_exactly_the_queried_workspace(device):
    batch = 2048 if device == "cuda" else 64
    case = Case(Spec("fp8", (3,) * (batch - 1) + (500,), heads=128, page_size=4), device)
    case.verify()
    if size := case.workspace_size():
        case.poison_outputs()
        with pytest.raises(ValueError, match=rf"workspace.*{size - 1}"):
            case.launch(workspace=lkv.Workspace(size - 1, device))
        assert (case.out.buffer == 0xFF).all()


@one_format_of_each_size
@pytest.mark.parametrize("heads", [32, 128])
def test_the_workspace_is_not_tiles_times_splits(device, format, heads):
    q = torch.empty(1, 4, heads, 576, dtype=torch.bfloat16, device=device).expand(512, -1, -1, -1)
    table = torch.empty(512, 2560, dtype=torch.int32, device=device)
    cache = lkv.Cache.empty(1, 64, format, device=device, scale=1.0 if format == "fp8" else None)
    assert lkv.workspace_size(q, cache, sm_scale=1.0, block_table=table, seq_lens=table[0, :512]) <= 64 << 20


@every_format
def test_one_workspace_for_alternating_shapes(device, format):
    cases = [Case(Spec(format, (2000, 1, 300)), device), Case(Spec(format, (700,), heads=40, q_len=3), device)]
    workspace = filled_workspace(max(case.workspace_size() for case in cases), device)
    expected = [case.verify() for case in cases]
    for turn in range(8):
        out, lse = cases[turn % 2].run(workspace=workspace, **({"lse": None} if turn & 2 else {}))
        assert_same_bits(out, expected[turn % 2][0])
        if not turn & 2:
            assert_same_bits(lse, expected[turn % 2][1])


@one_format_of_each_size
@narrow_and_wide
@pytest.mark.parametrize("latent_dim", [pytest.param(256, marks=pytest.mark.extended), 512])
def test_the_same_call_again_and_again(device, format, latent_dim, heads):
    case = Case(Spec(format, (1500, 70), latent_dim=latent_dim, heads=heads), device)
    case.verify()
    outs = torch.empty(1000 if device == "cuda" else 5, *case.out.tensor.shape, dtype=torch.bfloat16, device=device)
    for out in outs:
        case.launch(out=out)
    assert_same_bits(outs, case.out.tensor.expand_as(outs))


@pytest.mark.extended
@one_format_of_each_size
def test_greedy_text_does_not_change_with_load(device, format):
    spec = Spec(format, (8192,) + (2048 if device == "cuda" else 30,) * 63, batch_invariant=True)
    case = Case(spec, device)
    first = {name: case.arguments[name][:1] for name in ("block_table", "seq_lens")}
    assert_same_bits(case.call(q=case.q[:1], **first)[0], case.verify()[0][:1])


@every_format
@pytest.mark.parametrize("q_layout", ["wide", "head_major"])
def test_q_is_not_assumed_packed(device, format, q_layout):
    spec = Spec(format, (70, 200))
    assert_same_bits(verify(spec.but(q_layout=q_layout), device), verify(spec, device))


@every_format
@pytest.mark.parametrize("heads", [1, 4, 5, 8, 12, 20, 24, 96])
def test_odd_head_counts(device, format, heads):
    verify(Spec(format, (70, 200), heads=heads), device)


def dictated(format, device, length, low_score, top_latent, heads):
    """One token scores 0, the others `low_score`. Latents are 1, but for that token's."""
    spec = Spec(format, (length,), sm_scale=1.0, heads=heads)
    rows, q = torch.zeros(length, spec.width, device=device), torch.zeros(1, heads, spec.width)
    rows[:, :512], rows[0, :512], rows[1:, 512], q[..., 512] = 1, top_latent, 1, low_score
    return Case(spec, device, rows, q, scale=1.0)


@every_format
@narrow_and_wide
@pytest.mark.parametrize(("top_latent", "expected"), [(1, 1.0), (0, 0.651)])
def test_small_probabilities_count(device, format, top_latent, expected, heads):
    out, _ = dictated(format, device, 2048, -7, top_latent, heads).verify()
    torch.testing.assert_close(out, torch.full_like(out, expected), rtol=8e-3, atol=0)


@every_format
@pytest.mark.parametrize("cpu_length", [8 * 1024, pytest.param(128 * 1024, marks=pytest.mark.heavy)])
def test_tiny_probabilities_count(device, format, cpu_length):
    length, score = 128 * 1024 if device == "cuda" else cpu_length, -14
    out, _ = dictated(format, device, length, score, 0, 16).verify()
    tail = (length - 1) * math.exp(score)
    torch.testing.assert_close(out, torch.full_like(out, tail / (1 + tail)), rtol=8e-3, atol=0)


@pytest.mark.parametrize("scale_tensors", [False, True])
def test_scales_that_are_not_one(device, scale_tensors):
    Case(Spec("fp8", (2,), q_type="fp8", scale_tensors=scale_tensors), device, scale=0.37, q_scale=3.0).verify()


def test_a_scale_with_bf16_is_refused(device):
    case = Case(Spec(lengths=(2,)), device)
    with pytest.raises(ValueError, match="scale"):
        lkv.Cache(case.pool.cache.data, scale=0.37)
    with pytest.raises(ValueError, match="q_scale"):
        case.call(q_scale=3.0)


@every_format
def test_lse_is_a_natural_logarithm(device, format):
    spec = Spec(format, (8,), page_size=2)
    case = Case(spec, device, q=torch.zeros(1, spec.heads, spec.width))
    _, lse = case.verify()
    torch.testing.assert_close(lse, torch.full_like(lse, 2.0794), rtol=0, atol=1e-3)
    table = case.arguments["block_table"]
    shards = [
        case.call(block_table=table[:, first:], seq_lens=case.indices([length]), return_lse=True)
        for first, length in [(0, 2), (1, 6)]
    ]
    out, lse = lkv.merge(*zip(*shards, strict=True))
    check_result(out[:, 0], lse[:, 0], case.expected(), case.owners, random=False)


def test_data_on_another_gpu_than_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(1):
        case = Case(Spec(lengths=(3000, 5)), "cuda")
    with torch.cuda.device(0):
        result = case.call(return_lse=True)
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        case.check(*result)


def test_it_runs_without_any_gpu_framework():
    program = """
import sys
sys.modules.update(torch=None, jax=None, cupy=None)
import numpy as np
import latentkv as lkv
cache = lkv.quantize(np.full((8, 576), 3, np.float32), "mxfp4")
out = lkv.decode(np.zeros((1, 2, 576), np.float32), cache, sm_scale=1.0, kv_indptr=np.array([0, 8]))
assert isinstance(out, np.ndarray) and out.shape == (1, 2, 512) and (out == 3).all(), out
"""
    if runs_gpu_code("cpu"):
        pytest.skip("fp32 is for the CPU")
    subprocess.run([sys.executable, "-c", program], check=True)
