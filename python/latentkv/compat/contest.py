"""The entry point of GPU MODE's amd-mixed-mla problem."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import latentkv as lkv
from latentkv.compat._common import native_fp8_is_fnuz, unsupported

if TYPE_CHECKING:
    from torch import Tensor

_FORMATS = ("bf16", "fp8", "mxfp4")


def custom_kernel(
    data: tuple[Tensor, Mapping[str, Any], Tensor, Tensor, Mapping[str, Any]], format: str = "fp8"
) -> Tensor:
    """Attends `kv_data[format]`, where `data` is `(q, kv_data, qo_indptr, kv_indptr, config)`."""
    q, kv_data, qo_indptr, kv_indptr, config = data
    if format not in _FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(_FORMATS)}")
    if config["num_kv_heads"] != 1:
        raise unsupported("config['num_kv_heads']", config["num_kv_heads"], "1")
    if config["v_head_dim"] != config["kv_lora_rank"]:
        raise unsupported("config['v_head_dim']", config["v_head_dim"], f"kv_lora_rank, {config['kv_lora_rank']}")

    rows, scale = (kv_data[format], None) if format == "bf16" else kv_data[format]
    one_token_each = config["q_seq_len"] == 1 and q.shape[0] == kv_indptr.shape[0] - 1
    out: Tensor = lkv.decode(
        q,
        lkv.Cache(rows, _stored_format(format, rows), scale, latent_dim=config["kv_lora_rank"]),
        sm_scale=config["sm_scale"],
        kv_indptr=kv_indptr,
        qo_indptr=None if one_token_each else qo_indptr,
        max_q_len=None if one_token_each else config["q_seq_len"],
    )
    return out


def _stored_format(format: str, rows: Tensor) -> str:
    """The contest's fp8 is aiter's, which depends on the GPU."""
    import torch

    if format != "fp8":
        return format
    is_fnuz = native_fp8_is_fnuz() if rows.dtype == torch.uint8 else rows.dtype == torch.float8_e4m3fnuz
    return "fp8_fnuz" if is_fnuz else format
