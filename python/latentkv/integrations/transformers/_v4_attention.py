"""A DeepSeek V4 layer's attention function: one softmax over a window, compressed rows and a sink."""

from typing import Any

import torch
from torch import Tensor

import latentkv as lkv
from latentkv.integrations.transformers import _stock
from latentkv.integrations.transformers._scales import host_can_wait
from latentkv.integrations.transformers._storage import COMPRESSED, WINDOW
from latentkv.integrations.transformers._v4_cache import V4Cache


def attend(
    layer: Any, query: Tensor, rows: Tensor, _same: Tensor, mask: Any, *, latentkv_cache: V4Cache | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[batch, heads, tokens, head_dim]`, and the result `[batch, tokens, heads, head_dim]`.

    `mask` is additive, and covers the window and then the compressed rows.
    """
    if (cache := latentkv_cache) is not None:
        if query.shape[2] <= _stock.MAX_DECODE_TOKENS:
            obstacle = _obstacle(layer, query, cache, mask, options)
            if obstacle is None:
                return _decode(layer, query, cache, mask, options["s_aux"], options["scaling"]), None
            _stock.warn_of(obstacle, query)
        if not cache.shows_values:
            rows = _joined_values(cache, rows.dtype)
    return _stock.stock_attention(layer)(layer, query, rows, rows, mask, **options)


def _joined_values(cache: V4Cache, dtype: torch.dtype) -> Tensor:
    parts = [cache.storage.unpack(packed, part, dtype).flatten(1, -2) for part, packed in enumerate(cache.parts)]
    return torch.cat(parts, 1).unsqueeze(1)


def _obstacle(layer: Any, query: Tensor, cache: V4Cache, mask: Any, options: dict[str, Any]) -> str | None:
    if obstacle := _stock.step_obstacle(layer, (query, *cache.parts), options) or _stock.mask_obstacle(mask):
        return obstacle
    if cache.shows_values:
        return "the compressor or its indexer has a hook, or has been replaced"
    if not mask.is_floating_point() or (host_can_wait(mask.device) and _stock.biased_rows(mask).any()):
        return "attention_mask adds a bias"
    return None


def _decode(layer: Any, query: Tensor, cache: V4Cache, mask: Tensor, sinks: Tensor, sm_scale: float) -> Tensor:
    device = query.device.type
    q = query.transpose(1, 2).to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype)
    seen = (mask[:, 0] == 0).expand(*q.shape[:2], -1).split([packed.shape[-2] for packed in cache.parts], -1)

    def rows_of(part: int) -> lkv.Cache:
        packed = cache.parts[part]
        if not cache.storage.is_bytes and q.dtype != torch.float32:
            packed = packed.to(q.dtype)
        return cache.storage.wrap(packed, part)

    extra = None
    if layer.compressor is not None:
        slots = _slots(seen[COMPRESSED])
        # The indexer's choice arrives only as a mask. A kernel's time follows a list's length, so shorten it again.
        if (indexer := layer.compressor.indexer) is not None and indexer.index_topk < slots.shape[-1]:
            slots = slots.topk(indexer.index_topk).values
        extra = (rows_of(COMPRESSED), slots)
    out: Tensor = lkv.sparse_decode(
        q, rows_of(WINDOW), _slots(seen[WINDOW]), extra=extra, sink=sinks.detach().float(), sm_scale=sm_scale
    )

    # V4 has only additive masks, and a compiled or captured step can't ask the host what one holds.
    if not host_can_wait(mask.device):
        out = out.masked_fill(_stock.biased_rows(mask)[:, 0, :, None, None], torch.nan)
    return out


def _slots(seen: Tensor) -> Tensor:
    batch, _, length = seen.shape
    return torch.where(seen, torch.arange(batch * length, device=seen.device).view(batch, 1, length), -1)
