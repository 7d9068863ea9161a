"""What DeepSeek V4 and V4.1 share: a token attends a window of recent rows, some compressed rows and a sink at once."""

from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadataBuilder

import latentkv as lkv
from latentkv.integrations.vllm import candidates, indexer, kernels

logger = init_logger(f"vllm.{__name__}")

_ROW_FORMATS = {584: "fp8_ds_v4", 528: "fp8_ds_v41", 288: "nvfp4_ds_v41"}  # by a row's bytes
_FEWEST_HEADS = 8


def rows_in(pages: Tensor) -> lkv.Cache:
    return lkv.Cache(pages, _ROW_FORMATS[pages.shape[-1]])


def rotate_and_append(
    cache: lkv.Cache, rows: Tensor, slots: Tensor, positions: Tensor, rotary: Any, ratio: int, norm: Any = None
) -> None:
    """vLLM's fused writers round to 4 bits with an instruction that only Blackwell has."""
    rotated = rows.new_empty(len(slots), rows.shape[1])
    kernels.rotate_rows[(len(slots),)](
        *(rows, rows.stride(0), rotated, positions, rotary.cos_sin_cache),
        *((None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)),
        ratio=ratio,
        width=rows.shape[1],
        rope=rotary.cos_sin_cache.shape[1],
    )
    lkv.append(cache, rotated, slots)


class WindowBuilder(DeepseekSparseSWAMetadataBuilder):
    def build_tile_scheduler(self, num_decode_tokens: int) -> Any:
        """There is no schedule to build, just as in a step with no decodes."""
        return super().build_tile_scheduler(0)


class Select(SparseAttnIndexer):
    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: None, weights: Tensor) -> None:
        has_levels = self.candidate_blocks is not None
        if get_forward_context().attn_metadata is None:
            (candidates if has_levels else indexer).reserve_memory(weights.device)
        elif has_levels and candidates.leave_out_keys(self):
            candidates.select(self, q_quant, weights)
        else:
            rows = self.k_cache.prefix.removesuffix(".indexer.k_cache")
            indexer.select(self.k_cache, q_quant, weights, self.topk_indices_buffer, [rows])


class Attention(AttentionLayerBase):
    """Stands before a model's own layer class, which keeps the projections and the writes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        logger.info_once("Using latentkv %s for sparse MLA.", lkv.__version__)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """vLLM's kernel that rotates the query takes only these counts. No released model has another."""
        return max(_FEWEST_HEADS, 1 << (num_heads - 1).bit_length())

    def compressed_lists(self, metadata: dict[str, Any], tokens: slice, is_decode: bool) -> Any:
        """`sparse_decode`'s `extra` for the step's decodes, or for its prefills."""
        raise NotImplementedError

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _sparse_indexer_and_attn(self, *args: Any) -> None:
        if self.indexer is not None:  # in a short step, vLLM has listed every position and won't call the indexer
            indexer.forget_slots()
        super()._sparse_indexer_and_attn(*args)

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        if metadata is None:  # vLLM is measuring memory
            output.zero_()
            return
        window, heads = metadata[self.swa_cache_layer.prefix], self.n_local_heads
        decodes, end = window.num_decode_tokens, window.num_decode_tokens + window.num_prefill_tokens
        for tokens, slots, lengths, is_decode in (
            (slice(0, decodes), window.decode_swa_indices, window.decode_swa_lens, True),
            (slice(decodes, end), window.prefill_swa_indices, window.prefill_swa_lens, False),
        ):
            if tokens.start < tokens.stop:
                lkv.sparse_decode(
                    q[tokens, :heads],
                    rows_in(self.swa_cache_layer.kv_cache),
                    slots[:, 0],
                    lengths=lengths,
                    extra=self.compressed_lists(metadata, tokens, is_decode),
                    sink=self.attn_sink[:heads],
                    sm_scale=self.scale,
                    out=output[tokens, :heads],
                )

    def chosen_rows(self, pages: Tensor, rows: Any, tokens: slice) -> tuple[lkv.Cache, Tensor, Tensor]:
        """Those of the latest indexer, in the cache whose metadata is `rows`."""
        lists = self.topk_indices_buffer
        slots, counts = indexer.chosen_slots(lists, rows, pages.shape[1], rows.num_actual_tokens, shared=True)
        return rows_in(pages), slots[tokens], counts[tokens]
