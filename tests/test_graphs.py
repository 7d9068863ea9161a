"""Promise 4: CUDA graphs and streams."""

import numpy as np
import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits, check_result
from harness.graphs import capture, capture_at, replay_and_check
from harness.inputs import draw_inputs
from harness.spec import Spec, every_format, named, narrow_and_wide, one_format_of_each_size


@pytest.fixture(autouse=True, params=["cluster", "narrow", "wide"])
def kernel(request, monkeypatch):
    """These calls are so short that the cluster kernel, which needs no workspace, would take nearly all."""
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", request.param)


@every_format
@narrow_and_wide
def test_replay_with_other_lengths(cuda, format, heads):
    case = Case(Spec(format, (4097, 65), heads=heads), cuda)
    graph = capture_at(case, (1, 1))
    for lengths in [(4097, 3), (0, 65), (0, 0), (4096, 64)]:
        replay_and_check(graph, case, lengths)


@one_format_of_each_size
def test_a_graph_captured_at_length_1_splits_a_long_request(cuda, format):
    """Another division of the work would round differently, so equal bits show that the graph's is the eager one."""
    case = Case(Spec(format, (100_000,)), cuda)
    graph = capture_at(case, (1,))
    replay_and_check(graph, case, (100_000,))
    assert_same_bits(case.result(), case.run())


@every_format
def test_replay_with_fewer_live_requests(cuda, format):
    case = Case(Spec(format, (300,) * 8), cuda)
    replay_and_check(capture_at(case, (300,) * 8), case, (300, 1, 64, 299, 17, 0, 0, 0))


def test_replay_with_other_query_lengths(cuda):
    first, second = (
        Case(Spec("fp8", (900, 70, 5), q_len=q_len, padding=6 - sum(q_len), max_q_len=4), cuda)
        for q_len in [(1, 1, 4), (3, 0, 1)]
    )
    qo_indptr = first.arguments["qo_indptr"]
    workspace = second.workspace
    graph, _ = capture(lambda: second.launch(qo_indptr=qo_indptr, workspace=workspace))
    qo_indptr.copy_(second.arguments["qo_indptr"])
    replay_and_check(graph, second, second.lengths)


def test_scales_are_read_at_replay(cuda):
    case = Case(Spec("fp8", q_type="fp8", scale_tensors=True), cuda)
    graph = capture_at(case, case.lengths)
    case.pool.cache.scale.mul_(4)
    case.arguments["q_scale"].mul_(0.5)
    case.pool.scale, case.q_values = case.pool.scale * 4, case.q_values * 0.5
    replay_and_check(graph, case, case.lengths)


def test_the_librarys_workspace_outlives_its_growth(cuda):
    """A graph keeps the workspace that it saw, though later calls need a larger one."""
    small, large = Case(Spec(lengths=(3000, 70)), cuda), Case(Spec(lengths=(3000,) * 5, heads=128, q_len=4), cuda)

    def work():
        small.launch(workspace=None)
        large.launch(workspace=None)
        return torch.cuda.current_stream()

    graph, stream = capture(work)
    with torch.cuda.stream(stream):
        Case(Spec(lengths=(500,) * 200, heads=128, q_len=8), cuda).call()
        torch.cuda.synchronize()
        for lengths in [(3000, 70), (2000, 0)]:
            large.poison_outputs()
            replay_and_check(graph, small, lengths)
            large.check(*large.result())


def test_an_eager_call_between_capture_and_the_first_replay(cuda):
    """The workspace is made during capture, where nothing runs: its counters must be zero all the same."""
    case = Case(Spec(lengths=(3000, 70)), cuda)
    graph, stream = capture(lambda: (case.launch(workspace=None), torch.cuda.current_stream())[1])
    with torch.cuda.stream(stream):
        case.verify(workspace=None)
        replay_and_check(graph, case, (2999, 1))


@named(
    {
        "bf16": dict(),
        "fp8": dict(format="fp8"),
        "mxfp4": dict(format="mxfp4"),
        "fp8_ds_mla": pytest.param(dict(format="fp8_ds_mla"), marks=pytest.mark.extended),
    }
)
def test_a_whole_step_in_one_graph(cuda, changes):
    """Append, two decodes with outputs of the library's making, and their merge."""
    case = Case(Spec(lengths=(1024, 300), **changes), cuda)
    table, lengths = case.arguments["block_table"], case.arguments["seq_lens"]
    newest = torch.stack([case.slots_of(0)[-1], case.slots_of(1)[-1]])
    rows = torch.empty(2, 576, dtype=torch.bfloat16, device=cuda)

    def step():
        lkv.append(case.pool.cache, rows, newest)
        old = case.call(seq_lens=torch.full_like(lengths, 256), return_lse=True)
        new = case.call(block_table=table[:, 4:], seq_lens=lengths - 256, return_lse=True)
        return lkv.merge(*zip(old, new, strict=True))

    graph, (out, lse) = capture(step)
    for seed in (1, 2):
        rows.copy_(draw_inputs(Spec(lengths=(2,), seed=seed), cuda)[0])
        case.pool.write(newest, dict.fromkeys(case.planes, 255))
        graph.replay()
        check_result(out[:, 0], lse[:, 0], case.expected(), case.owners, random=False)


def test_a_call_follows_its_stream_and_does_not_wait(cuda):
    case = Case(Spec("fp8", (3000, 70), scale_tensors=True), cuda)
    expected, q = case.verify(), case.q.clone()
    case.call()
    case.q.zero_()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        case.q.copy_(q)
        case.launch()
        assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert_same_bits(case.result(), expected)


@pytest.mark.parametrize("own_workspaces", [True, False])
def test_two_streams(cuda, own_workspaces):
    cases = [Case(Spec("mxfp4", (5000, 70)), cuda), Case(Spec("bf16", (900, 2000), heads=64), cuda)]
    serial = [case.verify()[0] for case in cases]
    outs = [torch.empty(500, *case.out.tensor.shape, dtype=torch.bfloat16, device=cuda) for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)  # calls queue up behind it, and then overlap
    for turn in range(500):
        for case, out, stream in zip(cases, outs, streams, strict=True):
            with torch.cuda.stream(stream):
                case.launch(out=out[turn], workspace=case.workspace if own_workspaces else None)
    torch.cuda.synchronize()
    for out, expected in zip(outs, serial, strict=True):
        assert_same_bits(out[:, :, 0], expected.expand(500, -1, -1, -1))


@named({"bf16": dict(), "mxfp4": dict(format="mxfp4"), "fp8_wide": dict(format="fp8", heads=64)})
def test_inputs_are_read_after_the_kernel_that_writes_them(cuda, changes):
    """10,000 rounds in which the lengths, the query or a cache row change in the kernel just before the call."""
    case = Case(Spec(lengths=(2000, 700), **changes), cuda)
    random = np.random.default_rng(0)
    lengths = case.indices(random.integers(1, 700, (100, 2)) * [2, 1])
    queries = torch.randn(100, *case.q.shape, device=cuda).bfloat16()
    rows = torch.randn(100, 1, 576, device=cuda).bfloat16()
    outs = torch.empty(100, *case.out.tensor.shape, dtype=torch.bfloat16, device=cuda)
    slot, workspace = case.slots_of(0)[:1], case.workspace

    def rounds(between):
        for turn in range(100):
            writers = [
                lambda i: torch.neg(-lengths[i], out=case.arguments["seq_lens"]),
                lambda i: torch.neg(queries[i], out=case.q),
                lambda i: lkv.append(case.pool.cache, rows[i], slot),
            ]
            for writer in writers if turn == 0 else writers[turn % 3 :][:1]:
                writer(turn)
            between()
            case.launch(out=outs[turn], workspace=workspace)

    rounds(torch.cuda.synchronize)
    serial, differences = outs.clone(), torch.zeros(100, device=cuda)
    assert serial.isfinite().all()
    graph, _ = capture(lambda: rounds(lambda: None))
    for _ in range(100):
        graph.replay()
        differences += (outs != serial).flatten(1).any(1)
    assert not differences.any(), f"rounds {differences.nonzero().flatten().tolist()} differ from the serial run"


def test_a_call_reads_the_output_of_the_call_before_it(cuda):
    case = Case(Spec("fp8", (3000, 70)), cuda)
    latents = [torch.empty_like(case.out.tensor) for _ in range(20)]
    workspace = case.workspace

    def chain(between):
        latent = case.q[..., :512]
        for out in latents:
            case.launch(q=(latent, case.q[..., 512:]), out=out, workspace=workspace)
            latent = out
            between()

    chain(torch.cuda.synchronize)
    serial = tuple(latent.clone() for latent in latents)
    graph, _ = capture(lambda: chain(lambda: None))
    for latent in latents:
        latent.fill_(torch.nan)
    graph.replay()
    assert_same_bits(tuple(latents), serial)
