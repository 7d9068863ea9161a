"""Switches a transformers MLA model to latentkv, and back. See docs/transformers.md.

A layer's own `forward` still runs, with its projections, rotary code and scale factors. Three of the things that it
calls are replaced: the cache's `update`, `expand_kv` and the attention function.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

__all__ = ["disable", "enable"]

Model = TypeVar("Model", bound="nn.Module")


def enable(model: Model, format: str | None = None, *, fp8_scale: float | None = None) -> Model:
    """Makes `model` keep its cache in `format` and decode with latentkv. It changes the model in place, and returns it.

    Args:
        model: a model whose attention layers cache the latent, such as DeepSeek V2 or V3 or MiniCPM3.
        format: one of `latentkv.FORMATS`; by default the model's dtype.
        fp8_scale: the scale of an `fp8` cache, by default 1. Values saturate at 448 times this.
    """
    from latentkv.integrations.transformers._layer import Switch

    switches = [(layer, Switch(layer, format, fp8_scale)) for layer in _latent_layers(model)]
    for layer, switch in switches:
        switch.attach(layer)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, if it was called, and returns the model."""
    from latentkv.integrations.transformers._layer import detach

    for module in model.modules():
        detach(module)
    return model


def _latent_layers(model: nn.Module) -> list[Any]:
    layers = [module for module in model.modules() if hasattr(module, "kv_b_proj") and hasattr(module, "expand_kv")]
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__}, with no layer that caches a latent; it must be an MLA model in the "
            "code of transformers 5.17 or later, not a checkpoint's remote code"
        )
    if any(hasattr(layer, "indexer") for layer in layers):
        raise NotImplementedError(
            f"model is a {type(model).__name__}, with sparse attention; it must be a dense MLA model"
        )
    return layers
