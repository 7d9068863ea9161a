"""A program for FlashInfer's MLA wrapper. Only its import has changed."""

import math

import torch

from latentkv.compat import flashinfer

BATCH, LENGTH, PAGES, PAGE_SIZE, HEADS, SM_SCALE = 4, 120, 8, 16, 16, 0.1352

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    q = torch.randn(BATCH, HEADS, 576, dtype=torch.bfloat16)
    cache = torch.randn(BATCH * PAGES, PAGE_SIZE, 576, dtype=torch.bfloat16)
    qo_indptr = torch.arange(BATCH + 1, dtype=torch.int32)
    kv_indices = torch.randperm(BATCH * PAGES, dtype=torch.int32)
    kv_lens = torch.full((BATCH,), LENGTH, dtype=torch.int32)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(torch.empty(1 << 20, dtype=torch.uint8))

kv_indptr = qo_indptr * PAGES
wrapper.plan(qo_indptr, kv_indptr, kv_indices, kv_lens, HEADS, 512, 64, PAGE_SIZE, True, SM_SCALE, q.dtype, cache.dtype)
out, lse = wrapper.run(q[..., :512], q[..., 512:], cache[..., :512], cache[..., 512:], return_lse=True)

rows = cache[kv_indices].view(BATCH, -1, 576)[:, :LENGTH].float()
scores = SM_SCALE * q.float() @ rows.mT
expected = scores.softmax(-1) @ rows[..., :512]
assert (out - expected).norm() < 4e-3 * expected.norm()
assert (lse * math.log(2) - scores.logsumexp(-1)).abs().max() < 1e-2  # this lse is in base 2
print("The wrapper matches PyTorch's attention.")
