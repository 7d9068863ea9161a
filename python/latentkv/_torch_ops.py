"""The custom operators that stand for the library's calls in a traced PyTorch graph. Importing this registers them.

They write into tensors that the traced code allocates, and take their arguments in the binding's order, except that a
scale is a pair of an optional tensor and an optional float. PyTorch caches compiled graphs on disk without a key for
an operator's signature, so a release that changes one must also rename it.
"""

from typing import Any

import torch
from torch import Tensor

from latentkv import _native
from latentkv._call import call


@torch.library.custom_op("latentkv::decode", mutates_args=("out", "lse", "workspace"))
def decode(
    q: Tensor,
    q_rope: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    workspace: Tensor | None,
    data: Tensor,
    scale: Tensor | None,
    scale_value: float | None,
    rope: Tensor | None,
    q_scale: Tensor | None,
    q_scale_value: float | None,
    block_table: Tensor | None,
    seq_lens: Tensor | None,
    kv_indptr: Tensor | None,
    kv_indices: Tensor | None,
    indices: Tensor | None,
    qo_indptr: Tensor | None,
    visible: Tensor | None,
    sink: Tensor | None,
    format: int,
    latent_dim: int,
    sm_scale: float,
    max_q_len: int,
    flags: int,
) -> None:
    """Dense or, with `indices`, sparse decode."""
    cache = (data, scale_value if scale is None else scale, rope)
    addressing = (block_table, seq_lens, kv_indptr, kv_indices, indices, qo_indptr, visible)
    arrays = (q, q_rope, out, lse, workspace, *cache, q_scale_value if q_scale is None else q_scale, *addressing, sink)
    call(_native.decode, arrays, (format, latent_dim, sm_scale, max_q_len, flags))


@torch.library.custom_op("latentkv::append", mutates_args=("data", "block_scales", "rope"))
def append(
    kv: Tensor,
    kv_rope: Tensor | None,
    slots: Tensor,
    data: Tensor,
    block_scales: Tensor | None,
    scale: Tensor | None,
    scale_value: float | None,
    rope: Tensor | None,
    format: int,
    latent_dim: int,
) -> None:
    """MXFP4's scales are written, and fp8's only read, so they are different arguments."""
    given_scale = next((given for given in (block_scales, scale) if given is not None), scale_value)
    call(_native.append, (kv, kv_rope, slots, data, given_scale, rope), (format, latent_dim))


def _tensor_and_value(scale: Tensor | float | None) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def trace_decode(*arguments: Any) -> None:
    q, q_rope, out, lse, workspace, data, scale, rope, q_scale, *rest = arguments
    decode(q, q_rope, out, lse, workspace, data, *_tensor_and_value(scale), rope, *_tensor_and_value(q_scale), *rest)


def trace_append(*arguments: Any) -> None:
    kv, kv_rope, slots, data, scale, *rest = arguments
    is_written = isinstance(scale, Tensor) and scale.element_size() == 1
    scales = (scale, None, None) if is_written else (None, *_tensor_and_value(scale))
    append(kv, kv_rope, slots, data, *scales, *rest)
