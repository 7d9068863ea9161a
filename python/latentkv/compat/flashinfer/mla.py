"""flashinfer.mla."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import latentkv as lkv
from latentkv.compat._common import unsupported

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_BACKENDS = ("auto", "fa2", "fa3")


class _Plan(NamedTuple):
    options: dict[str, Any]  # of latentkv.decode
    layouts: dict[str, tuple[tuple[int, int], torch.dtype]]  # the last two axes and the dtype of run's tensors


class BatchMLAPagedAttentionWrapper:
    """Paged MLA over a latent and a rope tensor. Only the device of `float_workspace_buffer` is used.

    With `use_cuda_graph`, `plan` copies its index tensors into the four given here, where a captured `run` reads them.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        if backend not in _BACKENDS:
            raise unsupported("backend", backend, f"one of {', '.join(_BACKENDS)}")
        self.device = float_workspace_buffer.device
        self._plan: _Plan | None = None
        self._graph_buffers: dict[str, Tensor] = {}
        if use_cuda_graph:
            given = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_indices": kv_indices, "kv_len_arr": kv_len_arr}
            for name, buffer in given.items():
                if buffer is None:
                    raise ValueError(f"{name} is None; with use_cuda_graph it must be a buffer for plan to fill")
                self._graph_buffers[name] = buffer

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        """Keeps the arguments for `run`. The index tensors may be on the host, and are never read from the device."""
        if use_profiler:
            raise unsupported("use_profiler", use_profiler, "False")
        placed = self._place(qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices, kv_len_arr=kv_len_arr)
        placed["seq_lens"] = placed.pop("kv_len_arr")
        max_q_len = max(qo_indptr.diff().tolist(), default=0) if qo_indptr.is_cpu else 0
        self._plan = _Plan(
            options={**placed, "causal": causal, "sm_scale": sm_scale, "max_q_len": max_q_len or None},
            layouts={
                "q_nope": ((num_heads, head_dim_ckv), q_data_type),
                "q_pe": ((num_heads, head_dim_kpe), q_data_type),
                "ckv_cache": ((page_size, head_dim_ckv), kv_data_type),
                "kpe_cache": ((page_size, head_dim_kpe), kv_data_type),
            },
        )

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Any:
        """Returns `out`, or `(out, lse)`. `lse` is `[tokens, heads]`, in base 2 unless `return_lse_base_on_e`."""
        refused = {
            "profiler_buffer": profiler_buffer,
            "kv_len": kv_len,
            "page_table": page_table,
            "o_scale": o_scale,
            "ckv_scale_arr": ckv_scale_arr,
        }
        for name, value in refused.items():
            if value is not None:
                raise unsupported(name, value, "None")
        options = self._options_for(q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        if (rope_factor := _rope_factor(ckv_cache, ckv_scale, kpe_scale)) != 1:
            q_pe = q_pe * rope_factor

        q, rope = ((q_nope, q_pe), kpe_cache) if q_pe.shape[-1] else (q_nope, None)
        cache = lkv.Cache(ckv_cache, scale=ckv_scale, rope=rope, latent_dim=q_nope.shape[-1])
        if lse is None and not return_lse:
            return lkv.decode(q, cache, out=out, **options)
        out, written = lkv.decode(q, cache, out=out, lse=lse, return_lse=True, **options)
        if not return_lse_base_on_e:
            written.mul_(math.log2(math.e))
        return (out, written) if return_lse else out

    def _place(self, **indices: Tensor) -> dict[str, Tensor]:
        if not self._graph_buffers:
            return {name: tensor.to(self.device, non_blocking=tensor.is_cpu) for name, tensor in indices.items()}
        for name, tensor in indices.items():
            size, room, may_be_shorter = len(tensor), len(self._graph_buffers[name]), name == "kv_indices"
            if size > room or (size < room and not may_be_shorter):
                bound = "at most " if may_be_shorter else ""
                raise ValueError(f"{name} has {size} entries; it must have {bound}the {room} of its graph buffer")
        for name, tensor in indices.items():
            self._graph_buffers[name][: len(tensor)].copy_(tensor, non_blocking=self.device.type != "cpu")
        return dict(self._graph_buffers)

    def _options_for(self, **tensors: Tensor) -> dict[str, Any]:
        """The plan's options, if these are the tensors that it described."""
        if self._plan is None:
            raise RuntimeError("run is called before plan")
        for name, (axes, dtype) in self._plan.layouts.items():
            tensor = tensors[name]
            if tensor.dtype != dtype:
                raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {dtype}, as planned")
            if tensor.shape[1:] != axes:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; it must be [n, {axes[0]}, {axes[1]}], as planned"
                )
        return self._plan.options


def _rope_factor(ckv_cache: Tensor, ckv_scale: float | None, kpe_scale: float | None) -> float:
    """A latentkv cache has one fp8 scale, so the query takes the rest of the rope part's."""
    is_fp8 = ckv_cache.element_size() == 1
    for name, scale in (("ckv_scale", ckv_scale), ("kpe_scale", kpe_scale)):
        if is_fp8 and (scale is None or not 0 < scale < math.inf):
            raise ValueError(f"{name} is {scale}; with an fp8 cache it must be finite and positive")
        if not is_fp8 and scale is not None:
            raise ValueError(f"{name} is {scale}; with a cache of {ckv_cache.dtype} it must be None")
    return 1.0 if ckv_scale is None or kpe_scale is None else kpe_scale / ckv_scale
