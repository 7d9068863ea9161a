"""Copies of a case's cache, and the values that they hold."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

import latentkv as lkv
from latentkv._formats import FIXED_WIDTH_FORMATS, layout_of
from latentkv.bench.cases import Case, Values
from latentkv.bench.values import FACTORS

# Every cache repeats this many random rows, so that gigabytes are made by copying, and slot i holds row i % _PERIOD.
# The prime factor makes a read from the wrong page show.
_PERIOD = 127 * 64
_V4_PAGE_ALIGNMENT = 576  # as the engines lay pages out, and FlashMLA requires


@dataclass(frozen=True)
class Pattern:
    planes: dict[str, torch.Tensor]  # the Cache arguments that have a row for each slot
    tensor_scale: Any
    dequantized: torch.Tensor
    source: torch.Tensor
    query_factors: torch.Tensor

    @staticmethod
    def of(case: Case, device: torch.device) -> "Pattern":
        return _pattern(case.format, case.latent_dim, case.rope_dim, case.values, device)

    def values(self, slots: torch.Tensor) -> torch.Tensor:
        return self.dequantized[slots % _PERIOD]


@functools.cache
def _normal_rows(width: int) -> torch.Tensor:
    return torch.randn(_PERIOD, width, generator=torch.Generator().manual_seed(0))


@functools.lru_cache(maxsize=16)
def _pattern(format: str, latent_dim: int, rope_dim: int, values: Values, device: torch.device) -> Pattern:
    """Quantized on the CPU, so that the reference shares no code with a GPU kernel."""
    factors = FACTORS[values](_PERIOD, latent_dim + rope_dim)
    kv = _normal_rows(latent_dim + rope_dim) * factors.rows
    kv = kv if format == "fp32" else kv.bfloat16()
    has_tensor_scale = layout_of(format, latent_dim, rope_dim).has_tensor_scale
    # A scale of quantize's own would refuse the rows that it flushes.
    scale = float(kv.abs().max()) / 240 if has_tensor_scale and values != "normal" else None
    cache = lkv.quantize(kv, format, scale, latent_dim=latent_dim)
    parts = {"data": cache.data, "rope": cache.rope, "scale": None if has_tensor_scale else cache.scale}
    planes = {name: part.flatten(0, -2).to(device) for name, part in parts.items() if part is not None}
    tensor_scale = torch.tensor([float(cache.scale)], device=device) if has_tensor_scale else None
    dequantized = lkv.dequantize(cache).reshape(_PERIOD, -1)
    return Pattern(planes, tensor_scale, *(tensor.to(device) for tensor in (dequantized, kv, factors.q)))


def _repeat(rows: torch.Tensor, target: torch.Tensor) -> None:
    """Fills `target`, [copies, count, row], with `rows` over and over."""
    whole = target.shape[1] // len(rows) * len(rows)
    target[:, :whole].unflatten(1, (whole // len(rows), len(rows))).copy_(rows)
    target[:, whole:] = rows[: target.shape[1] - whole]


def _tile(rows: torch.Tensor, copies: int, slots: int, pad_to: int) -> torch.Tensor:
    """[copies, slots, row] with `rows` over and over, each padded to a multiple of `pad_to` bytes."""
    if not rows.numel():  # a rope part of width 0, which PyTorch can't view as bytes and back
        return rows.new_empty(copies, slots, 0)
    source = rows.view(torch.uint8)
    row_bytes = source.shape[1]
    # Whole multiples of 256 slots keep every copy as well aligned as an allocation of its own.
    tiled = source.new_empty(copies, math.ceil(slots / 256) * 256, math.ceil(row_bytes / pad_to) * pad_to)[:, :slots]
    _repeat(source, tiled[..., :row_bytes])
    return tiled.view(rows.dtype)


def _copied_by_rows(case: Case, pattern: Pattern, pages: int, copies: int) -> list[lkv.Cache]:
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
    return caches


def _copied_by_pages(case: Case, pattern: Pattern, pages: int, copies: int) -> list[lkv.Cache]:
    """Where a page keeps its scales after all its codes, copying rows would misplace them."""
    period = min(math.lcm(_PERIOD, case.page_size) // case.page_size, max(pages, 1))
    slots = torch.arange(period * case.page_size, device=pattern.source.device).view(period, -1)
    first = lkv.quantize(pattern.source[slots % _PERIOD], case.format, latent_dim=case.latent_dim).data
    page_bytes = first[0].numel()
    alignment = _V4_PAGE_ALIGNMENT if case.format == "fp8_ds_v4" else 1
    # Whole multiples of 4 pages of 64 keep every copy aligned to 256 bytes.
    memory = first.new_empty(copies, math.ceil(pages / 4) * 4, math.ceil(page_bytes / alignment) * alignment)
    tiled = memory[:, :pages, :page_bytes]
    _repeat(first.flatten(1), tiled)
    return [lkv.Cache(data, case.format) for data in tiled.unflatten(2, first.shape[1:])]


def equal_caches(case: Case, pattern: Pattern, pages: int, copies: int) -> list[lkv.Cache]:
    return (_copied_by_pages if case.format in FIXED_WIDTH_FORMATS else _copied_by_rows)(case, pattern, pages, copies)
