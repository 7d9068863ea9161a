"""DeepSeek V4.1, whose layers share compressed rows, keys and lists. Its own rows and keys have 4 bits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.attention import DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v41.compressor import DeepseekCompressor
from vllm.models.deepseek_v41.nvidia import flashmla
from vllm.v1.attention.backends.mla.indexer import DeepseekV41IndexerBackend

from latentkv.integrations.vllm import compressed, indexer, is_asked_for
from latentkv.integrations.vllm.compressed import rotate_and_append
from latentkv.integrations.vllm.support import FOUR_BIT, owns_indexer


def uses_own_rows(stock: Callable[[], bool]) -> bool:
    config = get_current_vllm_config_or_none()
    return stock() or (config is not None and is_asked_for(config) and config.cache_config.cache_dtype == FOUR_BIT)


def uses_four_bit_keys(stock: Callable[[Any], bool], config: Any) -> bool:
    if not (is_asked_for(config) and owns_indexer()):
        return stock(config)
    default = "mxfp4" if config.cache_config.cache_dtype == FOUR_BIT else "fp8"
    return bool(config.attention_config.resolve_indexer_kv_dtype(default) == "mxfp4")


class WindowBuilder(compressed.WindowBuilder, flashmla.DeepseekSparseSWAFlashMLAMetadataBuilder):
    pass


BUILDERS = {WindowBuilder, indexer.CompressedKeysBuilder}


class WindowBackend(flashmla.DeepseekSparseSWAFlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder


class KeysBackend(DeepseekV41IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[indexer.CompressedKeysBuilder]:
        return indexer.CompressedKeysBuilder


class Keys(DeepseekV4IndexerCache):
    def get_attn_backend(self) -> type[KeysBackend]:
        return KeysBackend


class Indexer(DeepseekV4Indexer):
    attn_cls = compressed.Select

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_fp4_kv = False  # by now it means only the query, which stays fp8 over either kind of key

    def _produce_k(self, latent: Tensor | None, positions: Tensor, rotary_emb: Any) -> None:
        if latent is None or indexer.KEY_FORMATS[self.k_cache.head_dim] != "mxfp4_index":
            super()._produce_k(latent, positions, rotary_emb)
            return
        keys, slots = indexer.keys_in(self.k_cache), _slots_of(self.k_cache.prefix)
        rotate_and_append(keys, self.wk(latent)[0], slots, positions, rotary_emb, self.compress_ratio, self.k_norm)


class Compressor(DeepseekCompressor):
    def insert_cache(self, latent: Tensor | None, positions: Tensor, rotary_emb: Any) -> None:
        layer = get_forward_context().no_compile_layers[self.k_cache_prefix]
        if latent is None or layer.kv_cache_dtype != FOUR_BIT:
            super().insert_cache(latent, positions, rotary_emb)
            return
        rows, slots = compressed.rows_in(layer.kv_cache), _slots_of(self.k_cache_prefix)
        rotate_and_append(rows, latent, slots, positions, rotary_emb, self.compress_ratio)


def _slots_of(layer: str) -> Tensor:
    slots: Tensor = get_forward_context().attn_metadata[layer].slot_mapping
    return slots


class Attention(compressed.Attention, flashmla.DeepseekV4FlashMLAAttention):
    swa_backend_cls = WindowBackend
    compressor_cls = Compressor

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _check_topology(vllm_config.model_config.hf_config)
        super().__init__(vllm_config, *args, **kwargs)

    def _indexer_cls(self, k_cache: Any) -> Any:
        return Indexer if owns_indexer() else DeepseekV4Indexer

    def _indexer_cache_cls(self) -> Any:
        return Keys if owns_indexer() else DeepseekV4IndexerCache

    def compressed_lists(self, metadata: dict[str, Any], tokens: slice, is_decode: bool) -> Any:
        if self.compressed_cache_prefix is None:
            return None
        return self.chosen_rows(self._compressed_kv_cache(), metadata[self.compressed_cache_prefix], tokens)


def _check_topology(model: Any) -> None:
    writers, choosers = (getattr(model, f"{kind}_source_layer_ids", None) or [] for kind in ("kv", "index"))
    if not set(writers) <= set(choosers):  # a list's slots are those of one cache
        raise NotImplementedError(
            f"kv_source_layer_ids is {writers}; with latentkv each must be in index_source_layer_ids, {choosers}"
        )
    blocks = getattr(model, "candidate_topk_blocks", 0)
    if getattr(model, "candidate_source_layer_id", -1) >= 0 and 0 < blocks <= model.index_topk:
        raise NotImplementedError(
            f"candidate_topk_blocks is {blocks}; with latentkv it must be more than index_topk, {model.index_topk}"
        )
