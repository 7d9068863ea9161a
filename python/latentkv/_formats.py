"""The library's table of cache formats. Importing this loads the library, so other modules import it late."""

import struct
from typing import NamedTuple

from latentkv import _native
from latentkv._frameworks import DTYPE_NAMES, numpy_dtype

_FORMAT_INFO = struct.Struct("NP3q7i")  # lkv_format_info

FORMATS: tuple[str, ...] = tuple(_native.format_names().split())
"""The names of the cache formats, in the order of lkv_format."""


def _describe(format: str, latent_dim: int, rope_dim: int) -> tuple[int, ...]:
    return _FORMAT_INFO.unpack_from(_native.format_describe(format_code(format), latent_dim, rope_dim))[2:]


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


def format_code(format: str) -> int:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS.index(format) + 1


_OWN_ROWS = {format: _describe(format, 0, 64)[6:] for format in FORMATS}

DEFAULT_WIDTHS = {format: (latent_dim, rope_dim) for format, (latent_dim, rope_dim, _, _) in _OWN_ROWS.items()}
FIXED_WIDTH_FORMATS = tuple(format for format, (_, _, is_fixed, _) in _OWN_ROWS.items() if is_fixed)
INDEX_FORMATS = tuple(format for format, (_, _, _, holds_keys) in _OWN_ROWS.items() if holds_keys)
ATTENTION_FORMATS = tuple(format for format in FORMATS if format not in INDEX_FORMATS)

_AMD_FORMATS = tuple(format for format in ATTENTION_FORMATS if format != "fp32")
_CUDA_FORMATS = tuple(format for format in _AMD_FORMATS if format != "fp8_fnuz")


def formats_of(device: str) -> tuple[str, ...]:
    """The formats that a device, such as "cuda" or "hip:1", has decode kernels for."""
    kind = device.partition(":")[0]
    return {"cpu": ATTENTION_FORMATS, "cuda": _CUDA_FORMATS, "hip": _AMD_FORMATS}[kind]


def widths_of(format: str, latent_dim: int | None = None, rope_dim: int | None = None) -> tuple[int, int]:
    """The given widths, or else the format's own, or else 512 + 64."""
    format_code(format)
    own_latent, own_rope = DEFAULT_WIDTHS[format]
    return own_latent if latent_dim is None else latent_dim, own_rope if rope_dim is None else rope_dim


def layout_of(format: str, latent_dim: int, rope_dim: int) -> Layout:
    fields = _describe(format, latent_dim, rope_dim)
    data, scale, rope = (
        Plane(DTYPE_NAMES[dtype], size) if dtype else None for size, dtype in zip(fields[:3], fields[3:6], strict=True)
    )
    assert data is not None
    has_tensor_scale = scale is not None and scale.row_bytes == 0
    return Layout(data, None if has_tensor_scale else scale, rope, has_tensor_scale)
