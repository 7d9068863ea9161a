"""What several of the other libraries' calls have in common."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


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
