"""Each cache format, written and read without the library.

A format's rows are a dict of uint8 planes [tokens, bytes], named as `lkv.Cache` names its tensors.
"""

import ml_dtypes
import numpy as np
import torch

from harness.spec import FP8_TYPES

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES |= {"fp8": torch.float8_e4m3fn, "fp8_fnuz": torch.float8_e4m3fnuz}
E4M3_MAX = 448.0


def _values_of(dtype, codes):
    return torch.from_numpy(np.arange(codes, dtype=np.uint8).view(dtype).astype(np.float32))


E4M3 = _values_of(ml_dtypes.float8_e4m3fn, 256)
FNUZ = _values_of(ml_dtypes.float8_e4m3fnuz, 256)
E2M1 = _values_of(ml_dtypes.float4_e2m1fn, 16)
E8M0 = _values_of(ml_dtypes.float8_e8m0fnu, 256)


def as_bytes(tensor):
    if tensor.numel() == 0:
        shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size())
        return torch.empty(shape, dtype=torch.uint8, device=tensor.device)
    return tensor.contiguous().view(torch.uint8)


def upload(values, device):
    """A tensor or NumPy array, on `device`. It doesn't wait: that is slow where test processes share a GPU."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def look_up(table, codes):
    return upload(table, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def blocks_of(values, size):
    return values.unflatten(-1, (values.shape[-1] // size, size))


def _divide(values, scale):
    # By a Python number PyTorch may multiply with the reciprocal, which rounds differently.
    return values / upload(torch.as_tensor(scale, dtype=torch.float32), values.device)


def fp8_scale_of(values, format="fp8"):
    largest = values.abs().max().item() if values.numel() else 0
    return float(np.float32(largest) / np.float32(torch.finfo(DTYPES[format]).max)) or 1.0


def encode_e4m3(values, scale, format="fp8"):
    largest = torch.finfo(DTYPES[format]).max
    return as_bytes(_divide(values, scale).clamp(-largest, largest).to(DTYPES[format]))


def nan_byte(format):
    """A byte that makes NaN of any plane of this format that can hold one."""
    return 0x80 if format == "fp8_fnuz" else 0xFF


def encode_mxfp4(values):
    """Finite values by the EVEN rule, with ties to even: (pairs, scale bytes)."""
    blocks = blocks_of(values, 32)
    scales = (((blocks.abs().amax(-1).view(torch.int32) + 0x200000) >> 23) - 2).clamp(0, 254)
    size = (blocks / look_up(E8M0, scales)[..., None]).abs().flatten(-2)
    codes = torch.signbit(values).to(torch.uint8) << 3
    for code in range(7):
        midpoint = (E2M1[code] + E2M1[code + 1]).item() / 2
        codes += size >= midpoint if code % 2 else size > midpoint
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scales.to(torch.uint8)


def decode_mxfp4(pairs, scales):
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return (blocks_of(look_up(E2M1, codes), 32) * look_up(E8M0, scales)[..., None]).flatten(-2)


def encode(rows, format, latent_dim=512, scale=1.0, power_of_two_scales=True):
    """The planes of finite float32 rows. `scale` is fp8's. Some writers of fp8_ds_mla don't round its scales."""
    latent, rope = rows[:, :latent_dim], rows[:, latent_dim:]
    if format in FP8_TYPES:
        return {"data": encode_e4m3(rows, scale, format)}
    if format == "mxfp4":
        return dict(zip(("data", "scale"), encode_mxfp4(rows), strict=True))
    if format == "mxfp4_rope16":
        pairs, scales = encode_mxfp4(latent)
        return {"data": pairs, "scale": scales, "rope": as_bytes(rope.bfloat16())}
    if format == "fp8_ds_mla":
        blocks = blocks_of(latent, 128)
        scales = _divide(blocks.abs().amax(-1), E4M3_MAX).clamp(min=2.0**-126)
        if power_of_two_scales:
            exponents = (blocks.abs().amax(-1).double() / E4M3_MAX).log2().sub(1e-12).ceil().clamp(min=-126)
            scales = look_up(E8M0, exponents + 127)
        codes = encode_e4m3(blocks, scales[..., None]).flatten(-2)
        return {"data": torch.cat([codes, as_bytes(scales), as_bytes(rope.bfloat16())], -1)}
    return {"data": as_bytes(rows.to(DTYPES[format]))}


def floats_of(plane, dtype):
    if plane.numel() == 0:
        return torch.empty((len(plane), plane.shape[1] // dtype.itemsize), device=plane.device)
    return plane.clone(memory_format=torch.contiguous_format).view(dtype).float()


def decode(planes, format, latent_dim=512, scale=1.0):
    """The float32 rows that planes hold."""
    data = planes["data"]
    if format == "mxfp4_rope16":
        return torch.cat([decode_mxfp4(data, planes["scale"]), floats_of(planes["rope"], torch.bfloat16)], -1)
    if "rope" in planes:
        data = torch.cat([data, planes["rope"]], -1)
    if format == "fp8_ds_mla":
        rope_start = latent_dim + latent_dim // 128 * 4
        scales = floats_of(data[:, latent_dim:rope_start], torch.float32)
        latent = blocks_of(look_up(E4M3, data[:, :latent_dim]), 128) * scales[..., None]
        return torch.cat([latent.flatten(-2), floats_of(data[:, rope_start:], torch.bfloat16)], -1)
    if format in FP8_TYPES:
        return look_up(E4M3 if format == "fp8" else FNUZ, data) * scale
    if format == "mxfp4":
        return decode_mxfp4(data, planes["scale"])
    return floats_of(data, DTYPES[format])
