"""Load, and ten times the usual size. Run with `-m heavy`."""

import numpy as np
import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.graphs import capture
from harness.inputs import draw_inputs
from harness.spec import Spec, named, one_format_of_each_size

pytestmark = pytest.mark.heavy
WORKSPACE_BOUND = 64 << 20


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


@one_format_of_each_size
@named(
    {
        "a_million_tokens": dict(lengths=(1 << 20, 5)),
        "a_million_shuffled_tokens_wide": dict(lengths=(1_000_003,), page_size=1, addressing="indices", heads=64),
        "batch_4096": dict(lengths=(0, 1, 200, 777) * 1024),
        "batch_4096_wide": dict(lengths=(0, 1, 200, 77) * 1024, heads=64),
        "batch_past_a_grid_dimension": dict(lengths=(1, 0, 9, 2, 3) * 14_000, heads=2, page_size=4),
    }
)
def test_ten_times_the_size(device, format, changes):
    case = Case(Spec(format, **changes), device)
    assert case.workspace_size() <= WORKSPACE_BOUND
    case.verify()


@one_format_of_each_size
def test_a_cache_over_40_gb(cuda, format):
    """Live pages lie a gigabyte apart, from its start to its end."""
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB of free GPU memory")
    spec = Spec(format, (1300, 5, 1000), page_gap=10**9, power_of_two_scales=True)
    case = Case(spec, cuda)
    assert case.pool.buffers["data"].nbytes > 40e9
    expected = case.verify()
    case.pool.poison()
    lkv.append(case.pool.cache, draw_inputs(spec, cuda)[0], case.slots)
    assert_same_bits(case.run(), expected, "after append")


def test_slot_numbers_past_31_bits(cuda):
    """Every page of this cache is the same memory, so that it can have more slots than any card holds."""
    case = Case(Spec(lengths=(64,), index_bits=64), cuda)
    page = int(case.arguments["block_table"][0, 0])
    cache = lkv.Cache(case.pool.cache.data[page : page + 1].expand(2**26, -1, -1))
    case.verify(cache=cache, block_table=torch.full_like(case.arguments["block_table"], 2**26 - 1))


class Replayer:
    """A graph that takes the next set of lengths, decodes, and counts results that differ from serial ones."""

    def __init__(self, spec, device):
        self.case = case = Case(spec, device)
        random = np.random.default_rng(0)
        shares = random.uniform(-0.2, 1.2, (61, len(spec.lengths))).clip(0, 1)
        self.lengths = case.indices((shares * spec.lengths).astype(int))
        serial = []
        for lengths in self.lengths:
            case.arguments["seq_lens"].copy_(lengths)
            serial.append(case.run()[0])
        self.serial = torch.stack(serial)
        assert self.serial.isfinite().all()
        self.turn, self.wrong = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        self.graph, _ = capture(self.step)
        self.stream = torch.cuda.Stream()

    def step(self):
        case, row = self.case, self.turn % len(self.lengths)
        torch.index_select(self.lengths, 0, row, out=case.arguments["seq_lens"][None])
        case.launch()
        self.wrong += (case.out.tensor.flatten(0, 1) != self.serial.index_select(0, row)).any()
        self.turn += 1

    def replay(self, times):
        with torch.cuda.stream(self.stream):
            for _ in range(times):
                self.graph.replay()


def test_100_000_replays_on_two_streams_beside_other_work(cuda):
    replayers = [
        Replayer(Spec("mxfp4", (9000, 300, 2000, 64)), cuda),
        Replayer(Spec("bf16", (700, 4000), heads=64), cuda),
    ]
    # A thin product over a long axis: its blocks hold some multiprocessors, and their shared memory, for a long time.
    left, product = (
        torch.ones(1024, 1 << 17, dtype=torch.bfloat16, device=cuda),
        torch.empty(1024, 1024, dtype=torch.bfloat16, device=cuda),
    )
    busy = torch.cuda.Stream()
    torch.cuda.synchronize()

    def load(rounds):
        for _ in range(rounds):
            with torch.cuda.stream(busy):
                torch.mm(left, left.T, out=product)
            for replayer in replayers:
                replayer.replay(10)
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]

    (allocated, free), (allocated_after, free_after) = load(100), load(4900)
    assert [(int(replayer.turn), int(replayer.wrong)) for replayer in replayers] == [(50_000, 0)] * 2
    assert allocated_after == allocated
    assert free - free_after < 16 << 20, "the device's free memory fell; was another process using it?"
