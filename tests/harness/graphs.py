"""CUDA graphs."""

import gc

import torch


def capture(work):
    """Captures `work()` on a new stream, with no warm-up. Capture itself fails if the work waits for the GPU."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        gc.disable()  # freeing an earlier graph is not allowed during a capture
        graph.capture_begin()
        try:
            result = work()
        finally:
            gc.enable()
            graph.capture_end()
    return graph, result


def replay_and_check(graph, case, lengths):
    case.set_lengths(lengths)
    case.poison_outputs()
    graph.replay()
    case.check(*case.result())


def capture_at(case, lengths, **changes):
    case.set_lengths(lengths)
    changes = changes or {"workspace": case.workspace}
    return capture(lambda: case.launch(**changes))[0]
