"""Calls that could be slow, each against the same work in its plainest form."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from latentkv.bench.cases import Case, Values
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    case_of,
    cases_of,
)

_QUANTIZED = ("fp8", "mxfp4", "fp8_ds_mla")


def _over(case: Case, *plain: Case, what: str) -> Metric:
    return Metric(f"{what}: {case.format} {case.name}", [case], plain, combine=sum)


def _uneven_batches(format: str) -> Iterator[Metric]:
    plain = case_of(64, 8192, format)
    padded = replace(plain, q_lens=(1,) * 64, q_padding=2048 - 64)
    for case in (padded, replace(padded, gives_max_q_len=False)):
        yield _over(case, plain, what="padded query")

    for heads, q_len in ((16, 256), (128, 4)):
        plain = case_of(7, 4096, format, heads=heads, q_len=q_len)
        yield _over(replace(plain, lengths=(4096,) * 3 + (0,) + (4096,) * 4), plain, what="an empty request")

    # Empty requests get rows of zeros. The live ones are long enough for writing those to be the smaller part.
    for batch, length in ((512, 8192), (4096, 65536)):
        live = range(batch // 14, batch, batch // 7)
        scattered = Case.of(tuple(length * (request in live) for request in range(batch)), format)
        yield _over(scattered, case_of(len(live), length, format), what="scattered requests")

    mixed = case_of(64, 4096, format, q_lens=(1,) * 31 + (512,) + (1,) * 32)
    yield _over(mixed, case_of(63, 4096, format), case_of(1, 4096, format, q_len=512), what="a prompt among decodes")


def _other_forms(format: str) -> Iterator[Metric]:
    for batch, q_len, round_q_len in ((1, 65, 128), (64, 3, 4)):
        plain = case_of(batch, 8192, format, q_len=round_q_len)
        yield _over(replace(plain, q_len=q_len), plain, what="odd query length")
    for plain in cases_of([(4, 1024), (64, 1024)], format):
        yield _over(replace(plain, int64=True), plain, what="index types")
        yield _over(replace(plain, q_lens=(1,) * plain.batch), plain, what="one token each")


def shapes() -> Iterator[Metric]:
    for format in ("bf16", "fp8"):
        yield from _uneven_batches(format)
        yield from _other_forms(format)
    for format in _QUANTIZED:
        plain = case_of(64, 8192, format, heads=128)
        yield _over(replace(plain, query="fp16"), plain, what="fp16 query")


def values() -> Iterator[Metric]:
    for format in _QUANTIZED:
        for kind in get_args(Values)[1:]:
            for heads in (16, 64):
                plain = case_of(16, 2048, format, heads=heads)
                yield _over(replace(plain, values=kind), plain, what=kind.partition("-")[0])
        plain = case_of(64, 8192, format, heads=64, query="fp16")
        yield _over(replace(plain, values="outliers-3000"), plain, what="outliers")


def prefill() -> Iterator[Metric]:
    for format in ("bf16", "fp8"):
        for length in (2048, 4096):
            causal = case_of(1, length, format, q_len=length)
            yield Metric(f"{format} {length} tokens, over unmasked", [causal], [replace(causal, causal=False)])
