"""The classes of the vLLM back end. Long prefills and the projections around attention stay vLLM's."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf

import latentkv as lkv
from latentkv.integrations.context_parallel import Shard

logger = init_logger(f"vllm.{__name__}")  # vLLM shows only its own loggers

_PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16")
_FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3")


class LatentKVBackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN_CACHE_DTYPES, *_FP8_CACHE_DTYPES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up among its back ends

    @staticmethod
    def get_builder_cls() -> type["LatentKVMetadataBuilder"]:
        return LatentKVMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type["LatentKVImpl"]:
        return LatentKVImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class LatentKVDecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class LatentKVMetadataBuilder(MLACommonMetadataBuilder):
    """There is no schedule to build: the metadata is views of vLLM's own graph buffers."""

    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = QueryLenSupport.VARLEN
    # About where expanding the cached keys for each head becomes less arithmetic than attending the latent.
    reorder_batch_threshold: int = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        if device.type == "cpu" and vllm_config.cache_config.cache_dtype in _FP8_CACHE_DTYPES:
            # vLLM's prefill can't read an fp8 cache on the CPU, so every query comes here.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: Any,
    ) -> LatentKVDecodeMetadata:
        return LatentKVDecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=max(max_query_len, 1),  # it can be 0 during capture
        )


class LatentKVImpl(MLACommonImpl):
    can_return_lse_for_decode: bool = True
    supports_dcp: bool = True
    supports_mtp_with_cp_non_trivial_interleave_size: bool = True

    def __init__(self, **layer: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if layer[name]:
                raise NotImplementedError(f"{name} is {layer[name]!r}; with latentkv it must be None")
        for name, allowed in (
            ("attn_type", [AttentionType.DECODER]),
            ("kv_cache_dtype", LatentKVBackend.supported_kv_cache_dtypes),
        ):
            if layer[name] not in allowed:
                raise NotImplementedError(f"{name} is {layer[name]!r}; with latentkv it must be one of {allowed}")
        super().__init__(**layer)
        self.supports_quant_query_input = False  # the query keeps its 16 bits over an fp8 cache
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._parallel_config = get_current_vllm_config().parallel_config
        logger.info_once("Using latentkv %s for MLA decode.", lkv.__version__)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        batch = attn_metadata.decode
        visible = None
        if self.dcp_world_size > 1 and batch.max_query_len > 1:
            shard = Shard(self.dcp_rank, self.dcp_world_size, self._parallel_config.cp_kv_cache_interleave_size)
            tokens = len(q[0] if isinstance(q, tuple) else q)
            visible = shard.visible(batch.dcp_tot_seq_lens, tokens, batch.query_start_loc)
        result = lkv.decode(
            q,
            self._wrap(kv_c_and_k_pe_cache, layer._k_scale),
            sm_scale=self.scale,
            block_table=batch.block_table,
            seq_lens=batch.seq_lens,
            qo_indptr=batch.query_start_loc,
            max_q_len=batch.max_query_len,
            visible=visible,
            return_lse=self.need_to_return_lse_for_decode,
            batch_invariant=self._batch_invariant,
        )
        return result if self.need_to_return_lse_for_decode else (result, None)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring memory
            return
        slots = slot_mapping.flatten()
        rows = (kv_c_normed[: len(slots)], k_pe[: len(slots), 0])  # these may be padded further than the slots
        lkv.append(self._wrap(kv_cache, k_scale), rows, slots)

    def _wrap(self, kv_cache: Tensor, k_scale: Tensor) -> lkv.Cache:
        if self.kv_cache_dtype in _FP8_CACHE_DTYPES:
            return lkv.Cache(kv_cache, "fp8", k_scale, latent_dim=self.kv_lora_rank)
        return lkv.Cache(kv_cache, latent_dim=self.kv_lora_rank)
