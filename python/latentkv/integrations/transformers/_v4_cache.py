"""Writes a DeepSeek V4 layer's window and compressed rows into a transformers cache.

The tokens of a group that is not yet complete go past this, and stay as they are.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from latentkv.integrations.transformers._cache import PackingCache
from latentkv.integrations.transformers._stock import is_hooked, is_stock
from latentkv.integrations.transformers._storage import COMPRESSED, WINDOW, V4Storage

_STREAM = "compressor"  # the compressed rows' name in a cache layer


class V4Cache(PackingCache):
    """The layer joins the two kinds of rows before it attends them, which would copy the whole cache at each step.

    So it is given rows of no width, and the attention function takes the real ones from here. Only a compressor that
    someone else's code may look into gets its values, and then the stock attention serves the step.
    """

    def __init__(self, cache: Any, layer: Any) -> None:
        super().__init__(cache, layer)
        self.storage: V4Storage = layer.latentkv.storage
        self.parts: list[Tensor] = []  # the window, then the compressed rows if the layer has any
        self.shows_values = layer.compressor is not None and not _is_plain(layer.compressor)

    def update(self, rows: Tensor, _same: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        window, _, self.storage = self._update(rows, rows, layer_idx, *args, **kwargs)
        shown = self._keep(window, WINDOW, rows.dtype)
        return shown, shown

    def update_compressed_states(self, rows: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("name") != _STREAM:
            return super().update_compressed_states(rows, layer_idx, *args, **kwargs)
        packed = self.storage.pack(rows, COMPRESSED)
        # Under autocast these rows can have another dtype than the window's, which `_repack` gave the earlier ones.
        held = self._cache.layers[layer_idx].compressed_states
        if _STREAM in held and self.storage.format is None:
            held[_STREAM] = held[_STREAM].to(packed.dtype)
        compressed = self._cache.update_compressed_states(packed, layer_idx, *args, **kwargs)
        return self._keep(compressed, COMPRESSED, rows.dtype)

    def _keep(self, packed: Tensor, part: int, dtype: torch.dtype) -> Tensor:
        self.parts.append(packed)
        if self.shows_values:
            return self.storage.unpack(packed, part, dtype)
        return packed.new_empty((*packed.shape[:-1], 0), dtype=dtype)

    def _pack(self, storage: V4Storage, rows: Tensor, _same: Tensor) -> tuple[Tensor, Tensor]:
        packed = storage.pack(rows, WINDOW)
        return packed, storage.as_values(packed)

    def _repack(self, cache_layer: Any, held: V4Storage, storage: V4Storage, rows: Tensor, _same: Tensor) -> None:
        def repacked(packed: Tensor, part: int) -> Tensor:
            return storage.pack(held.unpack(packed.to(rows.device), part, rows.dtype), part)

        cache_layer.keys = repacked(cache_layer.keys, WINDOW)
        # A static layer updates both tensors in place, so they must not share their memory.
        cache_layer.values = storage.as_values(cache_layer.keys).clone()
        if _STREAM in _streams(cache_layer):
            cache_layer.compressed_states[_STREAM] = repacked(cache_layer.compressed_states[_STREAM], COMPRESSED)
        # A static layer that may be cropped also keeps the rows that have left its window.
        if getattr(cache_layer, "keys_history", None):
            cache_layer.keys_history = [repacked(keys, WINDOW) for keys in cache_layer.keys_history]
            cache_layer.values_history = [storage.as_values(keys) for keys in cache_layer.keys_history]

    def _held_tensors(self, cache_layer: Any) -> tuple[Tensor, ...]:
        return cache_layer.keys, *_streams(cache_layer).values()

    def _discard(self, cache_layer: Any) -> None:
        super()._discard(cache_layer)
        _streams(cache_layer).pop(_STREAM, None)

    def _is_verbatim(self, layer_class: Any) -> bool:
        if self._layer.compressor is None:
            return super()._is_verbatim(layer_class)
        updates = ("update", "update_compressed_states")
        return _inherits(type(self._cache), cache_utils.Cache, updates) and (
            _inherits(layer_class, cache_utils.DynamicSlidingWindowCompressedLayer, updates)
            or _inherits(layer_class, cache_utils.StaticSlidingWindowCompressedLayer, updates)
        )


def _streams(cache_layer: Any) -> dict[str, Tensor]:
    """A layer with only a window has none."""
    return getattr(cache_layer, "compressed_states", {})


def _inherits(kind: Any, stock: Any, methods: tuple[str, ...]) -> bool:
    return all(getattr(kind, name, None) is getattr(stock, name) for name in methods)


def _is_plain(compressor: Any) -> bool:
    modules = [module for module in (compressor, compressor.indexer) if module is not None]
    return all(is_stock(type(module).forward) and not is_hooked(module) for module in modules)
