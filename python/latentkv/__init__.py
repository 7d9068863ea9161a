"""MLA decode attention over a paged bf16, fp8 or 4-bit cache, on GPUs and CPUs. docs/api.md is the manual."""

from typing import TYPE_CHECKING

from latentkv._cache import Cache, append, dequantize, gather, quantize
from latentkv._decode import Explanation, decode, explain, sparse_decode, workspace_size
from latentkv._index import index_scores, index_workspace_size, select
from latentkv._merge import merge
from latentkv._system import set_threads, system_info, threads
from latentkv._workspace import Workspace

if TYPE_CHECKING:
    from latentkv._formats import FORMATS
else:

    def __getattr__(name: str) -> object:
        """The formats come from the library, which is loaded on first use."""
        if name != "FORMATS":
            raise AttributeError(f"module 'latentkv' has no attribute {name!r}")
        from latentkv._formats import FORMATS

        return FORMATS


__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Cache",
    "Explanation",
    "Workspace",
    "append",
    "decode",
    "dequantize",
    "explain",
    "gather",
    "index_scores",
    "index_workspace_size",
    "merge",
    "quantize",
    "select",
    "set_threads",
    "sparse_decode",
    "system_info",
    "threads",
    "workspace_size",
]
