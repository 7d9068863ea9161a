"""FlashInfer's two families of scales, as a latentkv call that rounds neither the query nor the cache."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import require_dtype
from latentkv.compat.flashinfer._call import Call, Rows, leading

if TYPE_CHECKING:
    from torch import Tensor

_SCALE_BLOCK = 128  # latent values for each scale, in ckv_scale_arr and in fp8_ds_mla


def with_bmm_scales(
    q: Rows, rows: Rows, latent_dim: int, bmm1_scale: float | Tensor, bmm2_scale: float | Tensor
) -> Call:
    """`bmm1_scale` multiplies the scores of the stored values, and `bmm2_scale` the result."""
    import torch

    data, rope = rows if isinstance(rows, tuple) else (rows, None)
    fp8_q, fp8_cache = leading(q).element_size() == 1, data.element_size() == 1
    on_device = False
    for name, scale in (("bmm1_scale", bmm1_scale), ("bmm2_scale", bmm2_scale)):
        if not isinstance(scale, torch.Tensor):
            if not math.isfinite(scale) or scale == 0:
                raise ValueError(f"{name} is {scale}; it must be finite and not 0")
            continue
        on_device = True
        require_dtype(name, scale, "float32")
        if scale.numel() != 1:
            raise ValueError(f"{name} has shape {list(scale.shape)}; it must hold one value")
        if not (fp8_q and fp8_cache):
            raise TypeError(f"{name} is a tensor; it must be a float unless the query and the cache are both fp8")

    options: dict[str, Any] = {"q_scale": 1.0 if fp8_q else None}
    if not fp8_cache:
        cache = lkv.Cache(data, rope=rope, latent_dim=latent_dim)
        return Call(q, cache, options | {"sm_scale": bmm1_scale}, float(bmm2_scale))
    # The cache's scale multiplies the scores too, so they get the rest of theirs from elsewhere.
    rest = bmm1_scale / bmm2_scale
    options |= {"sm_scale": 1.0, "q_scale": rest} if on_device else {"sm_scale": rest}
    return Call(q, lkv.Cache(data, "fp8", bmm2_scale, rope, latent_dim), options)


def with_kv_scales(
    q: Rows,
    rows: Rows,
    latent_dim: int,
    options: dict[str, Any],
    ckv_scale: float | None,
    ckv_scale_arr: Tensor | None,
    kpe_scale: float | None,
) -> Call:
    """For an fp8 cache whose latent and rope parts have scales of their own. `options` address it."""
    import torch

    if (ckv_scale is None) == (ckv_scale_arr is None):
        state = "None" if ckv_scale is None else "given"
        raise ValueError(f"ckv_scale and ckv_scale_arr are both {state}; an fp8 cache must have one of them")
    data, rope = rows if isinstance(rows, tuple) else (rows, None)
    latent, rope_part = rows if isinstance(rows, tuple) else (rows[..., :latent_dim], rows[..., latent_dim:])
    kpe_scale = _positive("kpe_scale", kpe_scale)
    if ckv_scale_arr is not None:
        require_dtype("ckv_scale_arr", ckv_scale_arr, "float32")
        shape = [*latent.shape[:-1], latent_dim // _SCALE_BLOCK]
        if list(ckv_scale_arr.shape) != shape:
            raise ValueError(f"ckv_scale_arr has shape {list(ckv_scale_arr.shape)}; it must be {shape}")
        return _over_a_copy(q, latent, rope_part, options, ckv_scale_arr, kpe_scale)

    ckv_scale = _positive("ckv_scale", ckv_scale)
    ratio = kpe_scale / ckv_scale if rope_part.shape[-1] else 1
    if ratio != 1:
        # Only a power of two leaves the query exact, and only in a type with float32's range.
        if math.frexp(ratio)[0] != 0.5 or leading(q).dtype not in (torch.bfloat16, torch.float32):
            return _over_a_copy(q, latent, rope_part, options, ckv_scale, kpe_scale)
        q_latent, q_rope = q if isinstance(q, tuple) else (q[..., :latent_dim], q[..., latent_dim:])
        q = (q_latent, q_rope * ratio)
    return Call(q, lkv.Cache(data, "fp8", ckv_scale, rope, latent_dim), options)


def _positive(name: str, scale: float | None) -> float:
    if scale is None or not 0 < float(scale) < math.inf:
        raise ValueError(f"{name} is {scale}; with an fp8 cache it must be finite and positive")
    return float(scale)


def _over_a_copy(
    q: Rows, latent: Tensor, rope: Tensor, options: dict[str, Any], latent_scales: Tensor | float, rope_scale: float
) -> Call:
    """Copies the listed pages, or the cache if that is smaller, to fp8_ds_mla, whose latent part has its own scales.

    Its rope part is bfloat16, which holds an fp8 value times a power of two exactly. The rest of the rope's scale is
    taken out of the whole row, and put back into the scores and the result.
    """
    import torch

    fraction, exponent = math.frexp(rope_scale if rope.shape[-1] else 1.0)
    rest, power = 2 * fraction, 2.0 ** (exponent - 1)
    options = options | {"sm_scale": options["sm_scale"] * rest}

    name = "block_table" if "block_table" in options else "kv_indices"
    listed = options[name]
    pages: Tensor | slice = slice(None)
    if listed.numel() < len(latent):
        pages = listed.flatten().clamp(0, len(latent) - 1)
        renumbered = torch.arange(listed.numel(), dtype=listed.dtype, device=listed.device).view(listed.shape)
        options[name] = torch.where(pages.view(listed.shape) == listed, renumbered, -1)

    codes = latent.view(torch.uint8)[pages]
    if isinstance(latent_scales, float):
        shape = (*codes.shape[:-1], codes.shape[-1] // _SCALE_BLOCK)
        scales = codes.new_full(shape, latent_scales / rest, dtype=torch.float32)
    else:
        scales = latent_scales[pages].contiguous() / rest
    parts = [codes, scales.view(torch.uint8)]
    if rope.shape[-1]:
        values = rope.view(torch.uint8)[pages].view(rope.dtype).bfloat16().contiguous()
        parts.append(values.mul_(power).view(torch.uint8))
    return Call(q, lkv.Cache(torch.cat(parts, -1), "fp8_ds_mla", latent_dim=codes.shape[-1]), options, rest)
