"""Without a `workspace`, calls that CUDA lets overlap give the serial bits, and memory follows what is alive."""

import gc
import threading
import time

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.graphs import capture
from harness.spec import Spec

CALLS = 30
MIB = 1 << 20
SPLIT = Spec(lengths=(1024, 1024), spare_entries=1000)  # a narrow table would need no workspace
WIDE = SPLIT.but(heads=128)  # its workspace is 18 MiB on an H100


class Caller:
    """Repeats a call whose requests are split, so that it needs its workspace."""

    def __init__(self, seed, device, spec=None):
        self.case = Case((spec or SPLIT).but(seed=seed), device)
        self.serial = self.case.verify()[0]
        self.outs = torch.zeros(CALLS, *self.case.out.tensor.shape, dtype=torch.bfloat16, device=device)
        torch.cuda.synchronize()

    def __call__(self):
        for out in self.outs:
            self.case.call(out=out)

    def check(self):
        torch.cuda.synchronize()
        assert_same_bits(self.outs[:, :, 0], self.serial.expand(CALLS, -1, -1, -1))
        self.outs.zero_()
        torch.cuda.synchronize()


def graph_of(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        work()
    return graph


def hold(*streams):
    """Work queues up on them, and then starts together."""
    gate = torch.cuda.Stream()
    with torch.cuda.stream(gate):
        torch.cuda._sleep(60_000_000)
    for stream in streams:
        stream.wait_stream(gate)


def overlap(callers, *works):
    """Each work is a stream and a function."""
    for _ in range(4):
        hold(*(stream for stream, _ in works))
        for stream, work in works:
            with torch.cuda.stream(stream):
                work()
        for caller in callers:
            caller.check()


def test_two_graphs(cuda):
    callers = [Caller(seed, cuda) for seed in range(2)]
    overlap(callers, *((torch.cuda.Stream(), graph_of(caller).replay) for caller in callers))


def test_a_graph_beside_eager_calls_on_its_capture_stream(cuda):
    callers, stream = [Caller(seed, cuda) for seed in range(2)], torch.cuda.Stream()
    overlap(callers, (torch.cuda.Stream(), graph_of(callers[0], stream=stream).replay), (stream, callers[1]))


def test_branches_of_one_graph(cuda):
    callers, streams = [Caller(seed, cuda) for seed in range(3)], [torch.cuda.Stream() for _ in range(3)]

    def branches():
        callers[0]()
        for caller, stream in zip(callers, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                caller()
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    overlap(callers, (torch.cuda.Stream(), graph_of(branches).replay))


def test_graphs_that_pytorch_does_not_capture(cuda):
    cupy = pytest.importorskip("cupy")
    callers, capturing, works = [Caller(seed, cuda) for seed in range(2)], cupy.cuda.Stream(non_blocking=True), []
    for caller in callers:
        with torch.cuda.stream(torch.cuda.ExternalStream(capturing.ptr)):
            capturing.begin_capture()
            caller()
            graph, stream = capturing.end_capture(), cupy.cuda.Stream(non_blocking=True)
        works.append((torch.cuda.ExternalStream(stream.ptr), lambda graph=graph, stream=stream: graph.launch(stream)))
    overlap(callers, *works)


@pytest.mark.parametrize("graphs", [False, True])
def test_streams_that_end_with_calls_queued(cuda, graphs):
    """The driver gives a new stream the handle of one that has been destroyed, and hangs on its dependent launches."""
    cupy = pytest.importorskip("cupy")
    callers = [Caller(seed, cuda) for seed in range(4)]
    works, gate = [graph_of(caller).replay if graphs else caller for caller in callers], torch.cuda.Stream()
    for _ in range(8):
        with torch.cuda.stream(gate):
            torch.cuda._sleep(100_000_000)
        for work in works:
            owner = cupy.cuda.Stream(non_blocking=True)
            with torch.cuda.stream(torch.cuda.ExternalStream(owner.ptr)):
                torch.cuda.current_stream().wait_stream(gate)
                work()
            del owner
        for caller in callers:
            caller.check()


@pytest.mark.parametrize("one_stream", [False, True])
def test_threads(cuda, one_stream):
    callers = [Caller(seed, cuda) for seed in range(4)]
    streams = [torch.cuda.Stream()] * 4 if one_stream else [torch.cuda.Stream() for _ in callers]
    parts = torch.randn(4, 40, 3, 512, device=cuda)  # so many parts are listed in a workspace
    lses = torch.zeros(40, 3, device=cuda)
    serial, merged = [lkv.merge(each, lses)[0] for each in parts], [[] for _ in callers]

    def work(number):
        with torch.cuda.stream(streams[number]):
            callers[number]()
            merged[number] += [lkv.merge(parts[number], lses)[0] for _ in range(CALLS)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    torch.cuda.synchronize()
    hold(*streams)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for caller, results, expected in zip(callers, merged, serial, strict=True):
        caller.check()
        assert_same_bits(tuple(results), (expected,) * CALLS)


def test_a_workspace_is_ready_on_any_stream(cuda):
    case, other = Case(SPLIT, cuda), torch.cuda.Stream()
    serial, size = case.verify(), case.workspace_size()
    torch.full((size,), 255, dtype=torch.uint8, device=cuda)  # the allocator hands this out next
    case.poison_outputs()
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    workspace = lkv.Workspace(size, cuda)
    with torch.cuda.stream(other):
        case.launch(workspace=workspace)
    torch.cuda.synchronize()
    assert_same_bits(case.result(), serial)


def test_a_workspace_made_during_a_capture(cuda):
    case = Case(SPLIT, cuda)

    def work():
        workspace = lkv.Workspace(case.workspace_size(), cuda)
        case.launch(workspace=workspace)
        return workspace

    graph, workspace = capture(work)
    serial = case.verify(workspace=workspace)
    case.poison_outputs()
    graph.replay()
    assert_same_bits(case.result(), serial)


def settled_memory(at_most=0):
    """The bytes in use on the device, outside PyTorch. Ours are freed in the background, so it waits a while."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    for _ in range(100 if at_most else 1):
        time.sleep(0.05 if at_most else 0.5)
        free, total = torch.cuda.mem_get_info()
        if (used := total - free - torch.cuda.memory_reserved()) <= at_most:
            break
    return used


@pytest.mark.heavy  # other processes on the device would disturb the count
class TestMemory:
    def test_streams_leave_none(self, cuda):
        caller = Caller(0, cuda, WIDE)
        streams = [torch.cuda.Stream(priority=-(i % 2)) for i in range(40)]
        caller()
        allowed = settled_memory() + 32 * MIB  # the driver's pool grows in such steps
        hold(*streams)
        for stream in streams:
            with torch.cuda.stream(stream):
                caller.case.call(out=caller.outs[0])
        caller.check()
        assert settled_memory(allowed) <= allowed

    def test_graphs_leave_none(self, cuda):
        caller = Caller(0, cuda, WIDE)
        graph_of(caller).replay()
        allowed = settled_memory() + 32 * MIB
        graphs = [graph_of(caller) for _ in range(30)]
        for graph in graphs:
            graph.replay()
        del graphs, graph
        caller.check()
        assert settled_memory(allowed) <= allowed

    def test_graphs_of_one_pool_share(self, cuda):
        caller, pool = Caller(0, cuda, WIDE), torch.cuda.graph_pool_handle()
        graphs = [graph_of(caller, pool=pool)]
        allowed = settled_memory() + 2 * caller.case.workspace_size()
        graphs += [graph_of(caller, pool=pool, stream=torch.cuda.Stream()) for _ in range(29)]
        assert settled_memory(allowed) <= allowed
        del graphs[:-1]
        settled_memory()
        graphs[0].replay()
        caller.check()
