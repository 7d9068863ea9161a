"""The functions of src/python/binding.cpp, as attributes of this module.

They are loaded on first use, because importing tvm-ffi also imports PyTorch and NumPy where they are installed.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from latentkv._arguments import OPERATIONS, QUESTIONS
from latentkv._pytorch import graph_pool


def library_dir() -> str:
    """The variable picks another build, such as one with sanitizers. An editable install has several folders."""
    folders = [os.path.join(folder, "lib") for folder in sys.modules["latentkv"].__path__]
    return os.environ.get("LATENTKV_LIBRARY_DIR") or next(filter(os.path.isdir, folders), folders[0])


@functools.cache
def _load() -> Any:
    import tvm_ffi

    path = os.path.join(library_dir(), "liblatentkv_binding.so")
    if not os.path.exists(path):
        raise ImportError(f"{path} is missing; build it with `pip install .` or, in a checkout, `make build`")
    tvm_ffi.register_error("NotImplementedError", NotImplementedError)
    binding = tvm_ffi.load_module(path)
    for name, arguments in (OPERATIONS | QUESTIONS).items():
        theirs = tuple(getattr(binding, f"{name}_parameters")().replace("cache.", "").split())
        if theirs != arguments._fields:
            raise ImportError(f"{name} in {path} takes {theirs}, but this package passes {arguments._fields}; rebuild")
    binding.set_graph_pool_query(graph_pool)
    return binding


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    function: Callable[..., Any] = getattr(_load(), name)
    function.release_gil = True  # type: ignore[attr-defined]
    globals()[name] = function
    return function
