"""The indexer's suites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import methodcaller

from latentkv._formats import INDEX_FORMATS
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    cases_of,
)

GPU_SHAPES = [(1, 131072), (8, 32768), (32, 32768), (64, 131072)]
_SELECTION_US = 8  # what a selection may take besides its share of the scores' time


def against_pytorch(shapes: Sequence[tuple[int, int]]) -> Iterator[Metric]:
    for format in INDEX_FORMATS:
        scores = [case for heads in (32, 64) for case in cases_of(shapes, format, heads=heads)]
        name = f"{format} speed over PyTorch, worst shape"
        yield Metric(name, scores, quantity=methodcaller("speedup", "PyTorch"), combine=min)
        yield Metric(f"{format} select of 2048, over the scores", [replace(case, topk=2048) for case in scores], scores)
        yield Metric(f"{format} 3 query tokens, over one", [replace(scores[-1], q_len=3)], scores[-1:])


def against_deep_gemm() -> Iterator[Metric]:
    over_peer = methodcaller("speedup", "DeepGEMM")
    for format in INDEX_FORMATS:
        for heads in (32, 64):
            for scores in cases_of(GPU_SHAPES, format, heads=heads):
                name = f"{format} {scores.batch}x{scores.lengths[0]}, {heads} heads"
                select = replace(scores, topk=2048)
                if format == "fp8_index" or scores.batch >= 32:
                    yield Metric(f"{name}: scores, speed over DeepGEMM", [scores], quantity=over_peer)
                if format == "fp8_index":
                    yield Metric(f"{name}: select, speed over DeepGEMM and vLLM", [select], quantity=over_peer)
                less = f"{name}: select less {_SELECTION_US} us, over the scores"
                yield Metric(less, [select], [scores], allowance=_SELECTION_US)
    for one in cases_of(GPU_SHAPES, "fp8_index", heads=64):
        yield Metric(
            f"fp8_index {one.batch}x{one.lengths[0]}: 3 query tokens, over one", [replace(one, q_len=3)], [one]
        )
