"""The functions of src/python/binding.cpp, as attributes of this module.

They are loaded on first use, because importing tvm-ffi also imports PyTorch and NumPy where they are installed.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_BINDING = "liblatentkv_binding.so"


@functools.cache
def _load() -> Any:
    import tvm_ffi

    # An editable install keeps the sources and the libraries in different folders.
    places = [os.path.join(folder, "lib", _BINDING) for folder in sys.modules["latentkv"].__path__]
    for path in places:
        if os.path.exists(path):
            tvm_ffi.register_error("NotImplementedError", NotImplementedError)
            return tvm_ffi.load_module(path)
    raise ImportError(f"{places[0]} is missing; build it with `pip install .` or, in a checkout, `make build`")


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    function: Callable[..., Any] = getattr(_load(), name)
    function.release_gil = True  # type: ignore[attr-defined]
    globals()[name] = function
    return function
