"""DeepSeek V4.1's selection in two levels. One layer keeps the best blocks of keys, and later ones choose among those.

The scores are ours. `select` knows no blocks, so vLLM's top-k ranks them.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.indexer_topk import RADIX_TOPK_WORKSPACE_SIZE, get_indexer_topk
from vllm.v1.worker.workspace import current_workspace_manager

import latentkv as lkv
from latentkv.integrations.vllm import indexer, kernels
from latentkv.integrations.vllm.steps import Group

_SCORE_BYTES = 256 << 20
_ALIGNMENT = 256  # of the rows that vLLM's top-k takes, in floats
_TILE = 512
_RANKERS, _RANKED = 64, 2048  # programs for each token, and the keys that one takes at a time


def reserve_memory(device: torch.device) -> None:
    indexer.reserve_memory(device, 3 * _SCORE_BYTES)  # the scores, and two arrays that are smaller
    current_workspace_manager().get_simultaneous(((RADIX_TOPK_WORKSPACE_SIZE,), torch.uint8))


def leave_out_keys(op: Any) -> bool:
    """Whether a request of this step may have more keys than the blocks hold."""
    return _most_keys(op) > int(op.candidate_blocks.shape[1] * op.candidate_block_size)


def select(op: Any, q: Tensor, weights: Tensor) -> None:
    """Writes positions to the lists of vLLM's `SparseAttnIndexer` `op`, and its blocks if it is to keep them."""
    step, keys = get_forward_context().attn_metadata[op.k_cache.prefix], indexer.keys_in(op.k_cache)
    unit = _ALIGNMENT * op.candidate_block_size
    width = -(-_most_keys(op) // unit) * unit
    for group in _pieces(step, max(_SCORE_BYTES // (4 * width), 1)):
        visible, blocks = step.visible[group.tokens], op.candidate_blocks[group.tokens]
        scores = weights.new_empty(len(visible), width)
        out = Group(group.requests, slice(None), *group[2:]).rows_of(scores)
        lkv.index_scores(group.rows_of(q), group.rows_of(weights), keys, **step.addressing(group), out=out)
        if op.candidate_write:
            _keep_blocks(op, scores, visible, blocks)
        # There are more blocks than a list has entries, so those just kept hold this layer's own best keys too.
        _choose_in_blocks(op, scores, visible, blocks, op.topk_indices_buffer[group.tokens])


def _most_keys(op: Any) -> int:
    return int(get_forward_context().attn_metadata[op.k_cache.prefix].max_seq_len // op.compress_ratio)


def _pieces(step: indexer.KeysMetadata, limit: int) -> list[Group]:
    """The step's groups, or if it has more than `limit` tokens, runs of that many."""
    tokens = step.groups[-1].tokens.stop
    if tokens <= limit:
        return step.groups
    longest = min(step.groups[-1].max_query_len, limit)
    runs = [slice(first, min(first + limit, tokens)) for first in range(0, tokens, limit)]
    return [
        Group(slice(None), run, step.query_start_loc.clamp(run.start, run.stop) - run.start, longest) for run in runs
    ]


def _keep_blocks(op: Any, scores: Tensor, visible: Tensor, blocks: Tensor) -> None:
    (tokens, width), size = scores.shape, op.candidate_block_size
    maxima, counts = scores.new_empty(tokens, width // size), torch.empty_like(visible)
    kernels.rank_blocks[tokens, _RANKERS](scores, width, visible, maxima, counts, size=size, tile=_RANKED // size)
    _top_k(op, maxima, counts, blocks)


def _choose_in_blocks(op: Any, scores: Tensor, visible: Tensor, blocks: Tensor, lists: Tensor) -> None:
    (tokens, width), topk = scores.shape, lists.shape[1]
    shape = {"listed": blocks.shape[1], "size": op.candidate_block_size, "tile": _TILE}
    columns = blocks.shape[1] * op.candidate_block_size
    packed, counts = scores.new_empty(tokens, columns), torch.empty_like(visible)
    kernels.pack_candidates[tokens, -(-columns // _TILE)](scores, width, visible, blocks, packed, counts, **shape)
    _top_k(op, packed, counts, lists)
    kernels.unpack_choices[tokens, -(-topk // _TILE)](lists, visible, blocks, topk, **shape)


def _top_k(op: Any, scores: Tensor, counts: Tensor, out: Tensor) -> None:
    get_indexer_topk(op.topk_backend)(scores, counts[:, None], 1, out, out.shape[1], scores.shape[1])
