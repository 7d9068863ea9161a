"""Puts the replacements into a model's attention layers, and takes them out."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AttentionInterface, Cache

from latentkv.integrations.transformers import _mla_attention, _v4_attention
from latentkv.integrations.transformers._formats import FP8_LARGEST, check_format
from latentkv.integrations.transformers._indexer import MlaScoring, V4Scoring, indexer_of
from latentkv.integrations.transformers._mla_cache import MlaCache
from latentkv.integrations.transformers._models import attention_layers, sparse_model_type
from latentkv.integrations.transformers._scales import MlaScales, V4Scales
from latentkv.integrations.transformers._storage import MlaStorage, Storage, V4Storage
from latentkv.integrations.transformers._v4_cache import V4Cache

_MLA_IMPLEMENTATION, _V4_IMPLEMENTATION = "latentkv", "latentkv_v4"
_STOCK_IMPLEMENTATIONS = ("sdpa", "eager")  # those whose masks are dense tensors
_CACHE_ARGUMENTS = ("cache", "past_key_values")  # a layer's name for it depends on the release and the model

AttentionInterface.register(_MLA_IMPLEMENTATION, _mla_attention.attend)
AttentionInterface.register(_V4_IMPLEMENTATION, _v4_attention.attend)


def switch_on(model: nn.Module, format: str | None, fp8_scale: float | None, index_format: str | None) -> None:
    layers = attention_layers(model)
    if index_format is not None and all(indexer_of(layer) is None for layer in layers):
        raise ValueError(
            f"index_format is {index_format!r}, but model, a {type(model).__name__}, has no indexer; it must be None"
        )
    kinds = [V4Switch if sparse_model_type(layer) == "deepseek_v4" else MlaSwitch for layer in layers]
    switches = [kind(model, layer, format, fp8_scale, index_format) for kind, layer in zip(kinds, layers, strict=True)]
    for layer, switch in zip(layers, switches, strict=True):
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

    _implementation: str
    _storage_kind: type[Storage]
    _scales_kind: type[MlaScales | V4Scales]
    _scoring_kind: type[MlaScoring | V4Scoring]

    def __init__(
        self, model: nn.Module, layer: Any, format: str | None, fp8_scale: float | None, index_format: str | None
    ) -> None:
        self.stock_config: Any = layer.latentkv.stock_config if hasattr(layer, "latentkv") else layer.config
        _check_implementation(self.stock_config)
        dtype, latent_dim, rope_dim = self._describe_rows(model, layer)
        check_format(format, dtype, latent_dim, rope_dim, next(layer.parameters()).device)
        self.storage = self._storage_kind(format, latent_dim, rope_dim, fp8_scale)
        self.unrounded = self._storage_kind(None, latent_dim, rope_dim, None)
        largest = FP8_LARGEST.get(format or "")
        self.scales = self._scales_kind(model, layer, largest) if largest and fp8_scale is None else None
        self.index_format, indexer = index_format, indexer_of(layer)
        self._scoring = None if index_format is None or indexer is None else self._scoring_kind(indexer, index_format)

    def _describe_rows(self, model: nn.Module, layer: Any) -> tuple[torch.dtype, int, int]:
        """Their dtype, and the widths of their latent and rope parts."""
        raise NotImplementedError

    def intercept(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments of the layer's `forward`, with ours in place of the caller's cache."""
        raise NotImplementedError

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
        layer.config = _LayerConfig(self.stock_config, self._implementation)
        layer.latentkv = self
        self._hook = layer.register_forward_pre_hook(_intercept_cache, with_kwargs=True)
        if self._scoring is not None:
            self._scoring.attach()

    def detach(self, layer: Any) -> None:
        self._hook.remove()
        if self._scoring is not None:
            self._scoring.detach()
        layer.config = self.stock_config
        del layer.latentkv


class MlaSwitch(Switch):
    _implementation = _MLA_IMPLEMENTATION
    _storage_kind, _scales_kind, _scoring_kind = MlaStorage, MlaScales, MlaScoring

    def _describe_rows(self, model: nn.Module, layer: Any) -> tuple[torch.dtype, int, int]:
        return layer.kv_a_layernorm.weight.dtype, layer.kv_lora_rank, layer.qk_rope_head_dim

    def intercept(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return _replace_caches(args, kwargs, lambda cache: MlaCache(cache, layer))

    def attach(self, layer: Any) -> None:
        super().attach(layer)
        self.callers_expand_kv = vars(layer).get("expand_kv")
        layer.expand_kv = _leave_latent

    def detach(self, layer: Any) -> None:
        super().detach(layer)
        del layer.expand_kv
        if self.callers_expand_kv is not None:
            layer.expand_kv = self.callers_expand_kv


class V4Switch(Switch):
    _implementation = _V4_IMPLEMENTATION
    _storage_kind, _scales_kind, _scoring_kind = V4Storage, V4Scales, V4Scoring

    def _describe_rows(self, model: nn.Module, layer: Any) -> tuple[torch.dtype, int, int]:
        # The layer's norms are float32 in any model, and its projections may be quantized.
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        return next(embeddings, layer.kv_proj).weight.dtype, layer.head_dim, 0

    def intercept(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        args, kwargs = _replace_caches(args, kwargs, lambda cache: V4Cache(cache, layer))
        # The layer passes the keywords that it doesn't know on to its attention function.
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, V4Cache)), None)
        return args, kwargs | {"latentkv_cache": cache}


class _LayerConfig:
    """The model's config but for the attention function. The model keeps its own, and so builds its usual masks."""

    def __init__(self, stock: Any, implementation: str) -> None:
        self._stock, self._attn_implementation = stock, implementation

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look up special methods before `_stock` is set.
        if name.startswith("__") or name == "_stock":
            raise AttributeError(name)
        return getattr(self._stock, name)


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
    switch: Switch = layer.latentkv
    return switch.intercept(layer, args, kwargs)


def _replace_caches(
    args: tuple[Any, ...], kwargs: dict[str, Any], replace: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def replaced(value: Any) -> Any:
        return replace(value) if isinstance(value, Cache) else value

    return tuple(map(replaced, args)), {name: replaced(value) for name, value in kwargs.items()}


def _leave_latent(latent: Any, rope: torch.Tensor | None) -> tuple[Any, torch.Tensor | None]:
    return latent, rope


def _refuse_continuous_batching(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "latentkv doesn't serve continuous batching (generate_batch, cache_implementation='paged'); use generate with "
        "a dynamic or static cache, or call disable(model) first"
    )
