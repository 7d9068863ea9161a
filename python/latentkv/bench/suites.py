"""The named suites: their cases, and the means and ratios that are reported for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from latentkv import FORMATS
from latentkv._formats import INDEX_FORMATS, formats_of
from latentkv.bench.cases import Case, equal_lengths, log_normal_lengths
from latentkv.bench.metrics import Metric, Suite
from latentkv.bench.report import Result

HEADLINE_FORMATS = ("bf16", "fp8", "mxfp4")
HEADLINE_SHAPES = {
    "cuda": [(batch, length) for batch in (4, 32, 64, 256) for length in (1024, 8192)],
    "cpu": [(1, 8192), (4, 2048), (4, 8192), (8, 4096), (16, 1024), (32, 1024)],
}
HEADLINE_SHAPES["hip"] = HEADLINE_SHAPES["cuda"]
OVER_FLOOR = attrgetter("over_floor")


def _speed(result: Result) -> float | None:
    return 1 / result.us if result.us else None


def _time_a_byte(result: Result) -> float | None:
    return 1 / result.gbps if result.gbps else None


def _time_a_token(result: Result) -> float | None:
    return result.us / result.tokens if result.us else None


def _case(batch: int, length: int, format: str = "bf16", **options: Any) -> Case:
    return Case.of(equal_lengths(batch, length), format, **options)


def _cases(shapes: Iterable[tuple[int, int]], format: str, **options: Any) -> list[Case]:
    return [_case(batch, length, format, **options) for batch, length in shapes]


def _headline_cases(format: str, **options: Any) -> list[Case]:
    return _cases(HEADLINE_SHAPES["cuda"], format, **options)


def _against_headline(what: str, format: str, **options: Any) -> Metric:
    cases = _headline_cases(format, **options)
    return Metric(f"{format} {what}, over the headline", cases, baseline=_headline_cases(format))


def _headline() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} geometric mean, us", _headline_cases(format))
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} 4x1024, us", [_case(4, 1024, format)])
    for format in ("bf16", "fp8"):
        yield Metric(f"{format} 256x8192, over the floor", [_case(256, 8192, format)], quantity=OVER_FLOOR)


def _mxfp4() -> Iterator[Metric]:
    for batch in (32, 64, 256):
        padded = _case(batch, 8192, "mxfp4")
        fp8, tight = replace(padded, format="fp8"), replace(padded, padded_scales=False)
        yield Metric(f"{padded.name}, speed over fp8", [padded], [fp8], _speed)
        yield Metric(f"{padded.name}, scale rows of 18 over 24", [tight], baseline=[padded])


def _ragged() -> Iterator[Metric]:
    batches = {
        "log-normal": log_normal_lengths(64, 4096),
        "one long among 63": (1024,) * 31 + (102400,) + (1024,) * 32,
        "half empty": (8192, 0) * 32,
    }
    for format in HEADLINE_FORMATS:
        for what, lengths in batches.items():
            equal = _case(len(lengths), sum(lengths) // len(lengths), format)
            yield Metric(f"{format} {what}, over equal lengths", [Case(lengths, format)], baseline=[equal])


def _odd() -> Iterator[Metric]:
    shapes = [(3, 20000), (7, 3000), (13, 777), (17, 12345), (48, 2500), (100, 5000), (133, 1500), (300, 700)]
    for format in HEADLINE_FORMATS:
        name = f"{format} time over floor, over the headline's"
        yield Metric(name, _cases(shapes, format), _headline_cases(format), OVER_FLOOR)


def _pages() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("pages of 16", format, page_size=16)
        yield _against_headline("pages of 1", format, page_size=1)


def _long() -> Iterator[Metric]:
    yield Metric("bf16 1x131072, us", [_case(1, 131072)])
    yield Metric("bf16 ThunderMLA's lengths, us", [Case((4641, 45118, 1730, 1696), q_len=4)])


def _linear() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        for shapes in (((1, 1 << 20), (1, 1 << 17)), ((4096, 1024), (512, 1024))):
            large, eighth = _cases(shapes, format)
            name = f"{format} {large.name}, time a token over {eighth.name}"
            yield Metric(name, [large], [eighth], _time_a_token)


def _wide() -> Iterator[Metric]:
    for heads, q_len in ((16, 2), (32, 1), (16, 4), (64, 1), (128, 1), (128, 2)):
        bf16 = _case(64, 8192, heads=heads, q_len=q_len)
        yield Metric(f"bf16 rows={heads}x{q_len}, us", [bf16])
        for format in ("fp8", "mxfp4"):
            yield Metric(f"{format} rows={heads}x{q_len}, over bf16", [replace(bf16, format=format)], [bf16])


def _peers() -> Iterator[Metric]:
    shapes = [(1, 1024, 8, 1), (1, 8192, 16, 1), (1, 8192, 64, 1), (4, 8192, 128, 1), (1, 131072, 16, 4)]
    shapes += [(7, 3000, 12, 1), (16, 4096, 20, 3)]
    shapes += [(64, 8192, heads, q_len) for heads, q_len in ((32, 1), (64, 1), (128, 1), (128, 2))]
    dense = [
        _case(batch, length, format, heads=heads, q_len=q_len)
        for format in ("bf16", "fp8")
        for batch, length, heads, q_len in shapes
    ]
    sparse = [
        _case(batch, 8192, format, heads=heads, q_len=q_len, topk=2048)
        for format in ("bf16", "fp8_ds_mla")
        for heads in (8, 64)
        for batch, q_len in ((1, 1), (32, 1), (128, 1), (16, 256))
    ]
    for case in (*dense, *sparse):
        yield Metric(f"{case.format} {case.name}, speed over the best", [case], quantity=attrgetter("least_speedup"))


def _host() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} eager call, us on the host", [_case(4, 1024, format, kind="host")])


def _append(device: str) -> Iterator[Metric]:
    for format in formats_of(device):
        yield Metric(f"{format} 256 tokens, us", [_case(4, 1024, format, kind="append", appended=256)])


def _workspace() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = _cases([(1, 131072), (512, 131072)], format, heads=128, q_len=4, kind="workspace")
        yield Metric(f"{format} up to batch 512, MiB", cases, quantity=attrgetter("mib"), combine=max)


def _portable() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("portable kernel", format, cuda_kernel="portable")


def _formats(device: str) -> Iterator[Metric]:
    nearest = {
        _case(64, 8192, format, latent_dim=latent, rope_dim=rope): format
        for format in HEADLINE_FORMATS
        for latent, rope in ((512, 0), (256, 64), (256, 32))
    }
    nearest[_case(64, 8192, "fp16")] = "bf16"
    nearest[_case(64, 8192, "bf16", separate_rope=True)] = "bf16"
    nearest[_case(64, 8192, "fp8_ds_mla")] = "fp8"
    nearest[_case(64, 8192, "mxfp4_rope16")] = "mxfp4"
    for format in formats_of(device):
        if format not in formats_of("cuda"):
            nearest[_case(64, 8192, format)] = "fp8" if format.startswith("fp8") else "mxfp4"
    for case, format in nearest.items():
        name = f"{case.format} {case.name}, time a byte over {format}"
        yield Metric(name, [case], [_case(64, 8192, format)], _time_a_byte)


def _sparse() -> Iterator[Metric]:
    narrow = _case(128, 8192, "fp8_ds_mla", topk=2048)
    yield Metric("16 heads, over the floor", [narrow], quantity=OVER_FLOOR)
    wide = replace(narrow, heads=128, q_len=2)
    yield Metric("128 heads x 2 tokens, TFLOP/s", [wide], quantity=attrgetter("tflops"))


def _invariant() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("batch_invariant", format, batch_invariant=True)


def _cpu_headline() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = _cases(HEADLINE_SHAPES["cpu"], format)
        yield Metric(f"{format} speed over PyTorch", cases, quantity=methodcaller("speedup", "PyTorch"))
        yield Metric(f"{format} share of peak", cases, quantity=attrgetter("peak_share"))
        name = f"{format} speed over vLLM, worst shape"
        yield Metric(name, cases, quantity=methodcaller("speedup", "vLLM"), combine=min)


def _indexer(shapes: Sequence[tuple[int, int]]) -> Iterator[Metric]:
    for format in INDEX_FORMATS:
        scores = [case for heads in (32, 64) for case in _cases(shapes, format, heads=heads)]
        name = f"{format} speed over PyTorch, worst shape"
        yield Metric(name, scores, quantity=methodcaller("speedup", "PyTorch"), combine=min)
        yield Metric(f"{format} select of 2048, over the scores", [replace(case, topk=2048) for case in scores], scores)
        yield Metric(f"{format} 3 query tokens, over one", [replace(scores[-1], q_len=3)], scores[-1:])


def _cpu_formats() -> Iterator[Metric]:
    for format in formats_of("cpu"):
        yield Metric(f"{format} 4x8192, over bf16", [_case(4, 8192, format)], [_case(4, 8192)])


def _cpu_threads() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        alone = _case(1, 32768, format, threads=1)
        for threads in (2, 16):
            name = f"{format} speed on {threads} threads over one"
            yield Metric(name, [replace(alone, threads=threads)], [alone], _speed)


def _cpu_memory() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = [_case(1, 262144, format, kind="memory")]
        yield Metric(f"{format} growth from 4096 tokens to 262144, MiB", cases, quantity=attrgetter("mib"))


SUITES: dict[str, dict[str, tuple[str, Callable[[], Iterator[Metric]]]]] = {
    "cuda": {
        "headline": ("16 heads, one query token, pages of 64", _headline),
        "mxfp4": ("MXFP4 against fp8, and scale rows of 18 against 24", _mxfp4),
        "ragged": ("Unequal lengths against equal ones", _ragged),
        "odd": ("Batches and lengths that are not round", _odd),
        "pages": ("Pages of 16 and of 1", _pages),
        "long": ("Long requests", _long),
        "linear": ("The largest calls against an eighth of their size", _linear),
        "wide": ("32 to 256 query rows", _wide),
        "peers": ("Other shapes, dense and sparse, against the fastest peer", _peers),
        "host": ("Host time of an eager call", _host),
        "append": ("Writing new tokens", partial(_append, "cuda")),
        "workspace": ("Workspace size at 128 heads x 4 tokens", _workspace),
        "portable": ("The portable kernel against the default one", _portable),
        "formats": ("Other widths and formats", partial(_formats, "cuda")),
        "sparse": ("Top 2048 of 8192 tokens", _sparse),
        "invariant": ("Batch invariance against the default", _invariant),
    },
    "cpu": {
        "headline": ("16 heads, one query token, pages of 64", _cpu_headline),
        "formats": ("Every format", _cpu_formats),
        "indexer": ("The indexer, with an fp8 query", partial(_indexer, [(1, 131072), (8, 32768)])),
        "threads": ("One long request on more threads", _cpu_threads),
        "memory": ("Memory beyond inputs and output", _cpu_memory),
    },
}
SUITES["hip"] = {name: suite for name, suite in SUITES["cuda"].items() if name != "portable"} | {
    name: (SUITES["cuda"][name][0], partial(build, "hip"))
    for name, build in (("append", _append), ("formats", _formats))
}
SUITES["hip"]["indexer"] = (
    SUITES["cpu"]["indexer"][0],
    partial(_indexer, [(1, 131072), (8, 32768), (32, 32768), (64, 131072)]),
)


def named_suites(names: Sequence[str], device: str, formats: Sequence[str] = FORMATS) -> list[Suite]:
    """The suites called `names`, with only the metrics for `formats`."""
    known = SUITES[device]
    for name in names:
        if name != "all" and name not in known:
            raise ValueError(f"--suite is {name!r}; on --device {device} it must be all, or among: {', '.join(known)}")
    suites = []
    for name in known if "all" in names else dict.fromkeys(names):
        title, build = known[name]
        metrics = [metric for metric in build() if metric.cases[0].format in formats]
        if metrics:
            suites.append(Suite(name, title, metrics))
    if not suites:
        raise ValueError(f"--suite {' '.join(names)} has no case in --format {' '.join(formats)}")
    return suites


def custom_suite(cases: Sequence[Case]) -> Suite:
    metrics = [
        Metric(f"{format} geometric mean, us", [case for case in cases if case.format == format])
        for format in dict.fromkeys(case.format for case in cases)
    ]
    return Suite("custom", "The shapes asked for", metrics)
