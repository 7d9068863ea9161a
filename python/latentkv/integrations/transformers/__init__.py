"""Switches a transformers MLA model to latentkv, and back. See docs/transformers.md.

A layer's own `forward` still runs, with its projections, rotary code and scale factors. Three of the things that it
calls are replaced: the cache's `update`, `expand_kv` and the attention function.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

__all__ = ["disable", "enable"]

Model = TypeVar("Model", bound="nn.Module")


def enable(model: Model, format: str | None = None, *, fp8_scale: float | None = None) -> Model:
    """Makes `model` keep its cache in `format` and decode with latentkv. It changes the model in place, and returns it.

    Args:
        model: a model whose attention layers cache the latent, such as DeepSeek V2 or V3 or MiniCPM3.
        format: one of `latentkv.FORMATS`. By default the cache holds what the stock model's does.
        fp8_scale: one scale for all of an `fp8` cache, whose values then saturate at 448 times this (240 in
            `fp8_fnuz`). By default each layer's weights give it scales that leave room for any input.
    """
    from latentkv.integrations.transformers._versions import check_transformers

    check_transformers()
    from latentkv.integrations.transformers._switch import switch_on

    switch_on(model, format, fp8_scale)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, if it was called, and returns the model."""
    from latentkv.integrations.transformers._switch import switch_off

    switch_off(model)
    return model
