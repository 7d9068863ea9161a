"""Promises 2 and 5: the bits depend on the input, and on nothing else."""

import concurrent.futures

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.formats import nan_byte
from harness.inputs import draw_inputs
from harness.memory import filled_workspace
from harness.spec import (
    BASIC_FORMATS,
    Spec,
    every_format,
    named,
    narrow_and_wide,
)

pytestmark = pytest.mark.every_kernel


@every_format
@narrow_and_wide
def test_unused_bytes_never_matter(device, format, heads):
    case = Case(Spec(format, (777, 0, 1, 65), heads=heads, page_gap=16, row_gap=16, paged_scales=True), device)
    poisoned = case.verify()
    # 0x7B is a huge finite value in every format.
    for byte in (0x00, 0x7B):
        for buffer in case.pool.buffers.values():
            buffer.fill_(byte)
        case.pool.write(case.slots, case.planes)
        workspace = filled_workspace(case.workspace_size(), device, byte)
        assert_same_bits(case.run(workspace=workspace), poisoned, f"with {byte:#x} in unused bytes")


@every_format
@narrow_and_wide
def test_nan_in_a_live_row_reaches_only_its_request(device, format, heads):
    case = Case(Spec(format, (70, 900, 5, 64), heads=heads, page_size=16), device)
    clean = case.run()
    case.pool.write(case.slots_of(1)[[0, 899]], dict.fromkeys(case.planes, nan_byte(format)))
    out, lse = case.run()
    assert out[1].isnan().all()
    assert_same_bits((out[[0, 2, 3]], lse[[0, 2, 3]]), tuple(part[[0, 2, 3]] for part in clean))


@every_format
def test_nan_past_a_requests_end_in_a_shared_page(device, format):
    case = Case(Spec(format, (40, 41), shared_pages=1), device)
    expected = case.run()
    case.pool.write(case.slots_of(1)[40:], dict.fromkeys(case.planes, nan_byte(format)))
    out, _ = case.run()
    assert out[1].isnan().all()
    assert_same_bits(out[0], expected[0][0])


@narrow_and_wide
def test_nan_in_a_query_reaches_only_its_row(device, heads):
    case = Case(Spec("fp8", (900, 70), heads=heads), device)
    clean, _ = case.run()
    case.q[0, 0, 3, 100] = torch.nan
    out, _ = case.run()
    assert out[0, 3].isnan().all()
    out[0, 3] = clean[0, 3]
    assert_same_bits(out, clean)


@every_format
def test_decode_writes_no_input(device, format):
    case = Case(Spec(format, (900, 3), q_len=2), device)
    inputs = (*case.pool.buffers.values(), case.q, case.arguments["block_table"], case.arguments["seq_lens"])
    before = tuple(tensor.clone() for tensor in inputs)
    case.launch()
    assert_same_bits(inputs, before)


@every_format
def test_the_ways_to_take_a_result_agree(device, format):
    case = Case(Spec(format, (900, 3, 0)), device)
    case.verify()
    out, lse = case.out.tensor.clone(), case.lse.tensor.clone()
    assert_same_bits(case.call(), out, "without lse")
    assert_same_bits(case.call(return_lse=True, validate=True), (out, lse), "validated")
    assert case.call(out=case.out.tensor) is case.out.tensor


def test_calls_from_several_threads(device, request):
    lkv.set_threads(2)  # the CPU's bits depend on the count, and OpenMP's own may differ between callers
    request.addfinalizer(lambda: lkv.set_threads(0))
    cases = [Case(Spec(format, (1500, 3), seed=seed), device) for seed, format in enumerate(BASIC_FORMATS)]
    serial = [case.call() for case in cases]
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda case: tuple(case.call() for _ in range(20)), cases))
    for got, want in zip(results, serial, strict=True):
        assert_same_bits(got, (want,) * 20)


@pytest.mark.extended
@every_format
@named(
    {
        "long": dict(lengths=(5000,)),
        "short": dict(lengths=(77,), q_len=3, heads=8),
        "wide": dict(lengths=(1100,), heads=64, q_len=2),
    }
)
def test_batch_invariance(device, format, changes):
    spec = Spec(format, batch_invariant=True, **changes)
    rows, q = draw_inputs(spec, device)
    alone = Case(spec, device, rows, q, scale=0.0123).verify()
    companies = [
        ((), (), dict(spare_entries=700, placement=1)),
        ((0, 130), (2111,), dict(placement=2)),
        ((9,) * 140, (3,), dict(addressing="indices", index_bits=64)),
    ]
    for before, after, layout in companies:
        batch = spec.but(lengths=before + spec.lengths + after, seed=1, **layout)
        all_rows, all_q = draw_inputs(batch, device)
        tokens = slice(len(before) * spec.q_len, (len(before) + 1) * spec.q_len)
        all_rows[sum(before) : sum(before) + len(rows)], all_q[tokens] = rows, q
        out, lse = Case(batch, device, all_rows, all_q, scale=0.0123).run()
        assert_same_bits((out[tokens], lse[tokens]), alone, str(batch))


@pytest.mark.extended
def test_batch_invariance_among_longer_queries(device):
    spec = Spec(lengths=(900,), q_len=(1,), batch_invariant=True)
    batch = spec.but(lengths=(900, 300), q_len=(1, 9))
    rows, q = draw_inputs(batch, device)
    out, lse = Case(batch, device, rows, q).verify()
    assert_same_bits((out[:1], lse[:1]), Case(spec, device, rows[:900], q[:1]).verify())


@pytest.mark.extended
@pytest.mark.small
@every_format
def test_batch_invariant_results_are_right(device, format):
    Case(Spec(format, (1100, 0, 3), heads=4, q_len=(2, 1, 1), padding=1, batch_invariant=True), device).verify()


@pytest.mark.extended
@pytest.mark.small
@narrow_and_wide
def test_batch_invariance_where_a_block_holds_many_split_requests(device, heads):
    lengths = (300, 5, 0, 260, 600) * (200 if device == "cuda" else 8)
    batch = Spec("fp8", lengths, heads=heads, batch_invariant=True)
    rows, q = draw_inputs(batch, device)
    out, lse = Case(batch, device, rows, q, scale=0.0123).verify()
    for request in (10, 13, 14):
        mine = rows[sum(lengths[:request]) : sum(lengths[: request + 1])]
        one = slice(request, request + 1)
        alone = Case(batch.but(lengths=lengths[one]), device, mine, q[one], scale=0.0123).run()
        assert_same_bits((out[one], lse[one]), alone)


@pytest.mark.extended
@pytest.mark.parametrize("q_len", [4, (4, 0, 70, 1) * 10], ids=["uniform", "ragged"])
@pytest.mark.parametrize("heads", [12, 128])
def test_a_batch_invariant_call_too_large_for_one_launch(cuda, heads, q_len):
    batch = 256 if q_len == 4 else len(q_len)
    spec = Spec("fp8", (600, 3, 0, 300) * (batch // 4), heads=heads, q_len=q_len, batch_invariant=True)
    wide_table = Case(spec.but(spare_entries=2048), cuda)
    assert wide_table.workspace_size() == 256 << 20
    assert_same_bits(wide_table.verify(), Case(spec, cuda).verify(workspace=None))


def test_batch_invariant_bits_ignore_the_thread_count():
    case = Case(Spec(lengths=(5000, 3), batch_invariant=True), "cpu")
    results = []
    try:
        for threads in (1, 2, 5):
            lkv.set_threads(threads)
            results.append(case.call(return_lse=True))
    finally:
        lkv.set_threads(0)
    assert_same_bits(tuple(results), (results[0],) * 3)
