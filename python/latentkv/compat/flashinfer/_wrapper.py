"""The wrapper that is planned once a step and run for each layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import latentkv as lkv
from latentkv.compat._common import require_dtype, result_dtype, unsupported
from latentkv.compat.flashinfer._call import Call, Rows, leading, one_sink, require_choice
from latentkv.compat.flashinfer._metadata import CSR_FIELDS, Addressing, MLAPlanMetadata
from latentkv.compat.flashinfer._scales import with_bmm_scales, with_kv_scales

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_SCHEDULING_BACKENDS = ("auto", "autotune", "fa2", "fa3")
_TABLE_BACKENDS = (
    "cutlass",
    "cutile",
    "trtllm-gen",
    "xqa",
    "cute-dsl",
    "cute-dsl-monolithic",
    "cute-dsl-modular",
    "cute-dsl-rubin-mtp",
)
# The cutlass back end runs without a plan too, with DeepSeek's widths and this scale.
_CUTLASS_WIDTHS, _CUTLASS_SM_SCALE = (512, 64), 1 / math.sqrt(128 + 64)


class _Plan(NamedTuple):
    addressing: dict[str, Any]  # arguments of latentkv.decode
    sm_scale: float
    heads: int
    widths: tuple[int, int]
    page_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype | None = None
    lse_mode: str = "none"
    use_sinks: bool = False


class BatchMLAPagedAttentionWrapper:
    """Paged MLA. Only the device of `float_workspace_buffer` is used, and every `backend` takes the same kernels.

    With `use_cuda_graph`, `plan` copies its index tensors into the four given here, and a captured `run` follows.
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
        fp8q_backend: str = "auto",
    ) -> None:
        require_choice("backend", backend, *_SCHEDULING_BACKENDS, *_TABLE_BACKENDS)
        require_choice("fp8q_backend", fp8q_backend, "auto", "specialized", "dequant")
        self.device = float_workspace_buffer.device
        self._backend = backend
        self._plan: _Plan | None = None
        buffers = dict(zip(CSR_FIELDS, (qo_indptr, kv_indptr, kv_indices, kv_len_arr), strict=True))
        # With no buffers to fill, only a back end that reads its table in place can serve a graph.
        in_place = backend in _TABLE_BACKENDS or (backend == "auto" and use_cuda_graph and kv_indices is None)
        self._addressing = Addressing(self.device, buffers if use_cuda_graph else None, in_place)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Takes the requests from `metadata`, or from the same tensors given one by one. They may be on the host."""
        if use_profiler:
            raise unsupported("use_profiler", use_profiler, "False")
        if output_scale != "none":
            raise unsupported("output_scale", output_scale, "'none'")
        require_choice("query_layout", query_layout, None, "packed", "split")
        require_choice("kv_cache_layout", kv_cache_layout, None, "packed", "split")
        require_choice("lse_mode", lse_mode, "none", "base2", "basee")
        require_choice("scale_mode", scale_mode, "default", "kv-per-tensor", "bmm-scalar", "bmm-tensor")
        flat = (qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)
        if metadata is not None and not isinstance(metadata, MLAPlanMetadata):
            raise TypeError(f"metadata is of type {type(metadata).__name__}; it must be this module's MLAPlanMetadata")
        if metadata is not None and any(value is not None for value in flat):
            raise ValueError("metadata is given along with index tensors; plan must have one or the other")

        plan = _Plan(
            addressing={"causal": _required("causal", causal)},
            sm_scale=_required("sm_scale", sm_scale),
            heads=_required("num_heads", num_heads),
            widths=(_required("head_dim_ckv", head_dim_ckv), _required("head_dim_kpe", head_dim_kpe)),
            page_size=_required("page_size", page_size),
            q_dtype=_required("q_data_type", q_data_type),
            kv_dtype=_required("kv_data_type", kv_data_type),
            out_dtype=output_dtype,
            lse_mode=lse_mode,
            use_sinks=use_sinks,
        )
        if plan.page_size < 1:
            raise ValueError(f"page_size is {page_size}; it must be at least 1")
        requests = metadata or MLAPlanMetadata(*flat)
        plan.addressing.update(self._addressing.of(requests, plan.page_size, spare_entries=metadata is None))
        self._plan = plan

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Any:
        """Returns `out`, or `(out, lse)`. `lse` is `[tokens, heads]`, in base 2 unless `return_lse_base_on_e`.

        `query` and `kv_cache` are each a tensor, a pair (latent, rope), or a pair of those two forms.
        """
        import torch

        for name, value in (("profiler_buffer", profiler_buffer), ("o_scale", o_scale)):
            if value is not None:
                raise unsupported(name, value, "None")
        q = _one_form("query", query, q_nope=q_nope, q_pe=q_pe)
        rows = _one_form("kv_cache", kv_cache, ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        plan = self._plan_for(leading(q), leading(rows), kv_len, page_table)
        q = _as_planned(("query", "q_nope", "q_pe"), q, plan.q_dtype, plan.heads, plan.widths)
        rows = _as_planned(("kv_cache", "ckv_cache", "kpe_cache"), rows, plan.kv_dtype, plan.page_size, plan.widths)
        if lse is None and return_lse:
            lse = leading(q).new_empty(leading(q).shape[:-1], dtype=torch.float32)
        if lse is not None and plan.lse_mode == ("base2" if return_lse_base_on_e else "basee"):
            raise ValueError(
                f"return_lse_base_on_e is {return_lse_base_on_e}; it must agree with the plan's lse_mode, "
                f"{plan.lse_mode!r}"
            )
        if plan.use_sinks and sinks is None:
            raise ValueError("sinks is None; after a plan with use_sinks it must be float32 [heads]")

        kv_scales = {"ckv_scale": ckv_scale, "ckv_scale_arr": ckv_scale_arr, "kpe_scale": kpe_scale}
        if bmm1_scale is None and bmm2_scale is None:
            call = _call_with_own_scales(q, rows, plan, q_scale, kv_scales)
        elif bmm1_scale is None or bmm2_scale is None:
            raise ValueError(f"bmm1_scale is {bmm1_scale} and bmm2_scale is {bmm2_scale}; they must come together")
        else:
            _require_none("with bmm1_scale and bmm2_scale", q_scale=q_scale, **kv_scales)
            call = with_bmm_scales(q, rows, plan.widths[0], bmm1_scale, bmm2_scale)
            call.options.update(plan.addressing)
        out = call.run(
            out, plan.out_dtype or result_dtype(plan.q_dtype), lse, return_lse_base_on_e, sink=one_sink(sinks)
        )
        return (out, lse) if return_lse else out

    def _plan_for(self, q: Tensor, rows: Tensor, kv_len: Tensor | None, page_table: Tensor | None) -> _Plan:
        """`kv_len` and `page_table` replace the plan's requests, with one query token for each."""
        plan = self._plan
        if kv_len is None and page_table is None:
            if plan is None:
                raise RuntimeError("run is called before plan")
            return plan
        if self._backend not in ("cutlass", "cutile", "auto"):
            _require_none(f"with backend {self._backend!r}", kv_len=kv_len, page_table=page_table)
        if kv_len is None or page_table is None:
            missing = "kv_len" if kv_len is None else "page_table"
            raise ValueError(f"{missing} is None; kv_len and page_table must come together")
        addressing = {"block_table": page_table, "seq_lens": kv_len}
        if plan is not None:
            return plan._replace(addressing=addressing)
        if self._backend != "cutlass":
            raise RuntimeError("run is called before plan")
        return _Plan(addressing, _CUTLASS_SM_SCALE, q.shape[-2], _CUTLASS_WIDTHS, rows.shape[-2], q.dtype, rows.dtype)


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise TypeError(f"{name} is None; plan must be given it")
    return value


def _require_none(condition: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            described = value if isinstance(value, int | float) else "given"
            raise ValueError(f"{name} is {described}; {condition} it must be None")


def _one_form(name: str, whole: Any, **parts: Tensor | None) -> Rows:
    """Where both a tensor and its two parts are given, they hold the same values, and the tensor is taken."""
    import torch

    if whole is None:
        for part, value in parts.items():
            if value is None:
                raise TypeError(f"{part} is None; run must be given {name}, or {' and '.join(parts)}")
        whole = tuple(parts.values())
    elif any(value is not None for value in parts.values()):
        raise TypeError(f"{name} is given along with {' or '.join(parts)}; run must have one form or the other")
    if isinstance(whole, torch.Tensor):
        return whole
    if isinstance(whole, tuple) and len(whole) == 2:
        tensors = [member for member in whole if isinstance(member, torch.Tensor)]
        if len(tensors) == 2:
            return whole
        if tensors and any(isinstance(member, tuple) for member in whole):
            return tensors[0]
    raise TypeError(f"{name} is of type {type(whole).__name__}; it must be a tensor, or a tuple (latent, rope) of two")


def _as_planned(
    names: tuple[str, str, str], rows: Rows, dtype: torch.dtype, count: int, widths: tuple[int, int]
) -> Rows:
    """Checks a tensor or its two parts, and drops a rope part of no width."""
    parts = zip(names[1:], rows, widths, strict=True) if isinstance(rows, tuple) else [(names[0], rows, sum(widths))]
    for name, tensor, width in parts:
        if tensor.dtype != dtype:
            raise ValueError(f"{name}.dtype is {tensor.dtype}; it must be {dtype}, as planned")
        require_dtype(name, tensor, "bfloat16", "float16", "float32", "float8_e4m3fn")
        if tensor.shape[1:] != (count, width):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [n, {count}, {width}], as planned")
    return rows if widths[1] else leading(rows)


def _call_with_own_scales(
    q: Rows, rows: Rows, plan: _Plan, q_scale: float | Tensor | None, kv_scales: dict[str, Any]
) -> Call:
    import torch

    fp8_q, latent_dim = plan.q_dtype.itemsize == 1, plan.widths[0]
    if not fp8_q:
        _require_none(f"with a query of {plan.q_dtype}", q_scale=q_scale)
    elif q_scale is None:
        q_scale = 1.0
    elif isinstance(q_scale, torch.Tensor) and q_scale.is_cpu:
        q_scale = float(q_scale)
    options = plan.addressing | {"sm_scale": plan.sm_scale, "q_scale": q_scale}

    # Blackwell's back ends take an fp8 query and cache as they are.
    unscaled = fp8_q and all(scale is None for scale in kv_scales.values())
    if plan.kv_dtype.itemsize == 1 and not unscaled:
        return with_kv_scales(q, rows, latent_dim, options, **kv_scales)
    _require_none(f"with a cache of {plan.kv_dtype}", **kv_scales)
    data, rope = rows if isinstance(rows, tuple) else (rows, None)
    return Call(q, lkv.Cache(data, rope=rope, latent_dim=latent_dim), options)
