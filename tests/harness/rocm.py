"""What a ROCm build of PyTorch would hand to the binding, made of CPU tensors and the stand-in HIP runtime."""

import contextlib
import ctypes
import functools
import os

import torch
import tvm_ffi

import latentkv as lkv

DLPACK_ROCM, DLPACK_ROCM_HOST = 10, 11
_DEVICE_OFFSET = 8  # in a DLTensor
_GLOBAL_CAPTURE = 0  # PyTorch's mode, which forbids the most

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exported_as(tensor, device_type, index=0):
    """A DLPack view of a CPU tensor that claims another device. The stand-in's kernels reach host memory."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    (ctypes.c_int32 * 2).from_address(_contents(capsule, b"dltensor") + _DEVICE_OFFSET)[:] = device_type, index
    return tvm_ffi.from_dlpack(capsule)


@functools.cache
def _runtime():
    lkv.system_info()  # the library is linked to it
    return ctypes.CDLL("libamdhip64.so", os.RTLD_NOLOAD)


def hip(function, *arguments):
    status = getattr(_runtime(), function)(*arguments)
    assert status == 0, f"{function} gave {status}"


class Stream:
    def __init__(self):
        self.handle = ctypes.c_void_p()
        hip("hipStreamCreateWithFlags", ctypes.byref(self.handle), 1)

    def as_current(self):
        """tvm-ffi does this around each call, with the stream that PyTorch names."""
        return tvm_ffi.use_raw_stream(tvm_ffi.device("rocm", 0), self.handle.value)

    @contextlib.contextmanager
    def capture(self):
        """Gives a function that replays what the block queued on this stream."""
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        hip("hipStreamBeginCapture", self.handle, _GLOBAL_CAPTURE)
        try:
            with self.as_current():
                yield lambda: hip("hipGraphLaunch", executable, self.handle)
        finally:
            hip("hipStreamEndCapture", self.handle, ctypes.byref(graph))
        hip("hipGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        hip("hipGraphDestroy", graph)
