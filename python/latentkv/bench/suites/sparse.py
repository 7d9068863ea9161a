"""A GPU's suites of sparse decode."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter, methodcaller

from latentkv.bench.cases import Case
from latentkv.bench.metrics import Metric
from latentkv.bench.suites.common import (
    OVER_FLOOR,
    against_best_peer,
    case_of,
)


def _top_2048(format: str, heads: int, tokens: int) -> Case:
    """Up to 128 tokens are a batch of decodes. More are the prefill of two prompts, whose rows stay in L2."""
    batch = tokens if tokens <= 128 else 2
    return case_of(batch, 8192, format, heads=heads, q_len=tokens // batch, topk=2048)


def sparse() -> Iterator[Metric]:
    narrow = case_of(128, 8192, "fp8_ds_mla", topk=2048)
    yield Metric("16 heads, over the floor", [narrow], quantity=OVER_FLOOR)
    wide = replace(narrow, heads=128, q_len=2)
    yield Metric("128 heads x 2 tokens, TFLOP/s", [wide], quantity=attrgetter("tflops"))
    for tokens, count in ((1, "1 token"), (32, "32 tokens")):
        yield Metric(f"8 heads, {count}, us", [_top_2048("fp8_ds_mla", 8, tokens)])
    for format in ("bf16", "fp8_ds_mla"):
        for heads, sizes in ((8, (1, 32, 128, 4096)), (64, (1, 32, 128)), (128, (32, 4096))):
            yield from (against_best_peer(_top_2048(format, heads, tokens)) for tokens in sizes)


def nvfp4() -> Iterator[Metric]:
    for heads in (8, 64):
        for tokens in (1, 32, 128):
            fp8 = _top_2048("fp8_ds_mla", heads, tokens)
            yield Metric(f"nvfp4_ds_mla {fp8.name}, over fp8_ds_mla", [replace(fp8, format="nvfp4_ds_mla")], [fp8])


def v4() -> Iterator[Metric]:
    for heads in (64, 8):
        for tokens in (1, 8, 32, 128, 256):
            older = case_of(tokens, 4096, "fp8_ds_v4", heads=heads, topk=512, window_format="fp8_ds_v4")
            newer = replace(older, format="nvfp4_ds_v41", window_format="fp8_ds_v41")
            shape = f"{tokens} x {heads} heads"
            yield Metric(f"V4 {shape}, speed over FlashMLA", [older], quantity=methodcaller("speedup", "vLLM FlashMLA"))
            yield Metric(f"V4.1 {shape}, over V4", [newer], [older])
