"""What `latentkv verify` runs: the writers, decode in each of its modes, merge and the indexer."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import latentkv as lkv
from latentkv._formats import FIXED_WIDTH_FORMATS, INDEX_FORMATS, widths_of
from latentkv.verify.arrays import host_values, query_dtype, to_device
from latentkv.verify.reference import Floats, attend, cache_rows

_SM_SCALE = 0.1352  # DeepSeek V3's
_LSE_BOUND = 1e-2
SCORE_BOUND = 2e-3
# The most that quantizing may change normally distributed rows, as relative L2, by the first word of a format.
_QUANTIZATION_BOUNDS = {
    "bf16": 2**-9,
    "fp16": 2**-12,
    "fp32": 0.0,
    "fp8": 2**-5,
    "mxfp4": 2**-3,
    "nvfp4": 2**-3,
}


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "wrong", "failed", "unsupported", "-"]  # "-": the check is not for that format or device
    error: float | None = None
    note: str = ""
    kernel: str = ""


@dataclass(frozen=True)
class _Scenario:
    lengths: tuple[int, ...]
    heads: int = 16
    q_len: int = 1
    page_size: int = 64
    latent_dim: int = 512
    rope_dim: int = 64
    addressing: Literal["table", "indptr", "sparse"] = "table"
    window: int | None = None
    two_caches: bool = False  # the second half of each list goes to `extra`
    outliers: bool = False
    sink: bool = False
    batch_invariant: bool = False

    def in_widths_of(self, format: str) -> "_Scenario":
        """The usual widths stand for a format's own."""
        latent_dim, rope_dim = widths_of(format)
        return replace(self, latent_dim=latent_dim, rope_dim=rope_dim) if self.has_usual_widths else self

    @property
    def has_usual_widths(self) -> bool:
        return (self.latent_dim, self.rope_dim) == (512, 64)


@dataclass(frozen=True)
class _Batch:
    """Shuffled pages, with NaN in every slot that no request owns."""

    kv: NDArray[np.float32]
    q: NDArray[np.float32]
    addressing: dict[str, NDArray[np.int32]]
    seen: list[list[NDArray[Any]]]  # the slots that each query token of each request attends


@functools.lru_cache(maxsize=1)
def _make_batch(scenario: _Scenario) -> _Batch:
    random = np.random.default_rng(0)
    page_size, width, q_len = scenario.page_size, scenario.latent_dim + scenario.rope_dim, scenario.q_len
    counts = [math.ceil(length / page_size) for length in scenario.lengths]
    spare, *order = random.permutation(sum(counts) + 1)
    pages = np.split(np.array(order), np.cumsum(counts)[:-1])
    slots = [
        (p[:, None] * page_size + np.arange(page_size)).ravel()[:n]
        for p, n in zip(pages, scenario.lengths, strict=True)
    ]

    kv = np.full(((sum(counts) + 1) * page_size, width), np.nan, np.float32)
    kv[np.concatenate(slots)] = random.standard_normal((sum(scenario.lengths), width), np.float32)
    if scenario.outliers:
        kv[:, [5, width - 3]] *= 20
    q = random.standard_normal((len(counts), q_len, scenario.heads, width), np.float32)

    addressing: dict[str, Any]
    seen = [[owned[: max(0, len(owned) - q_len + 1 + token)] for token in range(q_len)] for owned in slots]
    if scenario.window:
        seen = [[visible[-scenario.window :] for visible in request] for request in seen]
    if scenario.addressing == "sparse":
        holes = np.full(100, -1)
        indices = [[random.choice(np.append(owned, holes), 256) for _ in range(q_len)] for owned in slots]
        addressing, seen = {"indices": indices}, [[picked[picked >= 0] for picked in request] for request in indices]
    elif scenario.addressing == "indptr":
        addressing = {"kv_indptr": np.cumsum([0, *counts]), "kv_indices": order, "seq_lens": scenario.lengths}
    else:
        table = [np.append(owned, [spare] * (max(counts) - len(owned))) for owned in pages]
        addressing = {"block_table": table, "seq_lens": scenario.lengths}
    arrays = {name: np.array(values, np.int32) for name, values in addressing.items()}
    return _Batch(kv.reshape(-1, page_size, width), q, arrays, seen)


def _relative_error(got: Floats, expected: Floats) -> float:
    """Infinite for NaN, so that `max` keeps it."""
    error = float(np.linalg.norm(got - expected) / max(float(np.linalg.norm(expected)), 1e-100))
    return math.inf if math.isnan(error) else error


def error_bound(format: str) -> float:
    """The relative error of an output that docs/api.md promises."""
    return 1e-5 if format == "fp32" else 4e-3


def _judge(out: Any, lse: Any, expected: tuple[Floats, Floats], format: str, kernel: str = "") -> Finding:
    error = max(map(_relative_error, host_values(out), expected[0]))
    bound = error_bound(format)
    if error > bound:
        return Finding("wrong", error, f"a request's error is {error:.1e}, above {bound:g}", kernel)
    if not np.allclose(host_values(lse), expected[1], rtol=0, atol=_LSE_BOUND):
        return Finding("wrong", error, f"lse is off by more than {_LSE_BOUND:g}", kernel)
    return Finding("ok", error, kernel=kernel)


class _Call:
    """A scenario's tensors on a device, and the result that they should give."""

    def __init__(self, scenario: _Scenario, format: str, device: str) -> None:
        batch = _make_batch(scenario)
        q = batch.q.astype(query_dtype(format))
        self.q = to_device(q, device)
        self.cache = lkv.quantize(to_device(batch.kv, device), format, latent_dim=scenario.latent_dim)
        self.options: dict[str, Any] = {name: to_device(array, device) for name, array in batch.addressing.items()}
        self.options.update(sm_scale=_SM_SCALE, batch_invariant=scenario.batch_invariant)
        if scenario.window:
            self.options["window"] = scenario.window
        if scenario.two_caches:
            first, second = (to_device(half, device) for half in np.split(batch.addressing["indices"], 2, axis=-1))
            self.options.update(indices=first, extra=(self.cache, second))
        sink = None
        if scenario.sink:
            sink = np.arange(scenario.heads, dtype=np.float64)
            self.options["sink"] = to_device(sink.astype(np.float32), device)

        rows = cache_rows(self.cache, scenario.latent_dim)
        out, lse = np.empty((*q.shape[:3], scenario.latent_dim)), np.empty(q.shape[:3])
        for request, token in np.ndindex(*q.shape[:2]):
            query, seen = host_values(q[request, token]), rows[batch.seen[request][token]]
            out[request, token], lse[request, token] = attend(query, seen, scenario.latent_dim, _SM_SCALE, sink)
        self.expected = (out, lse)


def _check_decode(scenario: _Scenario, format: str, device: str) -> Finding:
    has_own_widths = format in ("fp8_ds_mla", "mxfp4_rope16", *FIXED_WIDTH_FORMATS)
    if format in INDEX_FORMATS or (has_own_widths and not scenario.has_usual_widths):
        return Finding("-")
    call = _Call(scenario.in_widths_of(format), format, device)
    kernel = lkv.explain(call.q, call.cache, **call.options).kernel
    decode: Callable[..., Any] = lkv.sparse_decode if scenario.addressing == "sparse" else lkv.decode
    out, lse = decode(call.q, call.cache, return_lse=True, **call.options)
    return _judge(out, lse, call.expected, format, kernel)


def _check_merge(format: str, device: str) -> Finding:
    """Two shards of each request, the second empty for some, merged into the whole."""
    if format in INDEX_FORMATS:
        return Finding("-")
    scenario = _Scenario((300, 100, 129)).in_widths_of(format)
    call = _Call(scenario, format, device)
    table, lengths = _make_batch(scenario).addressing["block_table"], np.array(scenario.lengths, np.int32)
    first = np.minimum(lengths, 2 * scenario.page_size)
    parts = [
        lkv.decode(
            call.q,
            call.cache,
            sm_scale=_SM_SCALE,
            block_table=to_device(pages, device),
            seq_lens=to_device(tokens, device),
            return_lse=True,
        )
        for pages, tokens in ((table[:, :2], first), (table[:, 2:], lengths - first))
    ]
    out, lse = lkv.merge([part[0] for part in parts], [part[1] for part in parts])
    return _judge(out, lse, call.expected, format)


def _check_indexer(format: str, device: str) -> Finding:
    """The scores against float64, and the selection against a sort of those scores."""
    if format not in INDEX_FORMATS:
        return Finding("-")
    topk, batch = 200, _make_batch(_Scenario((3000, 0, 70), heads=40, q_len=2, page_size=24).in_widths_of(format))
    q, weights = batch.q.astype(query_dtype(format)), batch.q[..., 0].copy()
    keys = lkv.quantize(to_device(batch.kv, device), format)
    operands = (to_device(q, device), to_device(weights, device), keys)
    pages = {name: to_device(array, device) for name, array in batch.addressing.items()}
    scores = host_values(lkv.index_scores(*operands, **pages))
    chosen, counts = map(host_values, lkv.select(*operands, topk, **pages))

    rows, error = cache_rows(keys, 128), 0.0
    for token in np.ndindex(*q.shape[:2]):
        slots = batch.seen[token[0]][token[1]]
        got = scores[token][: len(slots)]
        error = max(error, _relative_error(got, weights[token] @ np.maximum(host_values(q[token]) @ rows[slots].T, 0)))
        best = slots[np.sort(np.argsort(-got, kind="stable")[:topk])]
        if counts[token] != len(best) or not np.array_equal(chosen[token], [*best, *[-1] * (topk - len(best))]):
            return Finding("wrong", error, "select does not give the best keys")
    if error > SCORE_BOUND:
        return Finding("wrong", error, f"a token's error is {error:.1e}, above {SCORE_BOUND:g}")
    return Finding("ok", error)


def _check_writers(format: str, device: str) -> Finding:
    """`quantize` keeps the values, `dequantize` and `gather` read its bytes, and `append` writes the same ones."""
    random = np.random.default_rng(0)
    kv = random.standard_normal((8, 16, sum(widths_of(format))), np.float32)
    cache = lkv.quantize(to_device(kv, device), format)
    rows = cache_rows(cache, 512)
    error = _relative_error(rows, host_values(kv).reshape(rows.shape))
    if error > _QUANTIZATION_BOUNDS[format.partition("_")[0]]:
        return Finding("wrong", error, f"quantize changed the values by {error:.1e}")
    if not np.allclose(host_values(lkv.dequantize(cache)).reshape(rows.shape), rows, rtol=2**-23, atol=0):
        return Finding("wrong", error, "dequantize does not give what the bytes hold")

    slots = random.permutation(len(rows))
    gathered = lkv.gather(cache, to_device(slots, device), to_device(np.zeros(rows.shape, np.float32), device))
    if not np.allclose(host_values(gathered), rows[slots], rtol=2**-23, atol=0):
        return Finding("wrong", error, "gather does not give what the bytes hold")

    lkv.append(cache, to_device(kv.reshape(rows.shape), device), to_device(slots, device))
    if not np.array_equal(cache_rows(cache, 512)[slots], rows):
        return Finding("wrong", error, "append does not write what quantize does")
    return Finding("ok", error)


_SCENARIOS = {
    "ragged and empty": _Scenario((1, 0, 63, 64, 65, 1000)),
    "pages of 1": _Scenario((700, 0, 33), heads=5, page_size=1, addressing="indptr"),
    "outlier channels": _Scenario((500, 17), page_size=16, outliers=True),
    "3 query tokens": _Scenario((2, 130, 400), q_len=3, page_size=24),
    "128 heads x 2": _Scenario((600, 70), heads=128, q_len=2),
    "long request": _Scenario((9000,)),
    "width 512 + 0": _Scenario((300, 70), rope_dim=0),
    "width 256 + 64": _Scenario((300, 70), heads=32, latent_dim=256),
    "width 256 + 32": _Scenario((300, 70), heads=40, latent_dim=256, rope_dim=32),
    "sparse": _Scenario((500, 0, 90), q_len=2, addressing="sparse"),
    "two caches": _Scenario((500, 0, 90), addressing="sparse", two_caches=True, sink=True),
    "window": _Scenario((700, 0, 90), q_len=2, window=128),
    "sink": _Scenario((300, 0, 5), sink=True),
    "batch_invariant": _Scenario((2500, 40), batch_invariant=True),
}

CHECKS: dict[str, Callable[[str, str], Finding]] = {
    "quantize and append": _check_writers,
    **{name: functools.partial(_check_decode, scenario) for name, scenario in _SCENARIOS.items()},
    "merge": _check_merge,
    "indexer": _check_indexer,
}


def run_check(name: str, format: str, device: str) -> Finding:
    try:
        with np.errstate(invalid="ignore"):  # the unused slots hold NaN
            return CHECKS[name](format, device)
    except NotImplementedError as refusal:
        return Finding("unsupported", note=str(refusal))
    except (RuntimeError, TypeError, ValueError) as error:
        return Finding("failed", note=f"{type(error).__name__}: {error}")
