"""What several of the other libraries' calls have in common."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import latentkv as lkv

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_DS_MLA_LATENT, _DS_MLA_ROW_BYTES = 512, 656


def unsupported(name: str, value: object, allowed: str) -> NotImplementedError:
    """The error for an argument that the other library takes, and latentkv can't honour."""
    shape = getattr(value, "shape", None)
    described = repr(value) if shape is None else f"a tensor of shape {list(shape)}"
    return NotImplementedError(f"{name} is {described}; with latentkv it must be {allowed}")


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(axes)}]")


def mark_empty_rows(lse: Tensor) -> Tensor:
    """Turns the -inf of a row with nothing to attend into +inf, in place, as FlashMLA and aiter have it."""
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


def require_dtype(name: str, tensor: Tensor, *allowed: str) -> None:
    """Comes before every view of a tensor as another type, which would take any bytes for what it expects."""
    if str(tensor.dtype).removeprefix("torch.") not in allowed:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(allowed)}")


@functools.cache
def native_fp8_is_fnuz() -> bool:
    """Whether AMD's libraries mean e4m3fnuz by "fp8" on this machine. They take all of its GPUs to be as the first."""
    import torch

    if torch.version.hip is None:
        return False
    devices = (lkv.system_info()["hip"] or {}).get("devices", [])
    return bool(devices) and devices[0]["target"].startswith("gfx942")


def result_dtype(q_dtype: torch.dtype) -> torch.dtype:
    import torch

    return torch.bfloat16 if q_dtype.itemsize == 1 else q_dtype


def ds_mla_cache(name: str, rows: Tensor, latent_dim: int) -> lkv.Cache:
    """Wraps DeepSeek V3.2's rows. Later models' have other sizes, and one of those is also ours with no rope part."""
    import torch

    require_dtype(name, rows, "float8_e4m3fn", "uint8", "int8")
    if latent_dim == _DS_MLA_LATENT and rows.shape[-1] != _DS_MLA_ROW_BYTES:
        raise NotImplementedError(
            f"{name} has rows of {rows.shape[-1]} bytes; with latentkv it must be in DeepSeek V3.2's layout, with rows "
            f"of {_DS_MLA_ROW_BYTES} bytes"
        )
    return lkv.Cache(rows.view(torch.uint8), "fp8_ds_mla", latent_dim=latent_dim)


def keep_first(indices: Tensor, counts: Tensor) -> Tensor:
    """Top-k lists with -1 after their first `counts` entries. `counts` has the lists' axes but the last."""
    import torch

    return torch.where(torch.arange(indices.shape[-1], device=indices.device) < counts[..., None], indices, -1)
