"""A case's tensors, and float64 attention over them."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

import latentkv as lkv
from latentkv._formats import FIXED_WIDTH_FORMATS, layout_of
from latentkv.bench.cases import Case
from latentkv.verify.arrays import query_dtype

# Every cache repeats this many random rows, so that gigabytes are made by copying, and slot i holds row i % _PATTERN.
# The prime factor makes a read from the wrong page show.
_PATTERN = 127 * 64


@dataclass(frozen=True)
class _Pattern:
    planes: dict[str, torch.Tensor]  # the Cache arguments that have a row for each slot
    tensor_scale: Any
    values: torch.Tensor  # dequantized
    source: torch.Tensor


@functools.cache
def _pattern(format: str, latent_dim: int, rope_dim: int, device: torch.device) -> _Pattern:
    """Quantized on the CPU, so that the reference shares no code with a GPU kernel."""
    kv = torch.randn(_PATTERN, latent_dim + rope_dim, generator=torch.Generator().manual_seed(0))
    kv = kv if format == "fp32" else kv.bfloat16()
    cache = lkv.quantize(kv, format, latent_dim=latent_dim)
    has_tensor_scale = layout_of(format, latent_dim, rope_dim).has_tensor_scale
    parts = {"data": cache.data, "rope": cache.rope, "scale": None if has_tensor_scale else cache.scale}
    planes = {name: part.flatten(0, -2).to(device) for name, part in parts.items() if part is not None}
    tensor_scale = torch.tensor([float(cache.scale)], device=device) if has_tensor_scale else None
    return _Pattern(planes, tensor_scale, lkv.dequantize(cache).reshape(_PATTERN, -1).to(device), kv)


def _tile(rows: torch.Tensor, copies: int, slots: int, pad_to: int) -> torch.Tensor:
    """[copies, slots, row] with `rows` over and over, each padded to a multiple of `pad_to` bytes."""
    if not rows.numel():  # a rope part of width 0, which PyTorch can't view as bytes and back
        return rows.new_empty(copies, slots, 0)
    source = rows.view(torch.uint8)
    row_bytes = source.shape[1]
    # Whole multiples of 256 slots keep every copy as well aligned as an allocation of its own.
    tiled = source.new_empty(copies, math.ceil(slots / 256) * 256, math.ceil(row_bytes / pad_to) * pad_to)[:, :slots]
    for first in range(0, slots, _PATTERN):
        tiled[:, first : first + _PATTERN, :row_bytes] = source[: slots - first]
    return tiled.view(rows.dtype)


def _caches(case: Case, pattern: _Pattern, pages: int, copies: int) -> list[lkv.Cache]:
    planes = dict(pattern.planes)
    if case.separate_rope:
        planes["data"], planes["rope"] = planes["data"].split([case.latent_dim, case.rope_dim], dim=-1)
    tiled = {
        name: _tile(rows, copies, pages * case.page_size, 8 if name == "scale" and case.padded_scales else 1)
        for name, rows in planes.items()
    }
    caches = []
    for copy in range(copies):
        parts = {name: plane[copy].unflatten(0, (pages, case.page_size)) for name, plane in tiled.items()}
        scale = parts.get("scale", pattern.tensor_scale)
        caches.append(lkv.Cache(parts["data"], case.format, scale, parts.get("rope"), case.latent_dim))
    if case.format in FIXED_WIDTH_FORMATS:
        _write_in_pages(caches, pattern)
    return caches


def _write_in_pages(caches: list[lkv.Cache], pattern: _Pattern) -> None:
    """Where a page keeps its scales after all its codes, copying rows would misplace them."""
    first, *others = caches
    source = pattern.source.to(first.data.device)
    for slots in torch.arange(first.pages * first.page_size, device=source.device).split(_PATTERN):
        lkv.append(first, source[: len(slots)], slots)
    for cache in others:
        cache.data.copy_(first.data)


class Inputs:
    """`copies` equal caches in distinct memory, with one query and one table for them all.

    With `one_page`, every entry of the table names the same page: enough for a figure that depends on shapes alone.
    """

    def __init__(self, case: Case, device: torch.device, copies: int, one_page: bool = False) -> None:
        self.case = case
        self._generator = torch.Generator(device).manual_seed(1)
        self._pattern = _pattern(case.format, case.latent_dim, case.rope_dim, device)

        dtype = getattr(torch, query_dtype(case.format).__name__)
        rows = (case.batch, case.q_len, case.heads)
        self.q = torch.randn(*rows, case.width, dtype=dtype, device=device, generator=self._generator)
        self.out = self.q.new_full((*rows, case.latent_dim), math.nan)
        self.seq_lens = torch.tensor(case.lengths, dtype=torch.int32, device=device)

        counts = case.page_counts
        self.block_table = self.seq_lens.new_zeros(case.batch, max(counts))
        self.used_entries = torch.arange(max(counts), device=device) * case.page_size < self.seq_lens[:, None]
        if not one_page:
            self.block_table[self.used_entries] = self.shuffled(sum(counts)).int()
        self.caches = _caches(case, self._pattern, 1 if one_page else sum(counts), copies)
        self.indices = None if case.topk is None or case.kind == "index" else self._pick_slots(case.topk)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, device=self.q.device, generator=self._generator)

    def decode_options(self) -> dict[str, Any]:
        """What goes with `q` and a cache to `explain`, and to `decode` or `sparse_decode`."""
        options: dict[str, Any] = {"sm_scale": self.case.sm_scale, "batch_invariant": self.case.batch_invariant}
        if self.indices is None:
            return {**options, "block_table": self.block_table, "seq_lens": self.seq_lens}
        return {**options, "indices": self.indices}

    def slots(self, request: int) -> torch.Tensor:
        page_size = self.case.page_size
        offsets = torch.arange(page_size, device=self.q.device)
        return (self.block_table[request, :, None].long() * page_size + offsets).flatten()[: self.case.lengths[request]]

    def values(self, slots: torch.Tensor) -> torch.Tensor:
        return self._pattern.values[slots % _PATTERN]

    def error(self, out: torch.Tensor) -> float:
        """The worst relative L2 error of the first, middle, last and longest requests; infinite for a NaN anywhere."""
        out = out.reshape(self.out.shape)
        errors = []
        for request in self.checked_requests():
            expected = self._reference(request)
            errors.append((out[request].double() - expected).norm() / expected.norm().clamp(min=1e-100))
        return float(torch.stack(errors).max()) if out.isfinite().all() else math.inf

    def checked_requests(self) -> set[int]:
        case = self.case
        return {0, case.batch // 2, case.batch - 1, case.lengths.index(max(case.lengths))}

    def _pick_slots(self, topk: int) -> torch.Tensor:
        """Each query token's own random choice among its request's slots; -1 where the request is too short."""
        case = self.case
        picked = self.seq_lens.new_full((case.batch, case.q_len, topk), -1)
        for request, length in enumerate(case.lengths):
            order = torch.rand(case.q_len, length, device=self.q.device, generator=self._generator).argsort()
            picked[request, :, :length] = self.slots(request)[order[:, :topk]]
        return picked

    def _reference(self, request: int) -> torch.Tensor:
        case = self.case
        if self.indices is None:
            slots = self.slots(request)[None]
            hidden = causal_mask(case.q_len, case.lengths[request], self.q.device)
        else:
            slots = self.indices[request].long()
            hidden = slots < 0
        kv = self.values(slots).double()
        scores = (self.q[request].double() @ kv.mT * case.sm_scale).masked_fill(hidden[:, None], -math.inf)
        return scores.softmax(-1).nan_to_num(0.0) @ kv[..., : case.latent_dim]


def causal_mask(q_len: int, length: int, device: torch.device) -> torch.Tensor:
    """[q_len, length]: true where a query token does not see a row."""
    return torch.arange(length, device=device) > torch.arange(length - q_len, length, device=device)[:, None]
