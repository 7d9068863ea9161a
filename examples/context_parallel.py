"""Two processes each keep half of every request, and decode together: on two GPUs, or else on the CPU."""

import os
import tempfile

import torch
import torch.distributed as dist

import latentkv as lkv
from latentkv.integrations import context_parallel

RANKS, BATCH, LENGTH, NEW_TOKENS, HEADS, PAGE_SIZE, PAGES_A_SHARE = 2, 2, 100, 3, 16, 16, 4
SM_SCALE = 0.1352


def run(rank: int, folder: str) -> None:
    on_gpus = torch.cuda.device_count() >= RANKS
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    torch.manual_seed(0)  # every rank sees the same queries and new rows
    q = torch.randn(BATCH, NEW_TOKENS, HEADS, 576).to(device, torch.bfloat16)
    kv = torch.randn(BATCH, LENGTH, 576).to(device, torch.bfloat16)
    seq_lens = torch.full((BATCH,), LENGTH, device=device)

    # Each rank appends every row, and the slots skip those of other ranks.
    cache = lkv.Cache.empty(BATCH * PAGES_A_SHARE, PAGE_SIZE, "bf16", device)
    block_table = torch.arange(cache.pages, device=device).view(BATCH, PAGES_A_SHARE)
    positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
    slots = context_parallel.Shard.of().slots(positions, block_table, PAGE_SIZE)
    lkv.append(cache, kv.flatten(0, 1), slots.flatten())

    out = context_parallel.decode(q, cache, sm_scale=SM_SCALE, block_table=block_table, seq_lens=seq_lens)

    unsplit = lkv.decode(q, lkv.Cache(kv), sm_scale=SM_SCALE, kv_indptr=torch.arange(BATCH + 1, device=device))
    assert (out.float() - unsplit).norm() < 8e-3 * unsplit.float().norm()
    print(f"Rank {rank} matches the unsplit result.")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), RANKS)
