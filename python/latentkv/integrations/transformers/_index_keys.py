"""Keeps an indexer's keys in an index format, as bytes of `[batch, keys, width]` in a transformers cache."""

from typing import Any

import torch
from torch import Tensor

import latentkv as lkv
from latentkv.integrations.transformers._formats import INDEX_KEY_BYTES

_STREAM = "indexer"  # the keys' name in a cache layer


def pack_keys(keys: Tensor, format: str) -> Tensor:
    """Only a top-k reads the keys, so no gradient is lost."""
    packed = keys.new_empty((*keys.shape[:-1], INDEX_KEY_BYTES[format]), dtype=torch.uint8)
    rows = keys.detach().contiguous().flatten(0, 1)
    lkv.append(_wrap(packed, format), rows, torch.arange(len(rows), device=keys.device))
    return packed


def score_keys(q: Tensor, weights: Tensor, packed: Tensor, format: str) -> Tensor:
    """`[batch, tokens, keys]`. Every key is scored, since the model's own code knows which ones a token may see."""
    batch, length, _ = packed.shape
    scores: Tensor = lkv.index_scores(
        q.detach().bfloat16().contiguous(),
        weights.detach().float(),
        _wrap(packed, format),
        kv_indptr=torch.arange(0, (batch + 1) * length, length, device=q.device),
        causal=False,
        out=q.new_empty((*q.shape[:2], length), dtype=torch.float32),
    )
    return scores


def check_held_keys(cache_layer: Any, format: str | None) -> None:
    """Call it before the step's rows are cached. An empty layer, such as one that was reset, gives up other keys."""
    held = getattr(cache_layer, "compressed_states", {}).get(_STREAM)
    if held is None or (held_format := _format_of(held)) == format:
        return
    if cache_layer.get_seq_length():
        raise ValueError(
            f"past_key_values holds index keys in {held_format or held.dtype}; it must be new, or have been filled "
            f"with the model's present index_format, {format}"
        )
    del cache_layer.compressed_states[_STREAM]


def _format_of(keys: Tensor) -> str | None:
    if keys.dtype != torch.uint8:
        return None
    return next(format for format, width in INDEX_KEY_BYTES.items() if width == keys.shape[-1])


def _wrap(packed: Tensor, format: str) -> lkv.Cache:
    """A cache with pages of one key, where the batch's requests lie back to back."""
    return lkv.Cache(packed.contiguous().flatten(0, 1), format)
