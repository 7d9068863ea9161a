"""What the package needs from each array framework. None is imported before the caller has, or asks for memory."""

import importlib.util
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A PyTorch, NumPy, JAX or CuPy array."""

# These three mirror latentkv.h: lkv_dtype, LKV_MAX_DIMS and lkv_tensor.
_DTYPE_NAMES = (
    "none bfloat16 float16 float32 float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2 uint8 int32 int64 "
    "float64 float8_e5m2 float8_e4m3fnuz bool int8 int16 uint16 uint32 uint64"
)
_MAX_DIMS = 4
_TENSOR = struct.Struct(f"P4i{2 * _MAX_DIMS}q")

DTYPE_NAMES = tuple(_DTYPE_NAMES.split())

_torch = sys.modules.get("torch")


def imported_torch() -> Any:
    """PyTorch or None. `torch.compile` must not trace `sys.modules`, which an import may change while it reads it."""
    global _torch
    if _torch is None:
        _torch = sys.modules.get("torch")
    return _torch


_DTYPE_CODES = {name: code for code, name in enumerate(DTYPE_NAMES)}
_UNKNOWN_DTYPE = -1


_DEVICE_KINDS = ("cpu", "cuda", "hip")  # in the order of lkv_device's types
_DLPACK_ROCM = 10


class Device(NamedTuple):
    """A device as the C ABI names it; `number` is None for the framework's current one.

    A framework's ROCm build calls AMD's GPUs "cuda". So where memory is asked for, that means the framework's own GPUs.
    """

    kind: str
    number: int | None = 0

    @staticmethod
    def parse(device: object) -> "Device":
        """Reads "cpu", "cuda", "hip:1", or a framework's own device object."""
        if hasattr(device, "id"):  # JAX's or CuPy's
            kind = "cpu" if getattr(device, "platform", "gpu") == "cpu" else "cuda"
            return Device(kind, getattr(device, "local_hardware_id", device.id))
        kind, _, number = str(device).partition(":")
        if kind not in _DEVICE_KINDS or (number and not number.isdecimal()):
            raise ValueError(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N', 'hip' or 'hip:N'")
        return Device(kind, int(number) if number else None)

    def in_pytorch(self) -> str:
        if self.kind == "cpu":
            return "cpu"
        return "cuda" if self.number is None else f"cuda:{self.number}"


def _with_vendor(device: Device, array: Array) -> Device:
    """The device of a CuPy or JAX array. Only DLPack tells AMD's from NVIDIA's."""
    is_amd = device.kind != "cpu" and array.__dlpack_device__()[0] == _DLPACK_ROCM
    return device._replace(kind="hip") if is_amd else device


def _pack(array: Array, address: int, device: Device, byte_strides: Sequence[int]) -> bytes:
    """The lkv_tensor of an array that has a NumPy dtype."""
    dtype = array.dtype
    code = _DTYPE_CODES.get(dtype.name, _UNKNOWN_DTYPE) if dtype.isnative else _UNKNOWN_DTYPE
    strides = []
    for size, stride in zip(array.shape[:_MAX_DIMS], byte_strides, strict=False):
        if size > 1 and stride % (dtype.itemsize or 1):
            raise ValueError(
                f"an array of {dtype} has strides of {tuple(byte_strides)} bytes; they must be whole elements"
            )
        strides.append(stride // (dtype.itemsize or 1))
    padding = [0] * (_MAX_DIMS - len(strides))
    layout = (*array.shape[:_MAX_DIMS], *padding, *strides, *padding)
    return _TENSOR.pack(address, _DEVICE_KINDS.index(device.kind), device.number, code, array.ndim, *layout)


def numpy_dtype(name: str) -> Any:
    import ml_dtypes
    import numpy as np

    return np.dtype(getattr(ml_dtypes, name, name))


class Framework:
    """One array library."""

    module = ""
    array_type = ""
    orders_by_stream = True
    """False where GPU work must be over before the call returns."""

    def export(self, array: Array) -> Any:
        """What the binding takes for this array, or the reason for it to give after the argument's name."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Array:
        raise NotImplementedError

    def device(self, array: Array) -> Device:
        return Device.parse(array.device)

    def empty_beside(self, array: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        """On the device of `array`, and by default of its dtype."""
        return self.empty(shape, dtype or array.dtype.name, self.device(array))

    def address(self, array: Array) -> int:
        return int(_TENSOR.unpack(self.export(array))[0])

    def stream(self, array: Array) -> int | None:
        """The current GPU stream; None leaves it to tvm-ffi, which knows PyTorch's and else gives the default."""
        return None

    def is_writable(self, array: Array) -> bool:
        return True


class Torch(Framework):
    module = "torch"
    array_type = "Tensor"

    def export(self, array: Array) -> Any:
        if not (array.is_cpu or array.is_cuda):
            return f"is on {array.device}; it must be on the CPU or a CUDA or ROCm device"
        if array.layout != imported_torch().strided:
            return f"has layout {array.layout}; it must be a dense tensor"
        if array.is_neg():
            return "has PyTorch's negative bit set; it must hold its own signs, as after .resolve_neg()"
        return array

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Array:
        import torch

        if device.kind == "hip" and torch.version.hip is None:
            raise RuntimeError(f"device is 'hip', but PyTorch {torch.__version__} is no ROCm build; install one")
        if device.kind != "cpu" and not torch.cuda.is_available():
            raise RuntimeError(f"device is {device.kind!r}, but PyTorch finds no GPU; use 'cpu'")
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device.in_pytorch())

    def empty_beside(self, array: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        # PyTorch parses a size a microsecond sooner by name.
        if dtype is None:
            return array.new_empty(size=shape)
        return array.new_empty(size=shape, dtype=getattr(imported_torch(), dtype))

    def address(self, array: Array) -> int:
        return int(array.data_ptr())


class NumPy(Framework):
    module = "numpy"
    array_type = "ndarray"

    def export(self, array: Array) -> Any:
        # DLPack takes neither ml_dtypes' types nor, in its first version, read-only arrays.
        return _pack(array, array.ctypes.data, Device("cpu"), array.strides)

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Array:
        import numpy as np

        return np.empty(shape, numpy_dtype(dtype))

    def device(self, array: Array) -> Device:
        return Device("cpu")

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


class CuPy(Framework):
    module = "cupy"
    array_type = "ndarray"

    def export(self, array: Array) -> Any:
        return _pack(array, array.data.ptr, _with_vendor(self.device(array), array), array.strides)

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Array:
        import cupy

        # CuPy has no fp8 type, and a cache takes its bytes as well.
        with cupy.cuda.Device(device.number):
            return cupy.empty(shape, numpy_dtype("uint8" if dtype.startswith("float8") else dtype))

    def stream(self, array: Array) -> int | None:
        with array.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)


class Jax(Framework):
    """JAX shows no stream outside its own calls, so a call waits for its inputs, and then for its own work."""

    module = "jax"
    array_type = "Array"
    orders_by_stream = False

    def export(self, array: Array) -> Any:
        import tvm_ffi

        device = _with_vendor(self.device(array), array)
        array.block_until_ready()
        if array.dtype.name not in _DTYPE_CODES or array.size == 0:
            return _pack(array, 0, device, [0] * array.ndim)
        # Only DLPack tells the layout, which need not be row-major.
        strides = [stride * array.dtype.itemsize for stride in tvm_ffi.from_dlpack(array).strides]
        return _pack(array, array.unsafe_buffer_pointer(), device, strides)

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Array:
        import jax

        backend = "cpu" if device.kind == "cpu" else "gpu"
        return self._fresh(shape, dtype, jax.local_devices(backend=backend)[device.number or 0])

    def empty_beside(self, array: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        return self._fresh(shape, dtype or array.dtype.name, self._place(array))

    def device(self, array: Array) -> Device:
        return Device.parse(self._place(array))

    def is_writable(self, array: Array) -> bool:
        return False

    @staticmethod
    def _fresh(shape: Sequence[int], dtype: str, place: object) -> Array:
        """A buffer that nothing else has seen, so that filling it breaks no promise of immutability."""
        return sys.modules["jax"].numpy.zeros(shape, numpy_dtype(dtype), device=place)

    @staticmethod
    def _place(array: Array) -> object:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError("an array is a JAX tracer; call latentkv outside jax.jit, grad and vmap")
        places = array.devices()
        if len(places) != 1:
            raise ValueError(f"a JAX array is spread over {len(places)} devices; it must be on one")
        return next(iter(places))


TORCH = Torch()
_NUMPY = NumPy()
_CUPY = CuPy()
_JAX = Jax()


def find_framework(value: object) -> Framework | None:
    torch = imported_torch()
    if torch is not None and isinstance(value, torch.Tensor):  # the usual case, in half the time
        return TORCH
    for framework in (_NUMPY, _CUPY, _JAX):
        module = sys.modules.get(framework.module)
        if module is not None and isinstance(value, getattr(module, framework.array_type)):
            return framework
    return None


def not_an_array(value: object) -> str:
    return f"is of type {type(value).__name__}; it must be a PyTorch, NumPy, JAX or CuPy array"


def framework_of(name: str, value: object) -> Framework:
    framework = find_framework(value)
    if framework is None:
        raise TypeError(f"{name} {not_an_array(value)}")
    return framework


def default_framework(device: Device) -> Framework:
    """Who allocates where no array says: PyTorch if it is installed, else one that can reach the device."""
    able = {"cpu": (TORCH, _NUMPY), "cuda": (TORCH, _CUPY, _JAX), "hip": (TORCH,)}[device.kind]
    for framework in able:
        if importlib.util.find_spec(framework.module) is not None:
            return framework
    raise RuntimeError(f"memory on {device.kind} needs one of {', '.join(framework.module for framework in able)}")
