"""Keeps a latentkv cache inside the two tensors of a transformers cache layer.

transformers goes on growing, reordering, cropping and offloading them, since it never looks inside a row.
"""

import copy

import torch
from torch import Tensor

import latentkv as lkv

PLAIN_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FP8_LARGEST = {"fp8": 448.0, "fp8_fnuz": 240.0}  # the formats that have one scale
_ROW_ALIGNMENT = 16  # bytes, on a GPU


class Storage:
    """How a format lies in `keys` and `values`, both `[batch, 1, tokens, width]`.

    A plain format has the latent part in `keys` and the rope part in `values`, as transformers does. The format None
    also keeps the dtypes that they come in. In the others both are bytes: `keys` has a row of `cache.data` and then one
    of `cache.rope`, and `values` has the block scales.

    An fp8 cache has one scale, but a row's two parts can differ by orders of magnitude. With `part_scales`, the cache's
    scale is 1 and each part is divided by its own before it is stored, so a reader must multiply it back.
    """

    def __init__(self, format: str | None, latent_dim: int, rope_dim: int, fp8_scale: float | None) -> None:
        if fp8_scale is not None and format not in FP8_LARGEST:
            raise ValueError(f"fp8_scale is {fp8_scale}, but format is {format!r}; only 'fp8' and 'fp8_fnuz' take one")
        self.format, self._latent_dim = format, latent_dim
        self.fp8_scale = _checked_scale(fp8_scale) if format in FP8_LARGEST else None
        self.part_scales: tuple[float, float] | None = None
        self.is_bytes = format is not None and format not in PLAIN_FORMATS

        sample = lkv.Cache.empty(
            1, 1, "fp32" if format is None else format, "cpu", latent_dim, rope_dim, self.fp8_scale
        )
        self._data_bytes, self._rope_bytes, self._scale_bytes = (
            part.nbytes if isinstance(part, Tensor) else 0 for part in (sample.data, sample.rope, sample.scale)
        )
        row_bytes = self._data_bytes + self._rope_bytes
        packed_widths = (row_bytes + -row_bytes % _ROW_ALIGNMENT, self._scale_bytes)
        self._widths = packed_widths if self.is_bytes else (latent_dim, rope_dim)
        self._dtype = None if format is None else PLAIN_FORMATS.get(format, torch.uint8)

    def with_part_scales(self, part_scales: tuple[float, float]) -> "Storage":
        scaled = copy.copy(self)
        scaled.part_scales = part_scales
        return scaled

    def fits(self, keys: Tensor, values: Tensor) -> bool:
        has_dtype = keys.is_floating_point() if self._dtype is None else keys.dtype == values.dtype == self._dtype
        return has_dtype and (keys.shape[-1], values.shape[-1]) == self._widths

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
        rows = (_token_rows(latent), _token_rows(rope))
        cache, slots = self.wrap(keys, values), torch.arange(len(rows[0]), device=latent.device)
        try:
            lkv.append(cache, rows, slots)
        except ValueError as error:
            if self.part_scales is None:
                raise
            raise ValueError(
                f"a row doesn't fit the fp8 scales that its layer's weights give, {self.part_scales} for the latent "
                "and rope parts; give enable an fp8_scale, which saturates, or another format"
            ) from error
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


def _token_rows(states: Tensor) -> Tensor:
    return states.contiguous().flatten(0, 2)
