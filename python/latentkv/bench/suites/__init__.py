"""The named suites. Each module here has some: their cases, and the means and ratios that are reported for them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from latentkv import FORMATS
from latentkv.bench.cases import Case
from latentkv.bench.metrics import Metric, Suite
from latentkv.bench.suites import cliffs, cpu, dense, indexer, rows, sparse
from latentkv.bench.suites.common import HEADLINE_FORMATS, HEADLINE_SHAPES

__all__ = ["HEADLINE_FORMATS", "HEADLINE_SHAPES", "SUITES", "custom_suite", "named_suites"]

_HEADLINE = "16 heads, one query token, pages of 64"
_INDEXER = "The indexer, with an fp8 query"


class _Entry(NamedTuple):
    title: str
    metrics: Callable[[], Iterator[Metric]]
    with_peers: bool = True


def _gpu_suites(device: str) -> dict[str, _Entry]:
    return {
        "headline": _Entry(_HEADLINE, dense.headline),
        "mxfp4": _Entry("MXFP4 against fp8, and scale rows of 18 against 24", dense.mxfp4),
        "ragged": _Entry("Unequal lengths against equal ones", dense.ragged),
        "odd": _Entry("Batches and lengths that are not round", dense.odd),
        "pages": _Entry("Pages of 16 and of 1, and a wide table", dense.pages),
        "long": _Entry("Long requests", dense.long),
        "linear": _Entry("The largest calls against an eighth of their size", dense.linear),
        "wide": _Entry("32 to 256 query rows", dense.wide),
        "peers": _Entry("Other shapes against the fastest peer", dense.peers),
        "fp8-query": _Entry("Those shapes with an fp8 query", dense.fp8_query),
        "host": _Entry("Host time of an eager call", dense.host),
        "append": _Entry("Writing new tokens", partial(rows.append, device)),
        "gather": _Entry("Reading rows as bf16; the floor is a copy of as many bytes", partial(rows.gather, device)),
        "workspace": _Entry("Workspace size at 128 heads x 4 tokens", dense.workspace),
        "formats": _Entry("Other widths and formats", partial(dense.formats, device)),
        "block16": _Entry("MXFP4 in blocks of 16 against 32", dense.block16, with_peers=False),
        "sparse": _Entry("Top 2048 of 8192 tokens", sparse.sparse),
        "nvfp4": _Entry("The same in NVFP4 against fp8", sparse.nvfp4, with_peers=False),
        "v4": _Entry("DeepSeek V4 and V4.1: a window of 128 and the top 512, with a sink", sparse.v4),
        "invariant": _Entry("Batch invariance against the default", dense.invariant),
        "prefill": _Entry("A causal query as long as its request", cliffs.prefill, with_peers=False),
        "cliffs": _Entry("Awkward calls over the same work in its plainest form", cliffs.shapes, with_peers=False),
        "values": _Entry("Outlier channels and extreme values over normal ones", cliffs.values, with_peers=False),
    }


SUITES: dict[str, dict[str, _Entry]] = {
    "cuda": {
        **_gpu_suites("cuda"),
        "indexer": _Entry(_INDEXER, indexer.against_deep_gemm),
        "portable": _Entry("The portable kernel against the default one", dense.portable),
    },
    "cpu": {
        "headline": _Entry(_HEADLINE, cpu.headline),
        "formats": _Entry("Every format", cpu.formats),
        "indexer": _Entry(_INDEXER, partial(indexer.against_pytorch, [(1, 131072), (8, 32768)])),
        "threads": _Entry("One long request on more threads", cpu.threads),
        "memory": _Entry("Memory beyond inputs and output", cpu.memory),
    },
    "hip": {**_gpu_suites("hip"), "indexer": _Entry(_INDEXER, partial(indexer.against_pytorch, indexer.GPU_SHAPES))},
}


def named_suites(names: Sequence[str], device: str, formats: Sequence[str] = FORMATS) -> list[Suite]:
    """The suites called `names`, with only the metrics for `formats`."""
    known = SUITES[device]
    for name in names:
        if name != "all" and name not in known:
            raise ValueError(f"--suite is {name!r}; on --device {device} it must be all, or among: {', '.join(known)}")
    suites = []
    for name in known if "all" in names else dict.fromkeys(names):
        title, build, with_peers = known[name]
        metrics = [metric for metric in build() if metric.cases[0].format in formats]
        if metrics:
            suites.append(Suite(name, title, metrics, with_peers))
    if not suites:
        raise ValueError(f"--suite {' '.join(names)} has no case in --format {' '.join(formats)}")
    return suites


def custom_suite(cases: Sequence[Case]) -> Suite:
    metrics = [
        Metric(f"{format} geometric mean, us", [case for case in cases if case.format == format])
        for format in dict.fromkeys(case.format for case in cases)
    ]
    return Suite("custom", "The shapes asked for", metrics)
