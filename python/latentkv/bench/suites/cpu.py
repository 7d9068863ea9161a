"""The CPU's suites."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter, methodcaller

from latentkv._formats import formats_of
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    HEADLINE_FORMATS,
    HEADLINE_SHAPES,
    case_of,
    cases_of,
    speed,
)


def headline() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = cases_of(HEADLINE_SHAPES["cpu"], format)
        yield Metric(f"{format} speed over PyTorch", cases, quantity=methodcaller("speedup", "PyTorch"))
        yield Metric(f"{format} share of peak", cases, quantity=attrgetter("peak_share"))
        name = f"{format} speed over vLLM, worst shape"
        yield Metric(name, cases, quantity=methodcaller("speedup", "vLLM"), combine=min)


def formats() -> Iterator[Metric]:
    for format in formats_of("cpu"):
        yield Metric(f"{format} 4x8192, over bf16", [case_of(4, 8192, format)], [case_of(4, 8192)])


def threads() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        alone = case_of(1, 32768, format, threads=1)
        for count in (2, 16):
            name = f"{format} speed on {count} threads over one"
            yield Metric(name, [replace(alone, threads=count)], [alone], speed)


def memory() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = [case_of(1, 262144, format, kind="memory")]
        yield Metric(f"{format} growth from 4096 tokens to 262144, MiB", cases, quantity=attrgetter("mib"))
