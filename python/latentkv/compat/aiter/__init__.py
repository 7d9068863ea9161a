"""aiter's MLA decode calls, under aiter's module paths."""

from latentkv.compat.aiter import dtypes, mla, ops, utility
from latentkv.compat.aiter.mla import mla_decode_fwd
from latentkv.compat.aiter.ops.attention import (
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    mla_decode_stage1_asm_fwd,
    mla_reduce_v1,
)
from latentkv.compat.aiter.utility.fp4_utils import dynamic_mxfp4_quant

__all__ = [
    "dtypes",
    "dynamic_mxfp4_quant",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "mla",
    "mla_decode_fwd",
    "mla_decode_stage1_asm_fwd",
    "mla_reduce_v1",
    "ops",
    "utility",
]
