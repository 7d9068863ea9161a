"""A program for aiter's persistent MLA decode. Only its imports have changed."""

import torch

from latentkv.compat.aiter import dtypes, get_mla_metadata_info_v1, get_mla_metadata_v1
from latentkv.compat.aiter.mla import mla_decode_fwd

BATCH, LENGTH, HEADS, SM_SCALE = 4, 256, 16, 0.1352

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    q = torch.randn(BATCH, HEADS, 576).to(dtypes.fp8)
    kv_buffer = torch.randn(BATCH * LENGTH, 1, 1, 576).to(dtypes.fp8)
    scale = torch.ones(1)
    qo_indptr = torch.arange(BATCH + 1, dtype=dtypes.i32)
    kv_indices = torch.randperm(BATCH * LENGTH, dtype=dtypes.i32)
    last_page_lens = torch.ones(BATCH, dtype=dtypes.i32)
    out = torch.empty(BATCH, HEADS, 512, dtype=dtypes.bf16)
    sizes = get_mla_metadata_info_v1(BATCH, 1, HEADS, q.dtype, kv_buffer.dtype, is_sparse=False)
    pointers, work_indptr, work_info_set, *reduce = (torch.empty(shape, dtype=dtype) for shape, dtype in sizes)

kv_indptr = qo_indptr * LENGTH
get_mla_metadata_v1(qo_indptr, kv_indptr, last_page_lens, HEADS, 1, True, pointers, work_info_set, work_indptr, *reduce)
mla_decode_fwd(
    q,
    kv_buffer,
    out,
    qo_indptr,
    kv_indptr,
    kv_indices,
    last_page_lens,
    max_seqlen_q=1,
    sm_scale=SM_SCALE,
    q_scale=scale,
    kv_scale=scale,
    work_meta_data=pointers,
    work_indptr=work_indptr,
    work_info_set=work_info_set,
    reduce_indptr=reduce[0],
    reduce_final_map=reduce[1],
    reduce_partial_map=reduce[2],
)

rows = kv_buffer.float()[kv_indices].view(BATCH, LENGTH, 576)
expected = torch.softmax(SM_SCALE * q.float() @ rows.mT, -1) @ rows[..., :512]
assert (out - expected).norm() < 4e-3 * expected.norm()
print("mla_decode_fwd matches PyTorch's attention.")
