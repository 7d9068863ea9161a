"""Hands arrays to the binding, on the caller's stream."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from latentkv import _native
from latentkv._arguments import ROLES, WRITTEN
from latentkv._frameworks import TORCH, Array, find_framework, imported_torch, not_an_array
from latentkv._pytorch import has_own_dispatch, is_tracing, needs_operator

_NUMBERS = (int, float)
_SEQUENCES = (tuple, list)
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class _Shortcut(NamedTuple):
    """For arguments that are all plain PyTorch tensors, numbers or None, which tvm-ffi passes by itself."""

    tensors: Callable[[Sequence[Any]], Sequence[Array]]
    written: Callable[[Sequence[Any]], Sequence[Array]]


# By the operation's name and its arguments' types. A Python loop over the arguments would take longer than the launch.
_SHORTCUTS: dict[tuple[Any, ...], _Shortcut | None] = {}


def _find_shortcut(name: str, arguments: tuple[Any, ...]) -> _Shortcut | None:
    tensors = [i for i, value in enumerate(arguments) if value is not None and type(value) not in _NUMBERS]
    if not tensors or any(find_framework(arguments[i]) is not TORCH or has_own_dispatch(arguments[i]) for i in tensors):
        return None

    def getter(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Array]]:
        # For a single place, itemgetter would give no sequence.
        return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[i] for i in places]

    return _Shortcut(getter(tensors), getter([i for i in tensors if i in WRITTEN[name]]))


def run(name: str, arguments: tuple[Any, ...], history: Array | None = None) -> Array | None:
    """Runs one of `_arguments.OPERATIONS`.

    Where autograd follows its inputs, it returns a history: a tensor that depends on them, and whose backward pass
    raises. Results carry that themselves, but a cache of bytes can't, so it is given back with each later call.
    """
    torch = imported_torch()
    if torch is None or history is not None or is_tracing(torch):
        return _run_with_care(name, arguments, history)
    # Every line from here on shows in an eager step's time.
    key = (name, *map(type, arguments))
    try:
        shortcut = _SHORTCUTS[key]
    except KeyError:
        shortcut = _SHORTCUTS[key] = _find_shortcut(name, arguments)
    if shortcut is None:
        return _run_with_care(name, arguments, None)
    tensors = shortcut.tensors(arguments)
    if any(map(torch.Tensor.is_neg, tensors)) or (torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors))):
        return _run_with_care(name, arguments, None)
    try:
        getattr(_native, name)(*arguments)
    except RuntimeError:
        # PyTorch's refusal to export a tensor names no argument. Asking first would slow every call.
        if all(TORCH.export(tensor) is tensor for tensor in tensors):
            raise
        call(name, arguments)
    torch._C._increment_version(shortcut.written(arguments))
    return None


def _run_with_care(name: str, arguments: tuple[Any, ...], history: Array | None) -> Array | None:
    torch = imported_torch()
    if torch is None:
        call(name, arguments)
        return None
    values = [*_flattened(name, arguments), history]
    written = [arguments[i] for i in WRITTEN[name] if isinstance(arguments[i], torch.Tensor)]
    followed = [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
    if len(followed) > 0 and torch.is_grad_enabled():
        from latentkv._torch_ops import forbid_gradients

        history = forbid_gradients(name, followed, written)
    if needs_operator(values):
        from latentkv._torch_ops import dispatch

        dispatch(name, arguments)
    else:
        call(name, arguments)
        torch._C._increment_version(written)
    return history


def call(name: str, arguments: Sequence[Any]) -> Any:
    """Calls a function of the binding on arrays of any framework. The first that has a current stream gives it."""
    exported = []
    streams: list[int | None] = []
    wait = False
    for value in _flattened(name, arguments):
        framework = None if value is None or type(value) in _NUMBERS else find_framework(value)
        if framework is None:
            is_direct = value is None or isinstance(value, numbers.Real)
            # The binding knows the argument's name, and raises with it.
            exported.append(value if is_direct else not_an_array(value))
            continue
        if framework is TORCH and has_own_dispatch(value):
            exported.append(f"is a {type(value).__name__}; here it must be a tensor with memory of its own")
            continue
        if not framework.orders_by_stream:
            wait = True
        elif not streams:
            streams.append(framework.stream(value))
        exported.append(framework.export(value))
    return getattr(_native, name)(*exported, streams[0] if streams else None, int(wait))


def _flattened(name: str, arguments: Sequence[Any]) -> Sequence[Any]:
    """The binding takes a list of parts as their count, then each of them."""
    roles = ROLES.get(name, ())
    if "parts" not in roles:
        return arguments
    pairs = zip(roles, arguments, strict=True)
    return [part for role, value in pairs for part in ((len(value), *value) if role == "parts" else (value,))]


def require_writable(name: str, array: Array) -> None:
    framework = None if array is None else find_framework(array)
    if framework is not None and not framework.is_writable(array):
        raise ValueError(f"{name} is an immutable (read-only) {framework.module} array; this call writes to it")


def split_pair(name: str, rows: Any) -> tuple[Array, Array | None]:
    """Rows given whole, or as (latent, rope)."""
    if not issubclass(type(rows), _SEQUENCES):
        return rows, None
    if len(rows) != 2:
        raise ValueError(f"{name} is a sequence of {len(rows)}; it must be one array, or a pair (latent, rope)")
    return rows[0], rows[1]
