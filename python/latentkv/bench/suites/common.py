"""The headline workload, and what the suites are built from."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from latentkv.bench.cases import Case, equal_lengths
from latentkv.bench.metrics import Metric
from latentkv.bench.report import Result

HEADLINE_FORMATS = ("bf16", "fp8", "mxfp4")
HEADLINE_SHAPES = {
    "cuda": [(batch, length) for batch in (4, 32, 64, 256) for length in (1024, 8192)],
    "cpu": [(1, 8192), (4, 2048), (4, 8192), (8, 4096), (16, 1024), (32, 1024)],
}
HEADLINE_SHAPES["hip"] = HEADLINE_SHAPES["cuda"]
OVER_FLOOR = attrgetter("over_floor")


def speed(result: Result) -> float | None:
    return 1 / result.us if result.us else None


def time_a_byte(result: Result) -> float | None:
    return 1 / result.gbps if result.gbps else None


def time_a_token(result: Result) -> float | None:
    return result.us / result.tokens if result.us else None


def case_of(batch: int, length: int, format: str = "bf16", **options: Any) -> Case:
    return Case.of(equal_lengths(batch, length), format, **options)


def cases_of(shapes: Iterable[tuple[int, int]], format: str, **options: Any) -> list[Case]:
    return [case_of(batch, length, format, **options) for batch, length in shapes]


def headline_cases(format: str, **options: Any) -> list[Case]:
    return cases_of(HEADLINE_SHAPES["cuda"], format, **options)


def against_headline(what: str, format: str, **options: Any) -> Metric:
    cases = headline_cases(format, **options)
    return Metric(f"{format} {what}, over the headline", cases, baseline=headline_cases(format))


def against_best_peer(case: Case) -> Metric:
    return Metric(f"{case.format} {case.name}, speed over the best", [case], quantity=attrgetter("least_speedup"))
