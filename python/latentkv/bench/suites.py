"""The named suites: every speed and memory target of the project, with the cases that decide it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter, methodcaller
from typing import Any

from latentkv import FORMATS
from latentkv.bench.cases import Case, equal_lengths, log_normal_lengths
from latentkv.bench.report import Result
from latentkv.bench.targets import Suite, Target

HEADLINE_FORMATS = ("bf16", "fp8", "mxfp4")
HEADLINE_SHAPES = {
    "cuda": [(batch, length) for batch in (4, 32, 64, 256) for length in (1024, 8192)],
    "cpu": [(1, 8192), (4, 2048), (4, 8192), (8, 4096), (16, 1024), (32, 1024)],
}
OVER_FLOOR = attrgetter("over_floor")


def _speed(result: Result) -> float | None:
    return 1 / result.us if result.us else None


def _time_a_byte(result: Result) -> float | None:
    return 1 / result.gbps if result.gbps else None


def _time_a_token(result: Result) -> float | None:
    return result.us / result.tokens if result.us else None


def _case(batch: int, length: int, format: str = "bf16", **options: Any) -> Case:
    return Case(equal_lengths(batch, length), format, **options)


def _cases(shapes: Iterable[tuple[int, int]], format: str, **options: Any) -> list[Case]:
    return [_case(batch, length, format, **options) for batch, length in shapes]


def _headline_cases(format: str, **options: Any) -> list[Case]:
    return _cases(HEADLINE_SHAPES["cuda"], format, **options)


def _against_headline(what: str, format: str, limit: float, **options: Any) -> Target:
    cases = _headline_cases(format, **options)
    return Target(f"{format} {what}, over the headline", cases, limit, baseline=_headline_cases(format))


# Each GPU suite is given whether the card is an H200; the other limits are an H100's.


def _headline(h200: bool) -> Iterator[Target]:
    for format, mean in zip(HEADLINE_FORMATS, (47, 30, 26) if h200 else (57, 35, 28), strict=True):
        yield Target(f"{format} geometric mean, us", _headline_cases(format), mean)
    for format, limit in zip(HEADLINE_FORMATS, (7, 6.5, 6.5), strict=True):
        yield Target(f"{format} 4x1024, us", [_case(4, 1024, format)], limit)
    for format, bound in (("bf16", 1.06), ("fp8", 1.15 if h200 else 1.06)):
        yield Target(f"{format} 256x8192, over the floor", [_case(256, 8192, format)], bound, quantity=OVER_FLOOR)


def _mxfp4(h200: bool) -> Iterator[Target]:
    for batch in (32, 64, 256):
        padded = _case(batch, 8192, "mxfp4")
        fp8, tight = replace(padded, format="fp8"), replace(padded, padded_scales=False)
        limit = 1.15 if h200 else 1.5
        yield Target(f"{padded.name}, speed over fp8", [padded], limit, [fp8], _speed, at_least=True)
        yield Target(f"{padded.name}, scale rows of 18 over 24", [tight], 1.0, baseline=[padded])


def _ragged(_h200: bool) -> Iterator[Target]:
    batches = {
        "log-normal": log_normal_lengths(64, 4096),
        "one long among 63": (1024,) * 31 + (102400,) + (1024,) * 32,
        "half empty": (8192, 0) * 32,
    }
    for format in HEADLINE_FORMATS:
        for what, lengths in batches.items():
            equal = _case(len(lengths), sum(lengths) // len(lengths), format)
            yield Target(f"{format} {what}, over equal lengths", [Case(lengths, format)], 1.15, baseline=[equal])


def _odd(_h200: bool) -> Iterator[Target]:
    shapes = [(3, 20000), (7, 3000), (13, 777), (17, 12345), (48, 2500), (100, 5000), (133, 1500), (300, 700)]
    for format in HEADLINE_FORMATS:
        name = f"{format} time over floor, over the headline's"
        yield Target(name, _cases(shapes, format), 1.15, _headline_cases(format), OVER_FLOOR)


def _pages(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("pages of 16", format, 1.05, page_size=16)
        yield _against_headline("pages of 1", format, 1.5 if format == "mxfp4" else 1.25, page_size=1)


def _long(h200: bool) -> Iterator[Target]:
    yield Target("bf16 1x131072, us", [_case(1, 131072)], 45 if h200 else 60)
    yield Target("bf16 ThunderMLA's lengths, us", [Case((4641, 45118, 1730, 1696), q_len=4)], 38)


def _linear(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        for shapes in (((1, 1 << 20), (1, 1 << 17)), ((4096, 1024), (512, 1024))):
            large, eighth = _cases(shapes, format)
            name = f"{format} {large.name}, time a token over {eighth.name}"
            yield Target(name, [large], 1.15, [eighth], _time_a_token)


def _wide(h200: bool) -> Iterator[Target]:
    # The best of FlashMLA, FlashInfer and FlashAttention-3, by heads and query tokens: on an H100, on an H200.
    best_peer_us = {
        (16, 2): (218.6, 151.4),
        (32, 1): (215.8, 150.1),
        (16, 4): (228.6, 157.6),
        (64, 1): (226.3, 157.3),
        (128, 1): (246.8, 221.2),
        (128, 2): (483.7, 427.5),
    }
    for (heads, q_len), limits in best_peer_us.items():
        bf16 = _case(64, 8192, heads=heads, q_len=q_len)
        yield Target(f"bf16 rows={heads}x{q_len}, us", [bf16], limits[h200])
        for format in ("fp8", "mxfp4"):
            limit = 1.0 if heads * q_len <= 64 else 1.2
            yield Target(f"{format} rows={heads}x{q_len}, over bf16", [replace(bf16, format=format)], limit, [bf16])


def _host(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        yield Target(f"{format} eager call, us on the host", [_case(4, 1024, format, kind="host")], 15)


def _append(_h200: bool) -> Iterator[Target]:
    for format in FORMATS:
        if format != "fp32":
            yield Target(f"{format} 256 tokens, us", [_case(4, 1024, format, kind="append", appended=256)], 3.5)


def _workspace(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        cases = _cases([(1, 131072), (512, 131072)], format, heads=128, q_len=4, kind="workspace")
        yield Target(f"{format} up to batch 512, MiB", cases, 64, quantity=attrgetter("mib"), combine=max)


def _portable(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("portable kernel", format, 1.35, cuda_kernel="portable")


def _formats(_h200: bool) -> Iterator[Target]:
    nearest = {
        _case(64, 8192, format, latent_dim=latent, rope_dim=rope): format
        for format in HEADLINE_FORMATS
        for latent, rope in ((512, 0), (256, 64), (256, 32))
    }
    nearest[_case(64, 8192, "fp16")] = "bf16"
    nearest[_case(64, 8192, "bf16", separate_rope=True)] = "bf16"
    nearest[_case(64, 8192, "fp8_ds_mla")] = "fp8"
    nearest[_case(64, 8192, "mxfp4_rope16")] = "mxfp4"
    for case, format in nearest.items():
        name = f"{case.format} {case.name}, time a byte over {format}"
        yield Target(name, [case], 1.2, [_case(64, 8192, format)], _time_a_byte)


def _sparse(_h200: bool) -> Iterator[Target]:
    narrow = _case(128, 8192, "fp8_ds_mla", topk=2048)
    yield Target("16 heads, over the floor", [narrow], 1.4, quantity=OVER_FLOOR)
    wide = replace(narrow, heads=128, q_len=2)
    yield Target("128 heads x 2 tokens, TFLOP/s", [wide], 410, quantity=attrgetter("tflops"), at_least=True)


def _invariant(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        yield _against_headline("batch_invariant", format, 1.25, batch_invariant=True)


def _cpu_headline(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        cases = _cases(HEADLINE_SHAPES["cpu"], format)
        for name, limit, quantity in (
            ("speed over PyTorch", 1.5 if format == "bf16" else 1.3, methodcaller("speedup", "PyTorch")),
            ("share of peak", 0.7, attrgetter("peak_share")),
        ):
            yield Target(f"{format} {name}", cases, limit, quantity=quantity, at_least=True)
        name = f"{format} speed over vLLM, worst shape"
        yield Target(name, cases, 1.0, quantity=methodcaller("speedup", "vLLM"), at_least=True, combine=min)


def _cpu_threads(_h200: bool) -> Iterator[Target]:
    for format in HEADLINE_FORMATS:
        alone = _case(1, 32768, format, threads=1)
        for threads, limit in ((2, 1.8), (16, 8.0)):
            name = f"{format} speed on {threads} threads over one"
            yield Target(name, [replace(alone, threads=threads)], limit, [alone], _speed, at_least=True)


def _cpu_memory(_h200: bool) -> Iterator[Target]:
    # The limit is a byte for each token of the longer request: room for the allocator's noise, not for an array.
    for format in HEADLINE_FORMATS:
        cases = [_case(1, 262144, format, kind="memory")]
        yield Target(f"{format} growth from 4096 tokens to 262144, MiB", cases, 0.25, quantity=attrgetter("mib"))


SUITES: dict[str, dict[str, tuple[str, Callable[[bool], Iterator[Target]]]]] = {
    "cuda": {
        "headline": ("16 heads, one query token, pages of 64", _headline),
        "mxfp4": ("MXFP4 against fp8, and scale rows of 18 against 24", _mxfp4),
        "ragged": ("Unequal lengths against equal ones", _ragged),
        "odd": ("Batches and lengths that are not round", _odd),
        "pages": ("Pages of 16 and of 1", _pages),
        "long": ("Long requests", _long),
        "linear": ("The largest calls against an eighth of their size", _linear),
        "wide": ("32 to 256 query rows", _wide),
        "host": ("Host time of an eager call", _host),
        "append": ("Writing new tokens", _append),
        "workspace": ("Workspace size at 128 heads x 4 tokens", _workspace),
        "portable": ("The portable kernel against the default one", _portable),
        "formats": ("Other widths and formats", _formats),
        "sparse": ("Top 2048 of 8192 tokens", _sparse),
        "invariant": ("Batch invariance against the default", _invariant),
    },
    "cpu": {
        "headline": ("16 heads, one query token, pages of 64", _cpu_headline),
        "threads": ("One long request on more threads", _cpu_threads),
        "memory": ("Memory beyond inputs and output", _cpu_memory),
    },
}


def named_suites(names: Sequence[str], device: str, card: str, formats: Sequence[str] = FORMATS) -> list[Suite]:
    """The suites called `names`, with the limits of this card, and only the targets for `formats`."""
    known = SUITES[device]
    for name in names:
        if name != "all" and name not in known:
            raise ValueError(f"--suite is {name!r}; on --device {device} it must be all, or among: {', '.join(known)}")
    hopper = re.search(r"\bH[12]00\b", card)
    suites = []
    for name in known if "all" in names else dict.fromkeys(names):
        title, build = known[name]
        targets = [t for t in build(hopper is not None and hopper[0] == "H200") if t.cases[0].format in formats]
        if device == "cuda" and hopper is None:
            targets = [replace(target, limit=None) for target in targets]
        if targets:
            suites.append(Suite(name, title, targets))
    if not suites:
        raise ValueError(f"--suite {' '.join(names)} has no case in --format {' '.join(formats)}")
    return suites


def custom_suite(cases: Sequence[Case]) -> Suite:
    targets = [
        Target(f"{format} geometric mean, us", [case for case in cases if case.format == format], None)
        for format in dict.fromkeys(case.format for case in cases)
    ]
    return Suite("custom", "The shapes asked for", targets)
