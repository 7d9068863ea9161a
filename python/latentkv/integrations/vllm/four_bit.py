"""Long prefills over a 4-bit cache. vLLM attends them with keys expanded for each head, from rows that we read."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl

import latentkv as lkv
from latentkv.integrations.vllm import private
from latentkv.integrations.vllm.support import FOUR_BIT

ROW_BYTES = 352

_WIDTHS = (512, 64)


class Prefills(MLACommonBaseImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.kv_cache_dtype != FOUR_BIT:
            return
        if (self.kv_lora_rank, self.qk_rope_head_dim) != _WIDTHS:
            raise NotImplementedError(
                f"The model's rows are {self.kv_lora_rank} + {self.qk_rope_head_dim} wide; --kv-cache-dtype {FOUR_BIT} "
                f"holds only {_WIDTHS[0]} + {_WIDTHS[1]}. auto and fp8 hold these"
            )
        config = get_current_vllm_config()
        if config.attention_config.use_prefill_query_quantization:
            raise NotImplementedError(f"use_prefill_query_quantization is True; with {FOUR_BIT} it must be False")
        # This pass of the compiler would write the cache with a kernel that knows no 4-bit rows.
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
        private.serve_four_bit_prefills()

    def forward_mha(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.kv_cache_dtype == FOUR_BIT:
            # New rows are attended as the cache holds them, so where a prompt was cut or cached doesn't matter.
            rows = torch.cat((kv_c_normed, k_pe[:, 0]), -1)
            lkv.gather(lkv.quantize(rows, FOUR_BIT), torch.arange(len(rows), device=rows.device), rows)
            kv_c_normed, k_pe = rows[:, : self.kv_lora_rank].contiguous(), rows[:, None, self.kv_lora_rank :]
        super().forward_mha(q, kv_c_normed, k_pe, *args, **kwargs)


def gather_context(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    workspace_starts: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """Fills `dst` from `workspace_starts[i]` on with request `i`'s rows, from its position `seq_starts[i]` on."""
    page_size = src_cache.shape[1]
    row = torch.arange(len(dst), device=dst.device, dtype=workspace_starts.dtype)
    request = torch.searchsorted(workspace_starts[1:batch_size], row, right=True)
    position = row - workspace_starts[request]
    if seq_starts is not None:
        position += seq_starts[request]
    slots = block_table[request, position // page_size].long() * page_size + position % page_size
    lkv.gather(lkv.Cache(src_cache, FOUR_BIT), slots, dst)
