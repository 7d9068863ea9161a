"""A sparse model's indexer, and how its lists reach the layers that attend them.

The lists lie in the model's `topk_indices_buffer`. vLLM's own indexers write positions there. Ours writes slots where
keys and rows share a block table, and says so in the forward context, which lasts for one pass over the model.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

import latentkv as lkv
from latentkv.integrations.vllm import kernels
from latentkv.integrations.vllm.steps import Group, groups_of

KEY_FORMATS = {132: "fp8_index", 68: "mxfp4_index"}  # by a key's bytes

_SLOTS = "latentkv_slots"
_TILE = 1024
_WORKSPACE_BYTES = 256 << 20  # those of `select` and `sparse_decode`, outside graphs and in them


@dataclass
class KeysMetadata(AttentionMetadata):
    block_table: Tensor
    query_start_loc: Tensor
    groups: list[Group]
    key_lens: Tensor
    visible: Tensor | None  # for each token; None where the causal rule gives it
    # vLLM's layers read these.
    slot_mapping: Tensor
    max_seq_len: int
    num_decode_tokens: int
    num_prefill_tokens: int

    def addressing(self, group: Group) -> dict[str, Any]:
        arguments = group.addressing(self.block_table, self.key_lens)
        if self.visible is not None and (group.max_query_len > 1 or group.query_start_loc is not None):
            arguments["visible"] = group.rows_of(self.visible)
        return arguments


class KeysBuilder(AttentionMetadataBuilder):
    """For a key a token. The metadata is views of vLLM's own graph buffers."""

    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> KeysMetadata:
        step = common_attn_metadata
        tokens = step.num_actual_tokens
        groups = groups_of(self.vllm_config, step.query_start_loc_cpu, step.query_start_loc, tokens, step.max_query_len)
        decodes = groups[0].tokens.stop if groups[0].max_query_len <= max_decode_query_len(self.vllm_config) else 0
        return KeysMetadata(
            step.block_table_tensor,
            step.query_start_loc,
            groups,
            *self._keys_of(step),
            max_seq_len=step.max_seq_len,
            num_decode_tokens=decodes,
            num_prefill_tokens=tokens - decodes,
        )

    def update_draft_decode_metadata(self, metadata: KeysMetadata) -> None:
        """vLLM has updated the buffers that it views."""

    def _keys_of(self, step: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        return step.seq_lens, None, step.slot_mapping


class CompressedKeysBuilder(KeysBuilder):
    """For a key in every few tokens."""

    supports_draft_decode_metadata_update = False

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._capacity = vllm_config.scheduler_config.max_num_batched_tokens
        self._key_lens, self._visible = (
            torch.zeros(self._capacity, dtype=torch.int32, device=device) for _ in range(2)
        )
        self._slots = torch.full((self._capacity,), -1, device=device)

    def _keys_of(self, step: Any) -> tuple[Tensor, Tensor, Tensor]:
        requests, tokens, table = len(step.seq_lens), step.num_actual_tokens, step.block_table_tensor
        kernels.count_keys[(requests + -(-self._capacity // _TILE),)](
            *(step.query_start_loc, step.seq_lens, step.slot_mapping, table, table.stride(0), requests, self._capacity),
            *(self._key_lens, self._visible, self._slots),
            ratio=self.kv_cache_spec.tokens_per_state,
            page_size=self.kv_cache_spec.num_states,
            tile=_TILE,
        )
        return self._key_lens[:requests], self._visible[:tokens], self._slots[:tokens]


def keys_in(layer: Any) -> lkv.Cache:
    return lkv.Cache(layer.kv_cache, KEY_FORMATS[layer.kv_cache.shape[-1]])


def reserve_memory(device: torch.device, more: int = 0) -> None:
    """vLLM sizes its cache by the peak of a step that skips attention. This adds what attention would have taken."""
    torch.empty(_WORKSPACE_BYTES + more, dtype=torch.uint8, device=device)


def select(
    keys_layer: Any, q: Tensor, weights: Tensor, lists: Tensor, readers: Iterable[str] | None, prefills: bool = True
) -> None:
    """Writes each token's list. `readers` names the layers whose rows it is for; with None it has positions."""
    context = get_forward_context()
    step, keys = context.attn_metadata[keys_layer.prefix], keys_in(keys_layer)
    table = step.block_table.data_ptr()
    as_slots = readers is not None and all(context.attn_metadata[r].block_table.data_ptr() == table for r in readers)
    counts = lists.new_empty(len(q))
    for group in step.groups:
        if prefills or group.tokens.stop <= step.num_decode_tokens:
            lkv.select(
                *(group.rows_of(q), group.rows_of(weights), keys, lists.shape[1]),
                **step.addressing(group),
                positions=not as_slots,
                out=group.rows_of(lists),
                counts=group.rows_of(counts),
            )
    context.additional_kwargs[_SLOTS] = (lists, counts) if as_slots else None


def forget_slots() -> None:
    """For a layer that is about to have new lists."""
    get_forward_context().additional_kwargs.pop(_SLOTS, None)


def chosen_slots(lists: Tensor, rows: Any, page_size: int, tokens: int, shared: bool) -> tuple[Tensor, Tensor]:
    """The slots that the first `tokens` of the step attend in the cache whose metadata is `rows`, and their counts.

    If positions have to be looked up, later readers get the result too where the cache is `shared`.
    """
    known = get_forward_context().additional_kwargs
    if (found := known.get(_SLOTS)) is None:
        found = slots_at(lists[:tokens], rows.req_id_per_token[:tokens], rows.block_table, page_size)
        if shared:
            known[_SLOTS] = found
    return found[0][:tokens], found[1][:tokens]


def slots_at(positions: Tensor, requests: Tensor, block_table: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    slots, counts = triton_convert_req_index_to_global_index(
        requests,
        block_table,
        positions,
        BLOCK_SIZE=page_size,
        NUM_TOPK_TOKENS=positions.shape[1],
        return_valid_counts=True,
    )
    return slots, counts
