"""Switches a transformers MLA model to latentkv, and back. See docs/transformers.md.

A layer's own `forward` still runs, with its projections, rotary code and scale factors. Three of the things that it
calls are replaced: the cache's updates, `expand_kv` where it has one, and the attention function. With an index format,
so is the part of an indexer that scores its keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

__all__ = ["disable", "enable"]

Model = TypeVar("Model", bound="nn.Module")


def enable(
    model: Model, format: str | None = None, *, fp8_scale: float | None = None, index_format: str | None = None
) -> Model:
    """Makes `model` keep its cache in `format` and decode with latentkv. It changes the model in place, and returns it.

    Args:
        model: a model whose attention layers cache the latent, such as DeepSeek V2 to V4, GLM-5 or MiniCPM3.
        format: one of `latentkv.FORMATS` that can hold the model's rows. By default the cache holds what the stock
            model's does.
        fp8_scale: one scale for all of an `fp8` cache, whose values then saturate at 448 times this (240 in
            `fp8_fnuz`). By default each layer's weights give it scales that leave room for any input.
        index_format: `fp8_index` or `mxfp4_index`, for a sparse model's index keys, which latentkv then scores.
            Rounding them can change which tokens are attended, so by default the indexer stays the model's own.
    """
    from latentkv.integrations.transformers._versions import check_transformers

    check_transformers(model)
    from latentkv.integrations.transformers._switch import switch_on

    switch_on(model, format, fp8_scale, index_format)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, if it was called, and returns the model."""
    from latentkv.integrations.transformers._switch import switch_off

    switch_off(model)
    return model
