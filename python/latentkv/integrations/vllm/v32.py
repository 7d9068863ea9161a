"""DeepSeek V3.2 and GLM-5. A prefill so short that every row is chosen stays vLLM's, as for dense models."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf, max_decode_query_len
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

import latentkv as lkv
from latentkv.integrations.vllm import four_bit, indexer, is_asked_for
from latentkv.integrations.vllm.support import FOUR_BIT, owns_indexer

logger = init_logger(f"vllm.{__name__}")

_PACKED = ("fp8_ds_mla", FOUR_BIT)  # vLLM's names are ours
_BLOCK = 64


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", *_PACKED]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(_BLOCK)]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class Builder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)  # the indexer's decodes are the same

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class Impl(four_bit.Prefills, SparseMLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.index_group = None  # it would look the slots up on a stream of its own
        logger.info_once("Using latentkv %s for sparse MLA.", lkv.__version__)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        cache = lkv.Cache(kv_c_and_k_pe_cache, self.kv_cache_dtype if self.kv_cache_dtype in _PACKED else None)
        tokens = len(q[0] if isinstance(q, tuple) else q)
        slots, counts = indexer.chosen_slots(self.topk_indices_buffer, attn_metadata, cache.page_size, tokens, False)
        return lkv.sparse_decode(q, cache, slots, lengths=counts, sm_scale=self.scale), None


class KeysBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[indexer.KeysBuilder]:
        return indexer.KeysBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(_BLOCK)]


class Keys(DeepseekV32IndexerCache):
    readers: list[str] | None = None  # see `indexer.select`

    def get_attn_backend(self) -> type[KeysBackend]:
        return KeysBackend


class Indexer(DeepseekV32Indexer):
    indexer_cache_cls = Keys


class Attention(DeepseekV32Attention):
    indexer_cls = Indexer if owns_indexer() else DeepseekV32Indexer

    def __init__(self, vllm_config: Any, config: Any, prefix: str, **options: Any) -> None:
        super().__init__(vllm_config, config, prefix, attn_backend=Backend, **options)
        # A draft's lists, and those of a pipeline stage, outlast the forward pass, and so must be positions.
        is_draft = extract_layer_index(prefix) >= config.num_hidden_layers
        if owns_indexer() and not is_draft and vllm_config.parallel_config.pipeline_parallel_size == 1:
            # A layer without an indexer attends the lists of the last one that has.
            layers = vllm_config.compilation_config.static_forward_context.values()
            keys = next(layer for layer in reversed(layers) if isinstance(layer, Keys))
            keys.readers = [*(keys.readers or []), self.layer_name]


def make_layer(stock: Callable[..., Any], vllm_config: Any, **options: Any) -> Any:
    return (Attention if is_asked_for(vllm_config) else stock)(vllm_config, **options)


def write_rows(stock: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """vLLM's fused writer rounds to 4 bits with an instruction that only Blackwell has."""
    if options["mla_kv_cache_dtype"] != FOUR_BIT or current_platform.is_device_capability_family(100):
        return stock(*args, **options)
    rows, slots = options["mla_kv_cache"], options["slot_mapping"]
    q_latent = stock(*args, **options | {"mla_kv_cache": None, "mla_kv_cache_dtype": "auto"})
    if rows is not None:
        latent, rope = options["kv_c_out"], options["k_pe_out"]
        tokens = min(len(slots), len(latent))
        lkv.append(lkv.Cache(rows, FOUR_BIT), (latent[:tokens], rope[:tokens]), slots[:tokens])
    return q_latent


def run_indexer(stock: Callable[..., Any], *args: Any, **options: Any) -> None:
    _, name, _, q, _, _, weights = args[:7]
    context = get_forward_context()
    keys = context.no_compile_layers[name]
    if not isinstance(keys, Keys):
        stock(*args, **options)
    elif context.attn_metadata is None:
        indexer.reserve_memory(q.device)
    else:
        layer = context.no_compile_layers[name.replace(".indexer.k_cache", ".attn")]
        # The name is empty where later draft steps attend a prefill's lists.
        prefill = getattr(context.attn_metadata.get(options["dense_mha_metadata_layer_name"]), "prefill", None)
        every_row = prefill is not None and prefill.route is SparseMLAPrefillRoute.DENSE_MHA
        indexer.select(keys, q, weights, layer.topk_indices_buffer, keys.readers, prefills=not every_row)
