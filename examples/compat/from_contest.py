"""GPU MODE's amd-mixed-mla entry point, on each of the problem's three caches."""

import torch

import latentkv as lkv
from latentkv.compat.contest import custom_kernel

BATCH, LENGTH, HEADS = 4, 256, 16

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.randn(BATCH, HEADS, 576, dtype=torch.bfloat16, device=device)
rows = torch.randn(BATCH * LENGTH, 1, 576, dtype=torch.bfloat16, device=device)
caches = {format: lkv.quantize(rows, format) for format in ("bf16", "fp8", "mxfp4")}
kv_data = {"bf16": rows} | {format: (caches[format].data, caches[format].scale) for format in ("fp8", "mxfp4")}
qo_indptr = torch.arange(BATCH + 1, dtype=torch.int32, device=device)
config = {"num_kv_heads": 1, "kv_lora_rank": 512, "v_head_dim": 512, "q_seq_len": 1, "sm_scale": 576**-0.5}

for format, cache in caches.items():
    out = custom_kernel((q, kv_data, qo_indptr, qo_indptr * LENGTH, config), format=format)

    held = lkv.dequantize(cache).view(BATCH, LENGTH, 576)
    expected = torch.softmax(config["sm_scale"] * q.float() @ held.mT, -1) @ held[..., :512]
    assert (out - expected).norm() < 4e-3 * expected.norm()
    print(f"{format} matches PyTorch's attention over that cache.")
