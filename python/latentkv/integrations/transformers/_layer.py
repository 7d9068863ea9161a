"""The replacements inside one attention layer."""

import copy
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import latentkv as lkv
from latentkv.integrations.transformers._storage import PLAIN_FORMATS, Storage

# Under a mask each query token reads the cache for itself, so a long query is cheaper with the keys expanded once.
MAX_DECODE_TOKENS = 16

_IMPLEMENTATION = "latentkv"
_STOCK_IMPLEMENTATIONS = ("sdpa", "eager")  # those whose masks are dense tensors


class _History(NamedTuple):
    """What the transformers cache holds for a layer, on its way from `update` to the attention function."""

    keys: Tensor
    values: Tensor


class Switch:
    """A layer's format, and what it takes to restore the layer. Making one checks, and changes nothing."""

    def __init__(self, layer: Any, format: str | None, fp8_scale: float | None) -> None:
        self.stock_config: Any = layer.latentkv.stock_config if hasattr(layer, "latentkv") else layer.config
        if (implementation := self.stock_config._attn_implementation or "eager") not in _STOCK_IMPLEMENTATIONS:
            raise NotImplementedError(
                f"the model's attn_implementation is {implementation!r}; it must be 'sdpa' or 'eager'"
            )
        dtype = layer.kv_a_layernorm.weight.dtype
        own_format = next((name for name, plain in PLAIN_FORMATS.items() if plain == dtype), None)
        if own_format is None:
            raise TypeError(f"the model's dtype is {dtype}; it must be bfloat16, float16 or float32")
        if {format, own_format} == {"bf16", "fp16"}:
            raise ValueError(f"format is {format!r}; a 16-bit cache must have the model's dtype, {own_format}")
        self.storage = Storage(format or own_format, layer.kv_lora_rank, layer.qk_rope_head_dim, fp8_scale)

    def attach(self, layer: Any) -> None:
        detach(layer)
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        # The model keeps the stock config, and so builds the masks that it always did.
        layer.config = copy.copy(self.stock_config)
        layer.config._attn_implementation = _IMPLEMENTATION
        layer.expand_kv = _leave_latent
        layer.latentkv = self
        self.hook = layer.register_forward_pre_hook(_intercept_cache, with_kwargs=True)


def detach(layer: Any) -> None:
    if isinstance(switch := vars(layer).get("latentkv"), Switch):
        switch.hook.remove()
        layer.config = switch.stock_config
        del layer.expand_kv, layer.latentkv


class _PackingCache:
    """Stands for the caller's cache during one layer's `forward`."""

    def __init__(self, cache: Any, storage: Storage) -> None:
        self._cache, self._storage = cache, storage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, latent: Tensor, rope: Tensor, layer_idx: int) -> tuple[_History, None]:
        storage, layers = self._storage, self._cache.layers
        held = getattr(layers[layer_idx], "keys", None) if layer_idx < len(layers) else None
        if held is not None and held.numel() and (held.dtype, held.shape[-1]) != (storage.dtype, storage.key_width):
            raise ValueError(
                f"past_key_values holds rows of {held.shape[-1]} {held.dtype}; it must be new, or have been filled in "
                f"the model's present format, {storage.format}"
            )
        return _History(*self._cache.update(*storage.pack(latent, rope), layer_idx)), None


def _intercept_cache(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    def intercepted(value: Any) -> Any:
        return _PackingCache(value, layer.latentkv.storage) if isinstance(value, Cache) else value

    return tuple(map(intercepted, args)), {name: intercepted(value) for name, value in kwargs.items()}


def _leave_latent(latent: Any, rope: Any) -> tuple[Any, Any]:
    return latent, rope


def _attention(
    layer: Any, query: Tensor, latent: Any, rope: Any, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[batch, heads, tokens, nope + rope]`, and the result `[batch, tokens, heads, v_head_dim]`."""
    if isinstance(latent, _History):
        tokens = query.shape[2]
        # Several tokens come with no mask only in a prompt.
        if tokens <= (1 if mask is None else MAX_DECODE_TOKENS) and not layer.training:
            obstacle = _obstacle(layer, query, mask, options)
            if obstacle is None:
                return _decode(layer, query, latent, mask, options["scaling"]), None
            if tokens == 1:
                warnings.warn(f"latentkv leaves this step to the stock attention, since {obstacle}", stacklevel=1)
        latent, rope = layer.latentkv.storage.unpack(*latent, query.dtype)

    eager = sys.modules[type(layer).forward.__module__].eager_attention_forward
    stock = ALL_ATTENTION_FUNCTIONS.get_interface(layer.latentkv.stock_config._attn_implementation, eager)
    result: tuple[Tensor, Tensor | None] = stock(
        layer, query, *type(layer).expand_kv(layer, latent, rope), mask, **options
    )
    return result


def _obstacle(layer: Any, query: Tensor, mask: Any, options: dict[str, Any]) -> str | None:
    if query.requires_grad:
        return "it needs gradients; decode under torch.no_grad()"
    if options.get("output_attentions", layer.latentkv.stock_config.output_attentions):
        return "output_attentions is set"
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        return "attention_mask is not a tensor of [batch, 1, query tokens, cached tokens]"
    if mask.is_floating_point() and ((mask != 0) & (mask > torch.finfo(mask.dtype).min)).any():
        return "attention_mask adds a bias"
    return None


def _decode(layer: Any, query: Tensor, history: _History, mask: Tensor | None, sm_scale: float) -> Tensor:
    batch, heads, tokens, _ = query.shape
    length, nope = history.keys.shape[2], layer.qk_nope_head_dim
    up = _up_projection(layer, query).view(heads, nope + layer.v_head_dim, layer.kv_lora_rank)
    cache = layer.latentkv.storage.wrap(*history)

    q_latent = torch.bmm(query[..., :nope].transpose(0, 1).flatten(1, 2), up[:, :nope])
    q = (q_latent.unflatten(1, (batch, tokens)).permute(1, 2, 0, 3), query[..., nope:].transpose(1, 2))
    if mask is None:
        starts = torch.arange(0, (batch + 1) * length, length, device=query.device)
        out = lkv.decode(q, cache, sm_scale=sm_scale, kv_indptr=starts)
    else:
        # A list of slots can say what any mask does, with no need to read the mask on the host.
        seen = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, :, :length]
        slots = torch.arange(batch * length, device=query.device).view(batch, 1, length)
        out = lkv.sparse_decode(q, cache, torch.where(seen, slots, -1).expand(-1, tokens, -1), sm_scale=sm_scale)

    values = torch.bmm(out.flatten(0, 1).transpose(0, 1), up[:, nope:].mT)
    return values.view(heads, batch, tokens, -1).permute(1, 2, 0, 3)


def _up_projection(layer: Any, like: Tensor) -> Tensor:
    """`kv_b_proj`'s matrix. One that is quantized, adapted or offloaded is asked for it with the identity."""
    projection = layer.kv_b_proj
    if type(projection) is nn.Linear:
        weight = projection.weight
        if type(weight) is nn.Parameter and (weight.dtype, weight.device) == (like.dtype, like.device):
            return weight
    matrix: Tensor = projection(torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device))
    return matrix.T.contiguous()
