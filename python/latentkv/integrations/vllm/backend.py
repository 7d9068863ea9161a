"""The back end for dense models. Long prefills and the projections around attention stay vLLM's."""

import functools
from dataclasses import dataclass, replace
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
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf, max_decode_query_len

import latentkv as lkv
from latentkv.integrations.context_parallel import Shard
from latentkv.integrations.vllm import four_bit
from latentkv.integrations.vllm.steps import Group, groups_of
from latentkv.integrations.vllm.support import DENSE_CACHES, FOUR_BIT, FP8_CACHES

logger = init_logger(f"vllm.{__name__}")  # vLLM shows only its own loggers

_BLOCK = 16
_AMD_CAPABILITIES = ((9, 4), (9, 5))  # vLLM's numbers for gfx942 and gfx950


class LatentKVBackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = list(DENSE_CACHES)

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
        return [MultipleOf(_BLOCK)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if getattr(spec, "cache_dtype_str", None) == FOUR_BIT:  # not every layer class knows the size of these rows
            return replace(spec, state_content_bytes=four_bit.ROW_BYTES)
        return super().customize_spec(spec)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        if current_platform.is_rocm():
            return (capability.major, capability.minor) in _AMD_CAPABILITIES
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class LatentKVDecodeMetadata(MLACommonDecodeMetadata):
    groups: list[Group]


class LatentKVMetadataBuilder(MLACommonMetadataBuilder):
    """There is no schedule to build: the metadata is views of vLLM's own graph buffers."""

    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = QueryLenSupport.VARLEN
    # About where expanding the cached keys for each head becomes less arithmetic than attending the latent.
    reorder_batch_threshold: int = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        if device.type == "cpu" and vllm_config.cache_config.cache_dtype in FP8_CACHES:
            # vLLM's prefill can't read an fp8 cache on the CPU, so every query comes here.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        """A graph of decodes holds one call, which reads the queries' lengths on the device."""
        return int(max_decode_query_len(vllm_config))

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: Any,
    ) -> LatentKVDecodeMetadata:
        return LatentKVDecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            groups=groups_of(
                self.vllm_config, query_start_loc_cpu, query_start_loc_device, num_decode_tokens, max_query_len
            ),
        )


class LatentKVImpl(four_bit.Prefills, MLACommonImpl):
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
        # An fp8 cache comes as bytes. They are in the platform's own fp8, which is how vLLM's prefill reads them.
        self._fp8_format = "fp8_fnuz" if current_platform.fp8_dtype() == torch.float8_e4m3fnuz else "fp8"
        self._config = get_current_vllm_config()
        self._reserved = False
        logger.info_once("Using latentkv %s for MLA decode.", lkv.__version__)

    def reserve_workspace(self) -> None:
        """vLLM sizes its cache after a step that skips attention. The library keeps its largest workspace, so one call
        of the largest shape here, over empty requests, has that counted. A `Workspace` of ours would not do, since
        micro-batches overlap.
        """
        if self._reserved:  # vLLM also comes here in every idle step
            return
        self._reserved = True
        limits, model = self._config.scheduler_config, self._config.model_config
        zeros = functools.partial(torch.zeros, device=current_platform.device_type)
        if self.kv_cache_dtype == FOUR_BIT:
            cache = lkv.quantize(zeros(1, _BLOCK, self.head_size), FOUR_BIT)
        else:
            dtype = torch.uint8 if self.kv_cache_dtype in FP8_CACHES else model.dtype
            cache = _cache(self, zeros(1, _BLOCK, self.head_size, dtype=dtype), 1.0)
        batch: dict[str, Any] = {
            "sm_scale": self.scale,
            "block_table": zeros(-(-model.max_model_len // _BLOCK), dtype=torch.int32).expand(limits.max_num_seqs, -1),
            "seq_lens": zeros(limits.max_num_seqs, dtype=torch.int32),
            "qo_indptr": zeros(limits.max_num_seqs + 1, dtype=torch.int32),
            "max_q_len": limits.max_num_batched_tokens,
            "batch_invariant": self._batch_invariant,
        }
        heads = self.num_heads * self.dcp_world_size
        q = zeros(self.head_size, dtype=model.dtype).expand(limits.max_num_batched_tokens, heads, -1)
        # The query and the result would count towards vLLM's peak, so take as few tokens as need the same workspace.
        largest = lkv.workspace_size(q, cache, **batch)
        while len(q) > 1 and lkv.workspace_size(q[: len(q) // 2], cache, **batch) == largest:
            q = q[: len(q) // 2]
        lkv.decode(q.contiguous(), cache, **batch)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        batch, cache = attn_metadata.decode, _cache(self, kv_c_and_k_pe_cache, layer._k_scale)
        first = q[0] if isinstance(q, tuple) else q
        out = first.new_empty((*first.shape[:2], self.kv_lora_rank))
        lse = first.new_empty(first.shape[:2], dtype=torch.float32) if self.need_to_return_lse_for_decode else None
        for group in batch.groups:
            share, visible = group.rows_of(out), None
            if self.dcp_world_size > 1 and group.max_query_len > 1:
                interleave = self._config.parallel_config.cp_kv_cache_interleave_size
                shard = Shard(self.dcp_rank, self.dcp_world_size, interleave)
                tokens = group.max_query_len if group.query_start_loc is None else len(share)
                visible = shard.visible(batch.dcp_tot_seq_lens[group.requests], tokens, group.query_start_loc)
            lkv.decode(
                (group.rows_of(q[0]), group.rows_of(q[1])) if isinstance(q, tuple) else group.rows_of(q),
                cache,
                sm_scale=self.scale,
                **group.addressing(batch.block_table, batch.seq_lens),
                visible=visible,
                out=share,
                lse=None if lse is None else group.rows_of(lse),
                batch_invariant=self._batch_invariant,
            )
        return out, lse

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # only a hint, that k_scale is 1
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring memory
            return
        slots = slot_mapping.flatten()
        rows = (kv_c_normed[: len(slots)], k_pe[: len(slots), 0])  # these may be padded further than the slots
        lkv.append(_cache(self, kv_cache, k_scale), rows, slots)


def _cache(impl: LatentKVImpl, rows: Tensor, scale: Tensor | float) -> lkv.Cache:
    if impl.kv_cache_dtype in FP8_CACHES:
        return lkv.Cache(rows, impl._fp8_format, scale, latent_dim=impl.kv_lora_rank)
    return lkv.Cache(rows, FOUR_BIT if impl.kv_cache_dtype == FOUR_BIT else None, latent_dim=impl.kv_lora_rank)
