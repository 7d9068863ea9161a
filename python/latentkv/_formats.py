"""The library's table of cache formats. Importing this loads the library, so other modules import it late."""

import struct
from typing import NamedTuple

from latentkv import _native
from latentkv._frameworks import DTYPE_NAMES, numpy_dtype

_FORMAT_INFO = struct.Struct("NP3q3i")  # lkv_format_info

FORMATS: tuple[str, ...] = tuple(_native.format_names().split())
"""The names of the cache formats, in the order of lkv_format."""


class Plane(NamedTuple):
    """One of a cache's arrays."""

    dtype: str
    row_bytes: int

    @property
    def width(self) -> int:
        return int(self.row_bytes // numpy_dtype(self.dtype).itemsize)


class Layout(NamedTuple):
    """The arrays that hold a format, with a row for each token."""

    data: Plane
    block_scales: Plane | None
    rope: Plane | None
    has_tensor_scale: bool

    @property
    def token_bytes(self) -> int:
        return sum(plane.row_bytes for plane in (self.data, self.block_scales, self.rope) if plane is not None)


def formats_of(device: str) -> tuple[str, ...]:
    """The formats that a device, such as "cuda" or "hip:1", has kernels for."""
    lacking = {"cpu": (), "cuda": ("fp32", "fp8_fnuz"), "hip": ("fp32",)}[device.partition(":")[0]]
    return tuple(format for format in FORMATS if format not in lacking)


def format_code(format: str) -> int:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS.index(format) + 1


def layout_of(format: str, latent_dim: int, rope_dim: int) -> Layout:
    fields = _FORMAT_INFO.unpack_from(_native.format_describe(format_code(format), latent_dim, rope_dim))
    data, scale, rope = (
        Plane(DTYPE_NAMES[dtype], size) if dtype else None for size, dtype in zip(fields[2:5], fields[5:], strict=True)
    )
    assert data is not None
    has_tensor_scale = scale is not None and scale.row_bytes == 0
    return Layout(data, None if has_tensor_scale else scale, rope, has_tensor_scale)
