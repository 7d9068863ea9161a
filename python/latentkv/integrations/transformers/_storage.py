"""Keeps a latentkv cache inside the tensors of a transformers cache layer.

transformers goes on growing, reordering, cropping and offloading them, since it never looks inside a row.
"""

import copy
from typing import TypeVar

import torch
from torch import Tensor

import latentkv as lkv
from latentkv.integrations.transformers._formats import FP8_LARGEST, PLAIN_FORMATS, sample_cache

_ROW_ALIGNMENT = 16  # bytes, on a GPU

AnyStorage = TypeVar("AnyStorage", bound="Storage")


class Storage:
    """A cache layer's format and fp8 scales. The format None keeps rows in the dtypes that they come in.

    An fp8 cache has one scale, but a layer caches two parts that can differ by orders of magnitude. `part_scales` has a
    scale for each.
    """

    _widths: tuple[int, int]  # of the cache layer's `keys` and `values`

    def __init__(self, format: str | None, latent_dim: int, rope_dim: int, fp8_scale: float | None) -> None:
        if fp8_scale is not None and format not in FP8_LARGEST:
            raise ValueError(f"fp8_scale is {fp8_scale}, but format is {format!r}; only 'fp8' and 'fp8_fnuz' take one")
        self.format, self._latent_dim = format, latent_dim
        self.fp8_scale = _checked_scale(fp8_scale) if format in FP8_LARGEST else None
        self.part_scales: tuple[float, float] | None = None
        self.is_bytes = format is not None and format not in PLAIN_FORMATS
        self._dtype = None if format is None else PLAIN_FORMATS.get(format, torch.uint8)

        sample = sample_cache(format or "fp32", latent_dim, rope_dim)
        self._data_bytes, self._rope_bytes, self._scale_bytes = (
            part.nbytes if isinstance(part, Tensor) else 0 for part in (sample.data, sample.rope, sample.scale)
        )

    def with_part_scales(self: AnyStorage, part_scales: tuple[float, float]) -> AnyStorage:
        scaled = copy.copy(self)
        scaled.part_scales = part_scales
        return scaled

    def fits(self, keys: Tensor, values: Tensor) -> bool:
        has_dtype = keys.is_floating_point() if self._dtype is None else keys.dtype == values.dtype == self._dtype
        return has_dtype and (keys.shape[-1], values.shape[-1]) == self._widths

    def _fill(self, cache: lkv.Cache, rows: Tensor | tuple[Tensor, Tensor]) -> None:
        try:
            lkv.append(cache, rows, torch.arange(len(cache.data), device=cache.data.device))
        except ValueError as error:
            if self.part_scales is None:
                raise
            raise ValueError(
                f"a row doesn't fit the fp8 scales that its layer's weights give, {self.part_scales}; give enable an "
                "fp8_scale, which saturates, or another format"
            ) from error


class MlaStorage(Storage):
    """How an MLA layer's rows lie in `keys` and `values`, both `[batch, 1, tokens, width]`.

    A plain format has the latent part in `keys` and the rope part in `values`, as transformers does. In the others both
    are bytes: `keys` has a row of `cache.data` and then one of `cache.rope`, and `values` has the block scales.

    With `part_scales`, the cache's scale is 1, and the latent and rope parts are each divided by their own before they
    are stored. So a reader must multiply them back.
    """

    def __init__(self, format: str | None, latent_dim: int, rope_dim: int, fp8_scale: float | None) -> None:
        super().__init__(format, latent_dim, rope_dim, fp8_scale)
        packed_widths = (_aligned(self._data_bytes + self._rope_bytes), self._scale_bytes)
        self._widths = packed_widths if self.is_bytes else (latent_dim, rope_dim)

    def pack(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        if self._dtype is None:
            return latent, rope
        if not self.is_bytes:
            return latent.to(self._dtype), rope.to(self._dtype)
        if latent.dtype != rope.dtype:  # under autocast
            latent, rope = latent.float(), rope.float()
        if self.part_scales is not None:
            latent, rope = latent / self.part_scales[0], rope / self.part_scales[1]
        keys, values = (latent.new_empty((*latent.shape[:-1], width), dtype=self._dtype) for width in self._widths)
        self._fill(self.wrap(keys, values), (_token_rows(latent), _token_rows(rope)))
        return keys, values

    def unpack(self, keys: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self._dtype is None:
            return keys, values
        if self.is_bytes:
            rows = lkv.dequantize(self.wrap(keys, values)).view(*keys.shape[:-1], -1)
            keys, values = rows[..., : self._latent_dim], rows[..., self._latent_dim :]
        if self.part_scales is not None:
            keys, values = keys * self.part_scales[0], values * self.part_scales[1]
        return keys.to(dtype), values.to(dtype)

    def wrap(self, keys: Tensor, values: Tensor) -> lkv.Cache:
        """A cache with pages of one token, where the batch's requests lie back to back."""
        keys, values = _token_rows(keys), _token_rows(values)
        if not self.is_bytes:
            return lkv.Cache(keys, rope=values, latent_dim=self._latent_dim)
        data = keys[:, : self._data_bytes]
        rope = keys[:, self._data_bytes :][:, : self._rope_bytes].view(torch.bfloat16) if self._rope_bytes else None
        scale = values if self._scale_bytes else self.fp8_scale
        return lkv.Cache(data, self.format, scale, rope, self._latent_dim, saturate=self.part_scales is None)


WINDOW, COMPRESSED = 0, 1  # the two parts of a DeepSeek V4 layer's cache, as they stand in `part_scales`


class V4Storage(Storage):
    """How DeepSeek V4's rows lie in a tensor of `[..., tokens, width]`. A row is both key and value.

    transformers has only one tensor for the compressed rows, so a row of bytes has `cache.data` and then its scales.
    """

    def __init__(self, format: str | None, latent_dim: int, rope_dim: int, fp8_scale: float | None) -> None:
        super().__init__(format, latent_dim, rope_dim, fp8_scale)
        self._widths = (_aligned(self._data_bytes + self._scale_bytes), 0) if self.is_bytes else (latent_dim,) * 2

    def as_values(self, keys: Tensor) -> Tensor:
        """The stock model keeps its window in `values` too, and never reads that. Bytes are kept only once."""
        return keys[..., :0] if self.is_bytes else keys

    def pack(self, rows: Tensor, part: int) -> Tensor:
        if not self.is_bytes:
            return rows.to(self._dtype)
        packed = rows.new_empty((*rows.shape[:-1], self._widths[0]), dtype=torch.uint8)
        self._fill(self.wrap(packed, part), _token_rows(rows))
        return packed

    def unpack(self, packed: Tensor, part: int, dtype: torch.dtype) -> Tensor:
        if self.is_bytes:
            packed = lkv.dequantize(self.wrap(packed, part)).view(*packed.shape[:-1], self._latent_dim)
        return packed if self._dtype is None else packed.to(dtype)

    def wrap(self, packed: Tensor, part: int) -> lkv.Cache:
        """A cache with pages of one token, where the batch's requests lie back to back."""
        rows = _token_rows(packed)
        if not self.is_bytes:
            return lkv.Cache(rows, latent_dim=self._latent_dim)
        data, block_scales = rows[:, : self._data_bytes], rows[:, self._data_bytes :]
        fp8_scale = self.fp8_scale if self.part_scales is None else self.part_scales[part]
        scale = block_scales if self._scale_bytes else fp8_scale
        return lkv.Cache(data, self.format, scale, None, self._latent_dim, saturate=self.part_scales is None)


def _checked_scale(fp8_scale: float | None) -> float:
    if fp8_scale is None:
        return 1.0
    try:
        scale = float(fp8_scale)
    except (TypeError, ValueError):
        raise TypeError(f"fp8_scale is {fp8_scale!r}; it must be a float") from None
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= abs(scale) <= limits.max:
        raise ValueError(f"fp8_scale is {fp8_scale}; it must be a finite float32 other than 0")
    return scale


def _aligned(row_bytes: int) -> int:
    return row_bytes + -row_bytes % _ROW_ALIGNMENT


def _token_rows(states: Tensor) -> Tensor:
    return states.contiguous().flatten(0, -2)
