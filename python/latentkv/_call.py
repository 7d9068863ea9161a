"""Hands arrays to the binding, on the caller's stream."""

import numbers
import sys
from collections.abc import Callable
from typing import Any

from latentkv._frameworks import TORCH, Array, find_framework, not_an_array

# Types that tvm-ffi passes by itself. PyTorch's join as they are met.
DIRECT: set[type] = {type(None), float, int}
_SEQUENCES = (tuple, list)


def call(function: Callable[..., Any], arrays: tuple[Any, ...], scalars: tuple[Any, ...] = ()) -> Any:
    """Calls a function of the binding."""
    for value in arrays:  # a plain loop is the quickest way to ask this
        if value is not None and type(value) not in DIRECT:
            return _export_and_call(function, arrays, scalars)
    try:
        return function(*(arrays + scalars))
    except RuntimeError:
        # PyTorch's refusal to export a tensor names no argument. Asking first would slow every call.
        if not any(find_framework(value) is TORCH and TORCH.export(value) is not value for value in arrays):
            raise
    return _export_and_call(function, arrays, scalars)


def _export_and_call(function: Callable[..., Any], arrays: tuple[Any, ...], scalars: tuple[Any, ...]) -> Any:
    """The first array that has a current stream gives the call its stream."""
    exported = []
    streams: list[int | None] = []
    wait = False
    for value in arrays:
        framework = None if value is None else find_framework(value)
        if framework is None:
            is_direct = value is None or isinstance(value, numbers.Real)
            # The binding knows the argument's name, and raises with it.
            exported.append(value if is_direct else not_an_array(value))
            continue
        if framework is TORCH:
            DIRECT.add(type(value))
        if not framework.orders_by_stream:
            wait = True
        elif not streams:
            streams.append(framework.stream(value))
        exported.append(framework.export(value))
    return function(*exported, *scalars, streams[0] if streams else None, int(wait))


def require_writable(name: str, array: Array) -> None:
    if type(array) in DIRECT:
        return
    framework = find_framework(array)
    if framework is not None and not framework.is_writable(array):
        raise ValueError(f"{name} is an immutable (read-only) {framework.module} array; this call writes to it")


def split_pair(name: str, rows: Any) -> tuple[Array, Array | None]:
    """Rows given whole, or as (latent, rope)."""
    if not issubclass(type(rows), _SEQUENCES):
        return rows, None
    if len(rows) != 2:
        raise ValueError(f"{name} is a sequence of {len(rows)}; it must be one array, or a pair (latent, rope)")
    return rows[0], rows[1]


def is_traced(array: object) -> bool:
    """Whether torch.compile or torch.export is tracing this call, which must then go through a custom operator."""
    torch = sys.modules.get("torch")
    try:
        return torch is not None and torch.compiler.is_compiling() and isinstance(array, torch.Tensor)
    except AttributeError:  # PyTorch before 2.3
        return False
