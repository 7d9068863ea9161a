"""MLA decode attention over a paged bf16, fp8 or 4-bit cache, on GPUs and CPUs. docs/api.md is the manual."""

from latentkv._cache import FORMATS, Cache, append, dequantize, quantize
from latentkv._decode import Explanation, decode, explain, sparse_decode, workspace_size
from latentkv._merge import merge
from latentkv._system import set_threads, system_info, threads
from latentkv._workspace import Workspace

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
    "merge",
    "quantize",
    "set_threads",
    "sparse_decode",
    "system_info",
    "threads",
    "workspace_size",
]
