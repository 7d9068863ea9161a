"""A GPU's suites of dense decode."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

from latentkv._formats import formats_of
from latentkv.bench.cases import Case, log_normal_lengths
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    HEADLINE_FORMATS,
    OVER_FLOOR,
    against_best_peer,
    against_headline,
    case_of,
    cases_of,
    headline_cases,
    speed,
    time_a_byte,
    time_a_token,
)

_PEER_SHAPES = [  # batch, length, heads, query tokens
    *((1, 1024, 8, 1), (1, 8192, 16, 1), (1, 8192, 64, 1), (4, 8192, 128, 1), (1, 131072, 16, 4)),
    *((7, 3000, 12, 1), (16, 4096, 20, 3)),
    *((64, 8192, heads, q_len) for heads, q_len in ((32, 1), (64, 1), (128, 1), (128, 2))),
]


def headline() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} geometric mean, us", headline_cases(format))
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} 4x1024, us", [case_of(4, 1024, format)])
    for format in ("bf16", "fp8"):
        yield Metric(f"{format} 256x8192, over the floor", [case_of(256, 8192, format)], quantity=OVER_FLOOR)


def mxfp4() -> Iterator[Metric]:
    for batch in (32, 64, 256):
        padded = case_of(batch, 8192, "mxfp4")
        fp8, tight = replace(padded, format="fp8"), replace(padded, padded_scales=False)
        yield Metric(f"{padded.name}, speed over fp8", [padded], [fp8], speed)
        yield Metric(f"{padded.name}, scale rows of 18 over 24", [tight], baseline=[padded])


def ragged() -> Iterator[Metric]:
    batches = {
        "log-normal": log_normal_lengths(64, 4096),
        "one long among 63": (1024,) * 31 + (102400,) + (1024,) * 32,
        "half empty": (8192, 0) * 32,
    }
    for format in HEADLINE_FORMATS:
        for what, lengths in batches.items():
            equal = case_of(len(lengths), sum(lengths) // len(lengths), format)
            yield Metric(f"{format} {what}, over equal lengths", [Case(lengths, format)], baseline=[equal])


def odd() -> Iterator[Metric]:
    shapes = [(3, 20000), (7, 3000), (13, 777), (17, 12345), (48, 2500), (100, 5000), (133, 1500), (300, 700)]
    for format in HEADLINE_FORMATS:
        name = f"{format} time over floor, over the headline's"
        yield Metric(name, cases_of(shapes, format), headline_cases(format), OVER_FLOOR)


def pages() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield against_headline("pages of 16", format, page_size=16)
        yield against_headline("pages of 1", format, page_size=1)
        # An engine's table has room for its longest request, so the shapes don't tell that the call is short.
        yield Metric(f"{format} 4x1024 in a wide table, us", [case_of(4, 1024, format, table_tokens=131072)])


def long() -> Iterator[Metric]:
    yield Metric("bf16 1x131072, us", [case_of(1, 131072)])
    yield Metric("bf16 ThunderMLA's lengths, us", [Case((4641, 45118, 1730, 1696), q_len=4)])


def linear() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        for shapes in (((1, 1 << 20), (1, 1 << 17)), ((4096, 1024), (512, 1024))):
            large, eighth = cases_of(shapes, format)
            name = f"{format} {large.name}, time a token over {eighth.name}"
            yield Metric(name, [large], [eighth], time_a_token)


def wide() -> Iterator[Metric]:
    for heads, q_len in ((16, 2), (32, 1), (16, 4), (64, 1), (128, 1), (128, 2)):
        bf16 = case_of(64, 8192, heads=heads, q_len=q_len)
        yield Metric(f"bf16 rows={heads}x{q_len}, us", [bf16])
        yield Metric(f"mxfp4 rows={heads}x{q_len}, us", [replace(bf16, format="mxfp4")])
        for format in ("fp8", "mxfp4"):
            yield Metric(f"{format} rows={heads}x{q_len}, over bf16", [replace(bf16, format=format)], [bf16])


def _against_peers(format: str, **options: Any) -> Iterator[Metric]:
    for batch, length, heads, q_len in _PEER_SHAPES:
        yield against_best_peer(case_of(batch, length, format, heads=heads, q_len=q_len, **options))


def peers() -> Iterator[Metric]:
    for format in ("bf16", "fp8"):
        yield from _against_peers(format)


def fp8_query() -> Iterator[Metric]:
    return _against_peers("fp8", query="fp8")


def host() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield Metric(f"{format} eager call, us on the host", [case_of(4, 1024, format, kind="host")])


def workspace() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        cases = cases_of([(1, 131072), (512, 131072)], format, heads=128, q_len=4, kind="workspace")
        yield Metric(f"{format} up to batch 512, MiB", cases, quantity=attrgetter("mib"), combine=max)


def portable() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield against_headline("portable kernel", format, cuda_kernel="portable")


def formats(device: str) -> Iterator[Metric]:
    nearest = {
        case_of(64, 8192, format, latent_dim=latent, rope_dim=rope): format
        for format in HEADLINE_FORMATS
        for latent, rope in ((512, 0), (256, 64), (256, 32))
    }
    nearest[case_of(64, 8192, "bf16", separate_rope=True)] = "bf16"
    for format in formats_of(device):
        if format not in HEADLINE_FORMATS:
            like = "fp8" if format.startswith("fp8") else "mxfp4" if "fp4" in format else "bf16"
            nearest[case_of(64, 8192, format)] = like
    for case, format in nearest.items():
        name = f"{case.format} {case.name}, time a byte over {format}"
        yield Metric(name, [case], [case_of(64, 8192, format)], time_a_byte)


def invariant() -> Iterator[Metric]:
    for format in HEADLINE_FORMATS:
        yield against_headline("batch_invariant", format, batch_invariant=True)


def block16() -> Iterator[Metric]:
    yield Metric("mxfp4_block16, over mxfp4", headline_cases("mxfp4_block16"), headline_cases("mxfp4"))
