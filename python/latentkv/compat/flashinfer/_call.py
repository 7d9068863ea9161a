"""A latentkv call that gives its results as FlashInfer does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import latentkv as lkv
from latentkv.compat._common import require_dtype, result_dtype, unsupported

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Rows: TypeAlias = "Tensor | tuple[Tensor, Tensor]"
"""A query or a cache: whole, or as (latent, rope)."""


def leading(rows: Rows) -> Tensor:
    return rows[0] if isinstance(rows, tuple) else rows


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def one_sink(sinks: Tensor | Sequence[Tensor] | None) -> Tensor | None:
    if not isinstance(sinks, Sequence):
        return sinks
    if len(sinks) != 1:
        raise ValueError(f"sinks is a list of {len(sinks)}; it must be one tensor, or a list of one")
    return sinks[0]


class Call(NamedTuple):
    q: Rows
    cache: lkv.Cache
    options: dict[str, Any]
    out_scale: float = 1.0

    def run(
        self, out: Tensor | None, out_dtype: torch.dtype, lse: Tensor | None, base_e: bool, **options: Any
    ) -> Tensor:
        """Fills `lse` if there is one, and returns the output. With `indices` among the options it is sparse."""
        q = leading(self.q)
        shape = (*q.shape[:-1], self.cache.latent_dim)
        if out is None:
            out = q.new_empty(shape, dtype=out_dtype)
        if out.is_floating_point() and out.element_size() == 1:
            raise unsupported("the output's dtype", out.dtype, "bfloat16, float16 or float32")
        require_dtype("out", out, "bfloat16", "float16", "float32")
        if out.shape != shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be {list(shape)}")

        attend = lkv.sparse_decode if "indices" in options else lkv.decode
        direct = out.dtype == result_dtype(q.dtype)
        result = attend(self.q, self.cache, out=out if direct else None, lse=lse, **self.options, **options)
        if not direct:
            out.copy_(result.float() * self.out_scale)
        elif self.out_scale != 1:
            out.mul_(self.out_scale)
        if lse is not None and not base_e:
            lse.mul_(math.log2(math.e))
        return out
