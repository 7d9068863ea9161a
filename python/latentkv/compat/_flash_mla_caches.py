"""The formats that FlashMLA tells from the width of a query and the bytes of a row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import latentkv as lkv
from latentkv.compat._common import ds_mla_cache, require_axes, require_dtype, unsupported

if TYPE_CHECKING:
    from torch import Tensor

_VALUE_WIDTH = 512
_FORMATS = {
    576: {656: "fp8_ds_mla", 352: "nvfp4_ds_mla"},
    512: {656: "fp8_ds_mla", 584: "fp8_ds_v4", 528: "fp8_ds_v41", 288: "nvfp4_ds_v41"},
}
_BYTES_BEFORE_ROPE = 528  # of a row of 656
_SPLIT_CODE_BYTES = {"fp8_ds_v41": 512, "nvfp4_ds_v41": 256}


def fp8_scale(name: str, scale: Tensor | None, owner: str, has_scale: bool) -> Tensor | float | None:
    if scale is None:
        return 1.0 if has_scale else None
    if scale.numel() != 1:
        raise unsupported(name, scale, "one scale for the whole tensor")
    if not has_scale:
        raise ValueError(f"{name} is given; it must be None unless {owner} is fp8 with one scale")
    return scale


def head_caches(
    name: str,
    k_cache: Tensor,
    width: int,
    head_dim_v: int,
    is_fp8_kvcache: bool | None,
    descale_k: Tensor | None,
    split_pages: bool,
) -> list[lkv.Cache]:
    """A cache for each KV head."""
    require_axes(name, k_cache, "pages", "page_size", "KV heads", "row")
    is_bytes = k_cache.element_size() == 1
    if is_fp8_kvcache not in (None, is_bytes):
        raise TypeError(
            f"{name} has dtype {k_cache.dtype} and is_fp8_kvcache is {is_fp8_kvcache}; it must be True for a cache of "
            "bytes, and only then"
        )
    scale = fp8_scale("descale_k", descale_k, name, is_bytes and k_cache.shape[-1] == width)
    if scale is not None:
        require_dtype(name, k_cache, "float8_e4m3fn", "uint8")
        return [lkv.Cache(rows, "fp8", scale, latent_dim=head_dim_v) for rows in k_cache.unbind(2)]
    if not is_bytes:
        return [lkv.Cache(rows, latent_dim=head_dim_v) for rows in k_cache.unbind(2)]
    if head_dim_v != _VALUE_WIDTH or width not in _FORMATS:
        return [ds_mla_cache(name, rows, head_dim_v) for rows in k_cache.unbind(2)]
    return [_packed_cache(name, rows, width, split_pages) for rows in k_cache.unbind(2)]


def _packed_cache(name: str, rows: Tensor, width: int, split_pages: bool) -> lkv.Cache:
    import torch

    require_dtype(name, rows, "float8_e4m3fn", "uint8", "int8")
    rows, row_bytes = rows.view(torch.uint8), rows.shape[-1]
    format = _FORMATS[width].get(row_bytes)
    if format is None:
        raise NotImplementedError(
            f"{name} has rows of {row_bytes} bytes; under a query of width {width} they must have one of "
            f"{', '.join(map(str, (*_FORMATS[width], width)))}"
        )
    if format == "fp8_ds_mla" and width == _VALUE_WIDTH:
        return lkv.Cache(rows[..., :_BYTES_BEFORE_ROPE], format)
    if not split_pages or format not in _SPLIT_CODE_BYTES:
        return lkv.Cache(rows, format)
    page_size = rows.shape[1]
    if page_size > 1 and rows.stride(1) != row_bytes:
        raise ValueError(
            f"{name} has a stride of {rows.stride(1)} within a page; with split_pages it must be {row_bytes}"
        )
    parts = rows.flatten(1).tensor_split([page_size * _SPLIT_CODE_BYTES[format]], 1)
    codes, scales = (part.unflatten(1, (page_size, -1)) for part in parts)
    return lkv.Cache(codes, format, scales)
