"""NumPy arrays to and from a device. They go as bytes, since PyTorch and NumPy share no narrow dtype."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from latentkv._frameworks import Device


def query_dtype(format: str) -> Any:
    return {"fp16": np.float16, "fp32": np.float32}.get(format, ml_dtypes.bfloat16)


def to_device(array: NDArray[Any], device: str) -> Any:
    if device == "cpu":
        return array
    import torch

    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return raw.to(Device.parse(device).in_pytorch()).view(getattr(torch, array.dtype.name))


def host_bytes(tensor: Any) -> NDArray[np.uint8]:
    if isinstance(tensor, np.ndarray):
        return np.ascontiguousarray(tensor).view(np.uint8)
    import torch

    return np.asarray(tensor.view(torch.uint8).contiguous().cpu())


def host_values(tensor: Any) -> NDArray[np.float64]:
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else tensor.double().cpu(), dtype=np.float64)
