"""The attention function of a switched layer: latentkv where it gives the stock result, else the stock attention."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import latentkv as lkv
from latentkv.integrations.transformers._autograd import is_differentiated
from latentkv.integrations.transformers._cache import History
from latentkv.integrations.transformers._projection import is_linear, matrix_of

# Under a mask each query token reads the cache for itself, so a long query is cheaper with the keys expanded once.
MAX_DECODE_TOKENS = 16

_SCORE_OPTIONS = ("position_bias", "softcap")


def attend(
    layer: Any, query: Tensor, latent: Any, rope: Any, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[batch, heads, tokens, nope + rope]`, and the result `[batch, tokens, heads, v_head_dim]`."""
    if isinstance(history := latent, History):
        tokens = query.shape[2]
        # Several tokens come with no mask only in a prompt.
        if tokens <= (1 if mask is None else MAX_DECODE_TOKENS):
            obstacle = _layer_obstacle(layer, query, history, options) or _mask_obstacle(mask)
            if obstacle is None:
                return _decode(layer, query, history, mask, options["scaling"]), None
            if tokens == 1:
                warnings.warn(f"latentkv leaves this step to the stock attention, since {obstacle}", stacklevel=1)
        latent, rope = history.storage.unpack(history.keys, history.values, query.dtype)

    expand_kv = layer.latentkv.callers_expand_kv
    keys, values = type(layer).expand_kv(layer, latent, rope) if expand_kv is None else expand_kv(latent, rope)
    return _stock_attention(layer)(layer, query, keys, values, mask, **options)


def _stock_attention(layer: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
    # A subclass may be defined in a module that has no eager attention function.
    modules = [sys.modules[kind.__module__] for kind in type(layer).__mro__]
    eager = next(module.eager_attention_forward for module in modules if hasattr(module, "eager_attention_forward"))
    stock: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS.get_interface(
        layer.latentkv.stock_config._attn_implementation, eager
    )
    return stock


def _layer_obstacle(layer: Any, query: Tensor, history: History, options: dict[str, Any]) -> str | None:
    if is_differentiated((query, history.keys, history.values), layer):
        return "it needs gradients; decode under torch.no_grad()"
    if layer.training:
        return "the model is in training mode; call model.eval()"
    if options.get("output_attentions", layer.latentkv.stock_config.output_attentions):
        return "output_attentions is set"
    for name in _SCORE_OPTIONS:
        if options.get(name) is not None:
            return f"{name} is set"
    if not is_linear(layer.kv_b_proj):
        return "kv_b_proj has a hook or a bias, or is not of a kind that is known to be one linear map"
    if layer.latentkv.callers_expand_kv is not None or not _is_stock(type(layer).expand_kv):
        return "expand_kv has been replaced"
    if not _is_stock(_stock_attention(layer)):
        return "the attention function has been replaced"
    return None


def _is_stock(function: Any) -> bool:
    """By where its code was defined, since functools.wraps gives a replacement the original's `__module__`."""
    return hasattr(function, "__globals__") and function.__globals__["__name__"].startswith("transformers.")


def _mask_obstacle(mask: Any) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        return "attention_mask is not a tensor of [batch, 1, query tokens, cached tokens]"
    if mask.dtype == torch.bool:
        return None
    if mask.requires_grad and torch.is_grad_enabled():
        return "attention_mask needs gradients"
    # An additive mask that hides every token from a query leaves it their mean, where latentkv would give 0.
    seen = mask == 0
    if not mask.is_floating_point() or not ((seen | (mask <= torch.finfo(mask.dtype).min)).all() & seen.any(-1).all()):
        return "attention_mask adds a bias"
    return None


def _decode(layer: Any, query: Tensor, history: History, mask: Tensor | None, sm_scale: float) -> Tensor:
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

    if mask is None:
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
