"""The limit that the project sets itself for each summary of `latentkv bench`."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Limit:
    value: float
    at_least: bool = False

    def admits(self, measured: float) -> bool:
        return measured >= self.value if self.at_least else measured <= self.value

    def __str__(self) -> str:
        return f"{'>=' if self.at_least else '<='} {self.value:.4g}"


def _at_least(value: float) -> Limit:
    return Limit(value, at_least=True)


# By suite, then by a shell pattern for the summary's name. The first pattern that matches counts.
Limits = dict[str, dict[str, Limit]]


def _hopper(h200: bool) -> Limits:
    """The limits of an H200, or else of an H100."""
    return {
        "headline": {
            "bf16 geometric mean, us": Limit(48 if h200 else 60),
            "fp8 geometric mean, us": Limit(30.5 if h200 else 36.5),
            "mxfp4 geometric mean, us": Limit(29.5),
            "* 4x1024, us": Limit(7.5),
            "bf16 256x8192, over the floor": Limit(1.06),
            "fp8 256x8192, over the floor": Limit(1.15 if h200 else 1.06),
        },
        "mxfp4": {
            "*, speed over fp8": _at_least(1.15 if h200 else 1.5),
            "*, scale rows of 18 over 24": Limit(1.0),
        },
        "ragged": {"*, over equal lengths": Limit(1.15)},
        "odd": {"* time over floor, over the headline's": Limit(1.15)},
        "pages": {
            "* pages of 16, *": Limit(1.05),
            "mxfp4 pages of 1, *": Limit(1.5),
            "* pages of 1, *": Limit(1.25),
            "* 4x1024 in a wide table, us": Limit(7.5),
        },
        "long": {
            "bf16 1x131072, us": Limit(45 if h200 else 60),
            "bf16 ThunderMLA's lengths, us": Limit(38),
        },
        "linear": {"*, time a token over *": Limit(1.15)},
        "wide": {
            # The times are the best of FlashMLA, FlashInfer and FlashAttention-3 on that card.
            "bf16 rows=16x2, us": Limit(151.4 if h200 else 218.6),
            "bf16 rows=32x1, us": Limit(150.1 if h200 else 215.8),
            "bf16 rows=16x4, us": Limit(157.6 if h200 else 228.6),
            "bf16 rows=64x1, us": Limit(157.3 if h200 else 226.3),
            "bf16 rows=128x1, us": Limit(221.2 if h200 else 246.8),
            "bf16 rows=128x2, us": Limit(427.5 if h200 else 483.7),
            # What fp8 took on an H200 at commit 76d4a9f. Arithmetic bounds these, and an H100's is as fast.
            "mxfp4 rows=16x2, us": Limit(103.9),
            "mxfp4 rows=32x1, us": Limit(103.9),
            "mxfp4 rows=16x4, us": Limit(137.9),
            "mxfp4 rows=64x1, us": Limit(137.9),
            "mxfp4 rows=128x1, us": Limit(243.6),
            "mxfp4 rows=128x2, us": Limit(473.8),
            "* rows=128x?, over bf16": Limit(1.2),
            "*, over bf16": Limit(1.0),
        },
        # FlashMLA's fp8 kernel rounds the query, whose bits we keep.
        "peers": {"fp8 *, speed over the best": _at_least(1 / 1.05), "*, speed over the best": _at_least(1.0)},
        "fp8-query": {
            "fp8 64x8192 rows=32x1 *": _at_least(1.0),
            "fp8 64x8192 *": _at_least(1.07),
            "*, speed over the best": _at_least(1.0),
        },
        "host": {"* eager call, us on the host": Limit(15)},
        "append": {"* 256 tokens, us": Limit(3.5)},
        "gather": {"*, over a copy": Limit(1.3)},
        "workspace": {"* up to batch 512, MiB": Limit(64)},
        "portable": {"* portable kernel, over the headline": Limit(1.35)},
        "formats": {"*, time a byte over *": Limit(1.2)},
        "sparse": {
            "16 heads, over the floor": Limit(1.4),
            "128 heads x 2 tokens, TFLOP/s": _at_least(410),
            "8 heads, 1 token, us": Limit(8),
            "8 heads, 32 tokens, us": Limit(19),
            "*, speed over the best": _at_least(1.0),
        },
        "block16": {"mxfp4_block16, over mxfp4": Limit(1.15)},
        "nvfp4": {"*, over fp8_ds_mla": Limit(1.0)},
        "v4": {
            "V4 * x 8 heads, speed over FlashMLA": _at_least(1.6),
            "V4 *, speed over FlashMLA": _at_least(1.0),
            "V4.1 *, over V4": Limit(1.0),
        },
        "prefill": {"*, over unmasked": Limit(0.6)},
        "cliffs": {"index types: *": Limit(1.03), "one token each: *": Limit(1.03), "*": Limit(1.25)},
        "values": {"outliers: *": Limit(2), "extreme: *": Limit(4)},
        "indexer": {
            "fp8_index *: scores, speed over DeepGEMM": _at_least(1.0),
            "mxfp4_index *: scores, speed over DeepGEMM": _at_least(1.4),
            "*: select, speed over DeepGEMM and vLLM": _at_least(1.0),
            "*: select less 8 us, over the scores": Limit(1.15),
            "*: 3 query tokens, over one": Limit(1.6),
        },
        "invariant": {"* batch_invariant, over the headline": Limit(1.25)},
    }


_CPU: Limits = {
    "headline": {
        "bf16 speed over PyTorch": _at_least(1.5),
        "* speed over PyTorch": _at_least(1.3),
        "* share of peak": _at_least(0.7),
        "* speed over vLLM, worst shape": _at_least(1.0),
    },
    "formats": {"* 4x8192, over bf16": Limit(2.0)},
    "indexer": {
        "* speed over PyTorch, worst shape": _at_least(2.0),
        "* select of 2048, over the scores": Limit(1.15),
        "* 3 query tokens, over one": Limit(3.0),  # a CPU is bound by arithmetic
    },
    "threads": {
        "* speed on 2 threads over one": _at_least(1.8),
        "* speed on 16 threads over one": _at_least(8.0),
    },
    # A byte for each token of the longer request leaves room for the allocator's noise, but not for an array.
    "memory": {"* growth from 4096 tokens to 262144, MiB": Limit(0.25)},
}


def limits_of(device: str, card: str) -> Limits:
    if device == "cpu":
        return _CPU
    hopper = re.search(r"\bH[12]00\b", card)
    return _hopper(h200=hopper[0] == "H200") if hopper else {}


def find(limits: Limits, suite: str, summary: str) -> Limit | None:
    return next((limit for pattern, limit in limits.get(suite, {}).items() if fnmatchcase(summary, pattern)), None)
