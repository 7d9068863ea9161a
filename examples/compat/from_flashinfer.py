"""A program for FlashInfer's MLA wrapper and its call with no plan. Only its import has changed."""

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
    workspace = torch.zeros(1 << 20, dtype=torch.uint8)

wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
wrapper.plan(
    metadata=flashinfer.mla.MLAPlanMetadata.csr(qo_indptr, qo_indptr * PAGES, kv_indices, kv_lens),
    num_heads=HEADS,
    head_dim_ckv=512,
    head_dim_kpe=64,
    page_size=PAGE_SIZE,
    causal=True,
    sm_scale=SM_SCALE,
    q_data_type=q.dtype,
    kv_data_type=cache.dtype,
    lse_mode="base2",
)
out, lse = wrapper.run(query=q, kv_cache=cache, return_lse=True)

unplanned = flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(
    query=q[:, None],
    kv_cache=cache,
    workspace_buffer=workspace,
    qk_nope_head_dim=128,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    block_tables=kv_indices.view(BATCH, PAGES),
    seq_lens=kv_lens,
    max_seq_len=LENGTH,
    bmm1_scale=SM_SCALE,
)

rows = cache[kv_indices].view(BATCH, -1, 576)[:, :LENGTH].float()
scores = SM_SCALE * q.float() @ rows.mT
expected = scores.softmax(-1) @ rows[..., :512]
assert (out - expected).norm() < 4e-3 * expected.norm()
assert (unplanned[:, 0] - expected).norm() < 4e-3 * expected.norm()
assert (lse * math.log(2) - scores.logsumexp(-1)).abs().max() < 1e-2  # this lse is in base 2
print("Each call matches PyTorch's attention.")
