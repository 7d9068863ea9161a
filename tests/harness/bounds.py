"""Holds the AMD kernels to the bytes of a call's tensors. Otherwise the executor lets them reach all host memory."""

import contextlib
import ctypes
import threading

import torch

from harness.rocm import hip

_registry = threading.RLock()  # the stand-in has one for the whole process


def _spans(tensors):
    """From each tensor's first byte to its last, with those that touch joined."""
    joined = []
    for tensor in sorted((tensor for tensor in tensors if tensor.numel()), key=torch.Tensor.data_ptr):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        begin, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if joined and begin <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([begin, end])
    return joined


@contextlib.contextmanager
def only_within(tensors):
    with _registry, contextlib.ExitStack() as undo:
        for begin, end in _spans(tensors):
            hip("hipHostRegister", ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), 0)
            undo.callback(hip, "hipHostUnregister", ctypes.c_void_p(begin))
        yield


def _is_known(argument):
    if isinstance(argument, torch.Tensor):
        return argument.is_cpu and argument.layout == torch.strided
    return isinstance(argument, int | float | str | None)


def bounded(function):
    """A function of the binding, held to its tensors where all of its arrays are PyTorch's."""

    def call(*arguments):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        with only_within(tensors if all(map(_is_known, arguments)) else []):
            return function(*arguments)

    return call
