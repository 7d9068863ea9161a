"""A GPU's suites of the calls that write and read a cache's rows."""

from collections.abc import Iterator

from latentkv._formats import INDEX_FORMATS, formats_of
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    OVER_FLOOR,
    case_of,
)


def append(device: str) -> Iterator[Metric]:
    for format in formats_of(device) + INDEX_FORMATS:
        yield Metric(f"{format} 256 tokens, us", [case_of(4, 1024, format, kind="append", appended=256)])


def gather(device: str) -> Iterator[Metric]:
    for format in formats_of(device) + INDEX_FORMATS:
        for rows in (8192, 131072):
            cases = [case_of(1, rows, format, kind="gather")]
            yield Metric(f"{format} {rows} rows, over a copy", cases, quantity=OVER_FLOOR)
