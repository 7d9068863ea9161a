"""What PyTorch must be told or asked about a call that bypasses its dispatcher. Nothing here imports it."""

from collections.abc import Iterable
from typing import Any

from latentkv._frameworks import Array, imported_torch


def is_tracing(torch: Any) -> bool:
    """Whether anything records or transforms operators now. It would miss a call that is not one."""
    if torch.compiler.is_compiling():
        return True
    core = torch._C
    return bool(
        core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or core._is_tracing()
        or torch.utils._python_dispatch._is_in_torch_dispatch_mode  # also a mode that comes before the dispatcher
        or torch.autograd.forward_ad._current_level >= 0
    )


def needs_operator(values: Iterable[object]) -> bool:
    """Whether a call on these must go through the dispatcher, as a custom operator."""
    torch = imported_torch()
    if torch is None:
        return False
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return len(tensors) > 0 and (is_tracing(torch) or any(has_own_dispatch(tensor) for tensor in tensors))


def has_own_dispatch(tensor: Array) -> bool:
    """True of a fake tensor or a wrapper, which has no memory of its own to read."""
    return type(tensor).__torch_dispatch__ is not imported_torch().Tensor.__torch_dispatch__


def graph_pool(device: int, stream: int) -> int:
    """A number for the memory pool of the graph that `stream` is capturing; 0 unless PyTorch is the one capturing."""
    torch = imported_torch()
    if torch is None or not torch.cuda.is_initialized() or torch.cuda.current_stream(device).cuda_stream != stream:
        return 0
    if torch.cuda.get_allocator_backend() != "native":
        return 0
    # A graph tells its pool only after the capture. Until then, where a new tensor lies tells it.
    probe = torch.empty(1, device=f"cuda:{device}")
    for segment in torch.cuda.memory_snapshot():
        if 0 <= probe.data_ptr() - segment["address"] < segment["total_size"]:
            of_a_graph, of_a_handle = segment["segment_pool_id"]
            return int(of_a_graph << 32 | of_a_handle)
    return 0
