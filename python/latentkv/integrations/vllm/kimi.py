"""Kimi K3 and Kimi Linear over a 4-bit cache. Their own layer would write it with kernels that take it for fp8."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

from latentkv.integrations.vllm import is_asked_for
from latentkv.integrations.vllm.support import FOUR_BIT


class Attention(MultiHeadLatentAttention):
    """These models rotate nothing, so `positions` and `cos_sin_cache` are None."""

    def _attn_read_kv_cache(self) -> Any:
        return self.kv_cache

    def _decode_concat_cache(
        self,
        ql_nope: Tensor,
        q_pe: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        positions: None,
        cos_sin_cache: None,
        slot_mapping: Tensor,
    ) -> tuple[Tensor, Tensor]:
        self.impl.do_kv_cache_update(kv_c_normed, k_pe, self.kv_cache, slot_mapping, FOUR_BIT, self._k_scale)
        return ql_nope, q_pe

    def _forward_prefill_fused(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        positions: None,
        cos_sin_cache: None,
        slot_mapping: Tensor,
        attn_metadata: Any,
        out: Tensor,
    ) -> None:
        self.impl.do_kv_cache_update(kv_c_normed, k_pe, self.kv_cache, slot_mapping, FOUR_BIT, self._k_scale)
        self.impl.forward_mha(q, kv_c_normed, k_pe, self.kv_cache, attn_metadata, self._k_scale, out)


def make_layer(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    config = get_current_vllm_config()
    is_ours = is_asked_for(config) and config.cache_config.cache_dtype == FOUR_BIT and not options.get("use_rope")
    return (Attention if is_ours else stock)(*args, **options)
