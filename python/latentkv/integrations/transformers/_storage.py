"""Keeps a latentkv cache inside the two tensors of a transformers cache layer.

transformers goes on growing, reordering, cropping and offloading them, since it never looks inside a row.
"""

import torch
from torch import Tensor

import latentkv as lkv

PLAIN_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ROW_ALIGNMENT = 16  # bytes, on CUDA


class Storage:
    """How a format lies in `keys` and `values`, both `[batch, 1, tokens, width]`.

    A plain format has the latent part in `keys` and the rope part in `values`, as transformers does. In the others both
    are bytes: `keys` has a row of `cache.data` and then one of `cache.rope`, and `values` has the block scales.
    """

    def __init__(self, format: str, latent_dim: int, rope_dim: int, fp8_scale: float | None) -> None:
        if fp8_scale is not None and format != "fp8":
            raise ValueError(f"fp8_scale is {fp8_scale}, but the format is {format}; only fp8 takes one")
        sample = lkv.Cache.empty(1, 1, format, "cpu", latent_dim, rope_dim, fp8_scale)
        self.format, self._latent_dim, self._fp8_scale = format, latent_dim, fp8_scale
        self._data_bytes, self._rope_bytes, self._scale_bytes = (
            part.nbytes if isinstance(part, Tensor) else 0 for part in (sample.data, sample.rope, sample.scale)
        )
        row_bytes = self._data_bytes + self._rope_bytes
        self.dtype = PLAIN_FORMATS.get(format, torch.uint8)
        self.key_width = latent_dim if format in PLAIN_FORMATS else row_bytes + -row_bytes % _ROW_ALIGNMENT

    def pack(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        if self.format in PLAIN_FORMATS:
            return latent.to(self.dtype), rope.to(self.dtype)
        keys = latent.new_empty((*latent.shape[:-1], self.key_width), dtype=self.dtype)
        values = keys.new_empty((*latent.shape[:-1], self._scale_bytes))
        rows = (_token_rows(latent), _token_rows(rope))
        lkv.append(self.wrap(keys, values), rows, torch.arange(len(rows[0]), device=latent.device))
        return keys, values

    def unpack(self, keys: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.format in PLAIN_FORMATS:
            return keys.to(dtype), values.to(dtype)
        rows = lkv.dequantize(self.wrap(keys, values)).to(dtype).view(*keys.shape[:-1], -1)
        return rows[..., : self._latent_dim], rows[..., self._latent_dim :]

    def wrap(self, keys: Tensor, values: Tensor) -> lkv.Cache:
        """A cache with pages of one token, where the batch's requests lie back to back."""
        keys, values = _token_rows(keys), _token_rows(values)
        if self.format in PLAIN_FORMATS:
            return lkv.Cache(keys, rope=values, latent_dim=self._latent_dim)
        data = keys[:, : self._data_bytes]
        rope = keys[:, self._data_bytes :][:, : self._rope_bytes].view(torch.bfloat16) if self._rope_bytes else None
        return lkv.Cache(data, self.format, values if self._scale_bytes else self._fp8_scale, rope, self._latent_dim)


def _token_rows(states: Tensor) -> Tensor:
    return states.contiguous().flatten(0, 2)
