"""Puts the replacements into a model's attention layers, and takes them out."""

from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AttentionInterface, Cache

from latentkv.integrations.transformers._attention import attend
from latentkv.integrations.transformers._cache import PackingCache
from latentkv.integrations.transformers._scales import Fp8Scales
from latentkv.integrations.transformers._storage import FP8_LARGEST, PLAIN_FORMATS, Storage
from latentkv.integrations.transformers._versions import NEWEST, OLDEST

_IMPLEMENTATION = "latentkv"
_STOCK_IMPLEMENTATIONS = ("sdpa", "eager")  # those whose masks are dense tensors
_CACHE_ARGUMENTS = ("cache", "past_key_values")  # a layer's name for it depends on the release and the model

AttentionInterface.register(_IMPLEMENTATION, attend)


def switch_on(model: nn.Module, format: str | None, fp8_scale: float | None) -> None:
    switches = [(layer, Switch(model, layer, format, fp8_scale)) for layer in _latent_layers(model)]
    for layer, switch in switches:
        switch.attach(layer)
    for module in model.modules():
        # Continuous batching runs the model in a thread that only logs its errors, so it is refused before that starts.
        if hasattr(type(module), "init_continuous_batching"):
            vars(module)["init_continuous_batching"] = _refuse_continuous_batching


def switch_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(switch := vars(module).get("latentkv"), Switch):
            switch.detach(module)
        if vars(module).get("init_continuous_batching") is _refuse_continuous_batching:
            del module.init_continuous_batching


class Switch:
    """A layer's format, and what it takes to restore the layer. Making one checks, and changes nothing."""

    def __init__(self, model: nn.Module, layer: Any, format: str | None, fp8_scale: float | None) -> None:
        self.stock_config: Any = layer.latentkv.stock_config if hasattr(layer, "latentkv") else layer.config
        _check_implementation(self.stock_config)
        dtype = layer.kv_a_layernorm.weight.dtype
        own_format = next((name for name, plain in PLAIN_FORMATS.items() if plain == dtype), None)
        if own_format is None:
            raise TypeError(f"the model's dtype is {dtype}; it must be bfloat16, float16 or float32")
        if {format, own_format} == {"bf16", "fp16"}:
            raise ValueError(f"format is {format!r}; a 16-bit cache must have the model's dtype, {own_format}")
        self.storage = Storage(format, layer.kv_lora_rank, layer.qk_rope_head_dim, fp8_scale)
        self.unrounded = Storage(None, layer.kv_lora_rank, layer.qk_rope_head_dim, None)
        largest = FP8_LARGEST.get(format or "")
        self.scales = Fp8Scales(model, layer, largest) if largest and fp8_scale is None else None

    def new_storage(self, layer: Any) -> Storage:
        """The storage of a cache that starts now. Its fp8 scales follow the weights, which may have changed."""
        return self.storage if self.scales is None else self.storage.with_part_scales(self.scales.current(layer))

    def has_moved_on_from(self, storage: Storage) -> bool:
        """Whether a new fp8 cache would have other scales than `storage`, as far as is known with no new derivation."""
        part_scales = None if self.scales is None else self.scales.latest
        return (storage.fp8_scale, storage.part_scales) != (self.storage.fp8_scale, part_scales)

    def attach(self, layer: Any) -> None:
        if hasattr(layer, "latentkv"):
            layer.latentkv.detach(layer)
        self.callers_expand_kv = vars(layer).get("expand_kv")
        layer.config = _LayerConfig(self.stock_config)
        layer.expand_kv = _leave_latent
        layer.latentkv = self
        self._hook = layer.register_forward_pre_hook(_intercept_cache, with_kwargs=True)

    def detach(self, layer: Any) -> None:
        self._hook.remove()
        layer.config = self.stock_config
        del layer.expand_kv, layer.latentkv
        if self.callers_expand_kv is not None:
            layer.expand_kv = self.callers_expand_kv


class _LayerConfig:
    """The model's config but for the attention function. The model keeps its own, and so builds its usual masks."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look up special methods before `_stock` is set.
        if name.startswith("__") or name == "_stock":
            raise AttributeError(name)
        return getattr(self._stock, name)


def _latent_layers(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    layers = [module for module in model.modules() if hasattr(module, "kv_b_proj") and hasattr(module, "expand_kv")]
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__}, with no layer that caches a latent; it must be an MLA model in the "
            f"code of transformers {OLDEST} to {NEWEST}, not a checkpoint's remote code"
        )
    if any(hasattr(layer, "indexer") for layer in layers):
        raise NotImplementedError(
            f"model is a {type(model).__name__}, with sparse attention; it must be a dense MLA model"
        )
    return layers


def _check_implementation(config: Any) -> None:
    if (implementation := config._attn_implementation or "eager") not in _STOCK_IMPLEMENTATIONS:
        raise NotImplementedError(
            f"the model's attn_implementation is {implementation!r}; with latentkv it must be 'sdpa' or 'eager'"
        )


def _intercept_cache(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    for name in _CACHE_ARGUMENTS:
        if (cache := kwargs.get(name)) is not None and not isinstance(cache, Cache):
            raise NotImplementedError(
                f"{name} is a {type(cache).__name__}; with latentkv it must be a transformers.Cache. For continuous "
                "batching, call disable(model) first"
            )
    _check_implementation(layer.latentkv.stock_config)

    def intercepted(value: Any) -> Any:
        return PackingCache(value, layer) if isinstance(value, Cache) else value

    return tuple(map(intercepted, args)), {name: intercepted(value) for name, value in kwargs.items()}


def _leave_latent(latent: Any, rope: torch.Tensor | None) -> tuple[Any, torch.Tensor | None]:
    return latent, rope


def _refuse_continuous_batching(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "latentkv doesn't serve continuous batching (generate_batch, cache_implementation='paged'); use generate with "
        "a dynamic or static cache, or call disable(model) first"
    )
