"""Decode over a divided cache, in real processes that meet on the loopback interface."""

import contextlib
import datetime
import math

import pytest
import torch
import torch.distributed as dist

import latentkv as lkv
from adapter_tools import graphed, run_example
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import Spec
from latentkv.integrations import context_parallel
from latentkv.integrations.context_parallel import Shard

RANKS, PAGE_SIZE = 3, 4
BASE = Spec(lengths=(70, 0, 131, 2, 1))
# Each comes with its interleave. Some shares are empty, and at 100 all of the last rank's are.
CASES = [
    (BASE, 1),
    (BASE.but(q_len=4, sink=True), 1),
    (BASE.but(q_len=4, q_layout="pair", format="fp16"), 16),
    (BASE.but(q_len=(3, 1, 0, 4, 1), padding=2, heads=5), 2),
    (BASE.but(q_len=3, mask="none"), 100),
    (BASE.but(q_len=2, mask="visible", index_bits=64), 5),
]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


@contextlib.contextmanager
def joined(backend, folder, rank, ranks):
    dist.init_process_group(backend, f"file://{folder}/store", datetime.timedelta(seconds=120), ranks, rank)
    try:
        yield
    finally:
        dist.destroy_process_group()


def own_call(case, interleave):
    """Copies this rank's share of the case into a cache of its own, and returns the call on that."""
    lengths, device = case.arguments["seq_lens"], case.device
    table = torch.randperm(len(lengths) * 40, device=device).view(len(lengths), 40)
    scale = 1.0 if case.spec.format == "fp8" else None
    cache = lkv.Cache.empty(table.numel(), PAGE_SIZE, case.spec.format, device, scale=scale)
    cache.data.fill_(math.nan)
    positions = torch.arange(max(case.lengths), device=device)
    live = positions < lengths[:, None]
    slots = Shard.of(interleave=interleave).slots(torch.where(live, positions, -1), table, PAGE_SIZE)
    lkv.append(cache, lkv.dequantize(case.pool.cache).flatten(0, 1)[case.slots], slots[live])
    options = case.arguments | dict(block_table=table, interleave=interleave, return_lse=True)
    return lambda: context_parallel.decode(case.q, cache, **options)


def run_rank(rank, folder, device):
    torch.set_num_threads(1)
    with joined("gloo", folder, rank, RANKS):
        results = [own_call(Case(spec, device), interleave)() for spec, interleave in CASES]
    torch.save(results, folder / f"{rank}.pt")


def test_every_rank_gets_the_unsplit_result(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path, device), RANKS)
    by_rank = [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]
    for (spec, _), first, *others in zip(CASES, *by_rank, strict=True):
        Case(spec, device).check(*first)
        for other in others:
            assert_same_bits(other, first)


def test_in_a_graph_over_nccl(cuda, tmp_path):
    with joined("nccl", tmp_path, 0, 1):
        case = Case(CASES[3][0], cuda)
        call = own_call(case, 2)
        call()  # NCCL connects at its first use
        case.check(*graphed(cuda, call))


@pytest.mark.parametrize(("ranks", "interleave"), [(1, 1), (3, 1), (4, 5)])
def test_a_shard_counts_and_places_its_own_tokens(ranks, interleave):
    positions = torch.arange(50)
    for rank in range(ranks):
        shard = Shard(rank, ranks, interleave)
        own = [position for position in range(50) if position // interleave % ranks == rank]
        assert shard.lengths(positions).tolist() == [sum(each < length for each in own) for length in range(50)]
        slots = shard.slots(positions[None], torch.arange(13)[None] + 10, PAGE_SIZE)[0]
        assert slots.tolist() == [40 + own.index(each) if each in own else -1 for each in range(50)]


def test_refusals():
    with pytest.raises(ValueError, match="rank is 2"):
        Shard(2, 2)
    with pytest.raises(ValueError, match="interleave is 0"):
        Shard(0, 2, 0)
    with pytest.raises(TypeError, match=r"part_lse has dtype torch\.float64"):
        context_parallel.merge(torch.zeros(1, 32), torch.zeros(1, dtype=torch.float64))


def test_example(capfd):
    run_example("context_parallel.py", own_process=True)
    assert "matches" in capfd.readouterr().out
