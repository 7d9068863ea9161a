"""aiter.dtypes: its names for PyTorch's types. `fp8` is e4m3fnuz on gfx942, and e4m3fn everywhere else."""

from typing import Any

from latentkv.compat._common import native_fp8_is_fnuz

_TORCH_NAMES = {
    "fp4x2": "float4_e2m1fn_x2",
    "fp8": "float8_e4m3fn",
    "fp8_e8m0": "float8_e8m0fnu",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "i4x2": "int4",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u32": "uint32",
    "u64": "uint64",
}
__all__ = list(_TORCH_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _TORCH_NAMES:
        raise AttributeError(f"aiter.dtypes has no {name!r}; it has {', '.join(_TORCH_NAMES)}")
    import torch

    if name == "fp8" and native_fp8_is_fnuz():
        return torch.float8_e4m3fnuz
    return getattr(torch, _TORCH_NAMES[name], torch.uint8)  # older PyTorch lacks the narrowest types
