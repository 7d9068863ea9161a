"""A program for FlashMLA's dense decode. Only its import has changed."""

import torch

from latentkv.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata

BATCH, LENGTH, PAGES, HEADS, SM_SCALE = 4, 200, 4, 16, 0.1352

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    q = torch.randn(BATCH, 1, HEADS, 576, dtype=torch.bfloat16)
    k_cache = torch.randn(BATCH * PAGES, 64, 1, 576, dtype=torch.bfloat16)
    block_table = torch.randperm(BATCH * PAGES, dtype=torch.int32).view(BATCH, PAGES)
    cache_seqlens = torch.full((BATCH,), LENGTH, dtype=torch.int32)

schedule, num_splits = get_mla_metadata()
out, lse = flash_mla_with_kvcache(q, k_cache, block_table, cache_seqlens, 512, schedule, num_splits, SM_SCALE)

rows = k_cache[block_table].view(BATCH, -1, 576)[:, :LENGTH].float()
scores = SM_SCALE * q[:, 0].float() @ rows.mT
expected = scores.softmax(-1) @ rows[..., :512]
assert (out[:, 0] - expected).norm() < 4e-3 * expected.norm()
assert (lse[..., 0] - scores.logsumexp(-1)).abs().max() < 1e-2
print("flash_mla_with_kvcache matches PyTorch's attention.")
