"""DeepSeek V4, whose layers attend no compressed rows, those that an indexer chooses, or all of them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.compressor import DeepseekCompressor
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from latentkv.integrations.vllm import compressed, indexer, is_asked_for, kernels
from latentkv.integrations.vllm.support import owns_indexer

_FOUR_BIT_KEY_BYTES = 68


def uses_four_bit_kernels(stock: Callable[[Any], bool], config: Any) -> bool:
    """Those need Blackwell. Our indexer writes 4-bit keys by itself, and scores them with an fp8 query."""
    return not (is_asked_for(config) and owns_indexer()) and stock(config)


def _has_four_bit_keys() -> bool:
    return bool(get_current_vllm_config().attention_config.indexer_kv_dtype == "mxfp4")


class WindowBuilder(compressed.WindowBuilder, flashmla.DeepseekSparseSWAFlashMLAMetadataBuilder):
    pass


class WindowBackend(flashmla.DeepseekSparseSWAFlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder


class KeysBackend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[indexer.CompressedKeysBuilder]:
        return indexer.CompressedKeysBuilder


class Keys(DeepseekV4IndexerCache):
    def __init__(self, head_dim: int, **layer: Any) -> None:
        super().__init__(_FOUR_BIT_KEY_BYTES if _has_four_bit_keys() else head_dim, **layer)

    def get_attn_backend(self) -> type[KeysBackend]:
        return KeysBackend


class FourBitKeysCompressor(DeepseekCompressor):
    def _compress_norm_rope_store(
        self,
        state_metadata: Any,
        state_cache: Tensor,
        state_width: int,
        positions: Tensor,
        rotary_emb: Any,
        attn_metadata: dict[str, Any],
        pdl_kwargs: dict[str, Any],
    ) -> None:
        slots, table = attn_metadata[self.k_cache_prefix].slot_mapping, state_metadata.block_table
        pooled = self.norm.weight.new_empty(len(slots), self.head_dim)
        kernels.pool_keys[(len(slots),)](
            *(state_cache, state_cache.stride(0), state_cache.stride(1), table, table.stride(0)),
            *(state_metadata.token_to_req_indices, positions, slots, pooled),
            page_size=state_metadata.block_size,
            ratio=self.compress_ratio,
            width=self.head_dim,
        )
        keys = indexer.keys_in(self._static_forward_context[self.k_cache_prefix])
        compressed.rotate_and_append(keys, pooled, slots, positions, rotary_emb, self.compress_ratio, self.norm)


class Indexer(DeepseekV4Indexer):
    def _get_compressor_cls(self) -> Any:
        return FourBitKeysCompressor if _has_four_bit_keys() else DeepseekCompressor

    def _get_cache_cls(self) -> type[Keys]:
        return Keys

    def _get_attn_cls(self) -> type[compressed.Select]:
        return compressed.Select


class Attention(compressed.Attention, flashmla.DeepseekV4FlashMLAAttention):
    swa_backend_cls = WindowBackend

    def _get_indexer_cls(self, vllm_config: Any) -> Any:
        return Indexer if owns_indexer() else DeepseekV4Indexer

    def compressed_lists(self, metadata: dict[str, Any], tokens: slice, is_decode: bool) -> Any:
        if self.compressor is None:
            return None
        pages, rows = self.kv_cache, metadata[self.prefix]
        if self.indexer is not None:
            return self.chosen_rows(pages, rows, tokens)
        if is_decode:
            return compressed.rows_in(pages), rows.c128a_global_decode_topk_indices[:, 0], rows.c128a_decode_topk_lens
        positions, requests = rows.c128a_prefill_topk_indices, rows.req_id_per_token[tokens]
        return compressed.rows_in(pages), *indexer.slots_at(positions, requests, rows.block_table, pages.shape[1])
