"""An MLA layer's attention function: latentkv where it gives the stock result, else the stock attention."""

from typing import Any

import torch
from torch import Tensor

import latentkv as lkv
from latentkv.integrations.transformers import _stock
from latentkv.integrations.transformers._mla_cache import History
from latentkv.integrations.transformers._projection import is_linear, matrix_of


def attend(
    layer: Any, query: Tensor, latent: Any, rope: Any, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[batch, heads, tokens, nope + rope]`, and the result `[batch, tokens, heads, v_head_dim]`."""
    # A sparse layer gives the tokens that its indexer chose twice: as a list, and as a mask.
    chosen = options["indices"] if hasattr(layer, "indexer") else None
    if chosen is not None and mask is not None and layer.latentkv.stock_config._attn_implementation == "sdpa":
        mask = mask == 0  # the layer didn't know our attention function's name, so it made the mask for eager

    if isinstance(history := latent, History):
        # Several tokens come with no mask only in a prompt.
        if query.shape[2] <= (1 if mask is None else _stock.MAX_DECODE_TOKENS):
            obstacle = _layer_obstacle(layer, query, history, options) or _mask_obstacle(mask)
            if obstacle is None:
                return _decode(layer, query, history, mask, chosen, options["scaling"]), None
            _stock.warn_of(obstacle, query)
        latent, rope = history.storage.unpack(history.keys, history.values, query.dtype)

    expand_kv = layer.latentkv.callers_expand_kv
    keys, values = type(layer).expand_kv(layer, latent, rope) if expand_kv is None else expand_kv(latent, rope)
    return _stock.stock_attention(layer)(layer, query, keys, values, mask, **options)


def _layer_obstacle(layer: Any, query: Tensor, history: History, options: dict[str, Any]) -> str | None:
    if obstacle := _stock.step_obstacle(layer, (query, history.keys, history.values), options):
        return obstacle
    if not is_linear(layer.kv_b_proj):
        return "kv_b_proj has a hook or a bias, or is not of a kind that is known to be one linear map"
    if layer.latentkv.callers_expand_kv is not None or not _stock.is_stock(type(layer).expand_kv):
        return "expand_kv has been replaced"
    return None


def _mask_obstacle(mask: Any) -> str | None:
    if mask is None:
        return None
    if obstacle := _stock.mask_obstacle(mask):
        return obstacle
    if mask.dtype == torch.bool:
        return None
    # An additive mask that hides every token from a query leaves it their mean, where latentkv would give 0.
    if not mask.is_floating_point() or (_stock.biased_rows(mask) | (mask != 0).all(-1)).any():
        return "attention_mask adds a bias"
    return None


def _decode(
    layer: Any, query: Tensor, history: History, mask: Tensor | None, chosen: Tensor | None, sm_scale: float
) -> Tensor:
    keys, values, storage = history
    batch, heads, tokens, _ = query.shape
    length, nope, device = keys.shape[2], layer.qk_nope_head_dim, query.device
    # Under autocast the query and the rows arrive in a mix of dtypes, and the stock attention casts them all.
    if torch.is_autocast_enabled(device.type):
        query = query.to(torch.get_autocast_dtype(device.type))
    if not storage.is_bytes and (query.dtype != torch.float32 or keys.dtype != values.dtype):
        keys, values = keys.to(query.dtype), values.to(query.dtype)
    cache = storage.wrap(keys, values)

    up = matrix_of(layer.kv_b_proj, layer.kv_lora_rank, query.dtype, device)
    up = up.view(heads, nope + layer.v_head_dim, layer.kv_lora_rank)
    q_latent = torch.bmm(query[..., :nope].transpose(0, 1).flatten(1, 2), up[:, :nope])
    q_rope = query[..., nope:].transpose(1, 2)
    if storage.part_scales is not None:
        q_latent, q_rope = q_latent * storage.part_scales[0], q_rope * storage.part_scales[1]
    q = (q_latent.unflatten(1, (batch, tokens)).permute(1, 2, 0, 3), q_rope)

    if chosen is not None:
        starts = torch.arange(0, batch * length, length, device=device).view(batch, 1, 1)
        slots = torch.where((chosen >= 0) & (chosen < length), starts + chosen, -1)
        out = lkv.sparse_decode(q, cache, slots.contiguous(), sm_scale=sm_scale)
    elif mask is None:
        starts = torch.arange(0, (batch + 1) * length, length, device=device)
        out = lkv.decode(q, cache, sm_scale=sm_scale, kv_indptr=starts)
    else:
        # A list of slots can say what any mask does, with no need to read the mask on the host.
        seen = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, :, :length]
        slots = torch.arange(batch * length, device=device).view(batch, 1, length)
        out = lkv.sparse_decode(q, cache, torch.where(seen, slots, -1).expand(-1, tokens, -1), sm_scale=sm_scale)

    if storage.part_scales is not None:
        out = out * storage.part_scales[0]
    outputs = torch.bmm(out.flatten(0, 1).transpose(0, 1), up[:, nope:].mT)
    return outputs.view(heads, batch, tokens, -1).permute(1, 2, 0, 3)
