"""A decode loop in PyTorch: each step appends a token to an fp8 cache and attends, as one compiled graph."""

import torch

import latentkv as lkv

BATCH, HEADS, PAGE_SIZE, PAGES_A_REQUEST, STEPS = 4, 16, 16, 2, 20
SM_SCALE = 0.1352  # DeepSeek V3's


@torch.compile(fullgraph=True)
def step(
    cache: lkv.Cache, q: torch.Tensor, kv: torch.Tensor, block_table: torch.Tensor, seq_lens: torch.Tensor
) -> torch.Tensor:
    """`seq_lens` counts the new token."""
    position = seq_lens.long() - 1
    page = block_table.gather(1, (position // PAGE_SIZE)[:, None])[:, 0]
    lkv.append(cache, kv, slots=page * PAGE_SIZE + position % PAGE_SIZE)
    return lkv.decode(q, cache, sm_scale=SM_SCALE, block_table=block_table, seq_lens=seq_lens)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cache = lkv.Cache.empty(BATCH * PAGES_A_REQUEST, PAGE_SIZE, "fp8", device, scale=0.02)
    block_table = torch.randperm(cache.pages, device=device).view(BATCH, PAGES_A_REQUEST)
    seq_lens = torch.zeros(BATCH, dtype=torch.int32, device=device)

    for _ in range(STEPS):
        q = torch.randn(BATCH, HEADS, 576, dtype=torch.bfloat16, device=device)
        kv = torch.randn(BATCH, 576, dtype=torch.bfloat16, device=device)
        seq_lens += 1
        out = step(cache, q, kv, block_table, seq_lens)

    rows = lkv.dequantize(cache)[block_table].flatten(1, 2)[:, :STEPS].double()
    expected = torch.softmax(SM_SCALE * q.double() @ rows.mT, dim=-1) @ rows[..., :512]
    error = float((out - expected).norm() / expected.norm())
    if not error < 4e-3:
        raise SystemExit(f"the last step is off by {error:.1e}")
    print(f"The last step matches float64 attention on {device}, to a relative error of {error:.1e}.")


if __name__ == "__main__":
    main()
