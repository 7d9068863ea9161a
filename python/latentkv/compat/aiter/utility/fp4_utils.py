"""aiter.utility.fp4_utils: MXFP4 values and their scales."""

from __future__ import annotations

from typing import TYPE_CHECKING

import latentkv as lkv
from latentkv.compat._common import require_axes, require_dtype, unsupported
from latentkv.compat.aiter import dtypes

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK = 32
_SCALE_OF_ONE = 127


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    """Pairs of e2m1 codes `[rows, width / 2]` and e8m0 scales `[rows, width / 32]`, with ties to even."""
    require_axes("x", x, "rows", "width")
    if x.shape[1] % _BLOCK:
        raise unsupported("x", x, f"a multiple of {_BLOCK} wide")
    if scaling_mode != "even":
        raise unsupported("scaling_mode", scaling_mode, "'even'")
    if shuffle:
        raise unsupported("shuffle", shuffle, "False, since the shuffled layout is for GEMMs")
    cache = lkv.quantize(x.contiguous(), "mxfp4", latent_dim=x.shape[1])
    return cache.data.view(dtypes.fp4x2), cache.scale.view(dtypes.fp8_e8m0)


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """The unscaled values of pairs of e2m1 codes: the last axis doubles."""
    import torch

    require_dtype("x", x, "float4_e2m1fn_x2", "uint8")
    pairs = x.view(torch.uint8).flatten()
    blocks = torch.nn.functional.pad(pairs, (0, -len(pairs) % (_BLOCK // 2))).view(-1, _BLOCK // 2)
    unscaled = lkv.Cache(blocks, "mxfp4", blocks.new_full((len(blocks), 1), _SCALE_OF_ONE), latent_dim=_BLOCK)
    values: Tensor = lkv.dequantize(unscaled).flatten()[: 2 * len(pairs)]
    return values.view(*x.shape[:-1], 2 * x.shape[-1])


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    import torch

    require_dtype("scale_e8m0_biased", scale_e8m0_biased, "float8_e8m0fnu", "uint8")
    return scale_e8m0_biased.view(torch.float8_e8m0fnu).float()
