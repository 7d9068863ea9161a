"""Chooses the storage in which a step's rows go into a transformers cache.

Each layer of the cache gets the attribute `latentkv`: the `Storage` of its rows. So fp8 scales go where the rows go,
through copies and pickles, and outlast changes to the model.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from latentkv.integrations.transformers._autograd import is_differentiated
from latentkv.integrations.transformers._formats import FP8_LARGEST
from latentkv.integrations.transformers._index_keys import check_held_keys, pack_keys
from latentkv.integrations.transformers._scales import host_can_wait
from latentkv.integrations.transformers._stock import is_stock
from latentkv.integrations.transformers._storage import Storage

# These return the rows that they were given. Any other `update` may compute with them, which would ruin our bytes.
_VERBATIM_UPDATES = tuple(
    getattr(cache_utils, name).update
    for name in ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
)


class PackingCache:
    """Stands for the caller's cache during one attention layer's `forward`. A subclass knows that layer's rows."""

    def __init__(self, cache: Any, layer: Any) -> None:
        self._cache, self._layer = cache, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update_compressed_states(self, rows: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Caches an indexer's keys."""
        if (index_format := self._layer.latentkv.index_format) is not None:
            layer_class = type(self._cache.layers[layer_idx])
            if not all(is_stock(kind.update_compressed_states) for kind in (type(self._cache), layer_class)):
                raise NotImplementedError(
                    f"past_key_values is a {type(self._cache).__name__} of {layer_class.__name__}, whose own update "
                    f"may change the keys; with index_format {index_format!r} it must be a DynamicCache or a "
                    "StaticCache"
                )
            rows = pack_keys(rows, index_format)
        return self._cache.update_compressed_states(rows, layer_idx, *args, **kwargs)

    def _pack(self, storage: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _repack(self, cache_layer: Any, held: Any, storage: Any, keys: Tensor, values: Tensor) -> None:
        """Brings the layer's rows from `held` into `storage`, on the device and in the dtypes of this step's rows."""
        raise NotImplementedError

    def _held_tensors(self, cache_layer: Any) -> tuple[Tensor, ...]:
        return cache_layer.keys, cache_layer.values

    def _discard(self, cache_layer: Any) -> None:
        """Makes an empty layer allocate its tensors anew."""
        cache_layer.is_initialized = False

    def _is_verbatim(self, layer_class: Any) -> bool:
        return type(self._cache).update is cache_utils.Cache.update and layer_class.update in _VERBATIM_UPDATES

    def _update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """Takes the arguments of a cache's `update`. Returns that call's result, and the storage that it is in."""
        cache, storage = self._cache, self._layer.latentkv.storage
        cache_layer = cache.layers[layer_idx] if layer_idx < len(cache.layers) else None
        layer_class = cache.layer_class_to_replicate if cache_layer is None else type(cache_layer)
        check_held_keys(cache_layer, self._layer.latentkv.index_format)
        is_verbatim = self._is_verbatim(layer_class)
        if is_verbatim:
            storage = self._prepare(cache_layer, keys, values)
        elif storage.is_bytes:
            raise NotImplementedError(
                f"past_key_values is a {type(cache).__name__} of {layer_class.__name__}, whose own update may change "
                f"the rows; with format {storage.format!r} it must be a DynamicCache or a StaticCache"
            )
        # Autocast would have `cat` refuse rows in the 16-bit dtype that is not its own.
        device = keys.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            keys, values = cache.update(*self._pack(storage, keys, values), layer_idx, *args, **kwargs)
        if is_verbatim:
            cache.layers[layer_idx].latentkv = storage
        return keys, values, storage

    def _prepare(self, cache_layer: Any, keys: Tensor, values: Tensor) -> Storage:
        """Chooses the storage of this step's rows, and brings the earlier rows into it."""
        switch = self._layer.latentkv
        held = self._held_storage(cache_layer)
        # Rounding has no gradient, so the rows stay as they are while one may be asked for. A later layer may be the
        # only trainable one, which can't be seen from here, so a prompt needs no more reason than grad mode.
        inputs = (keys, values) if held is None else (keys, values, *self._held_tensors(cache_layer))
        if (held is None and torch.is_grad_enabled()) or is_differentiated(inputs, self._layer):
            storage: Storage = switch.unrounded
        elif held is not None and held.format == switch.storage.format:
            storage = held
        else:
            storage = switch.new_storage(self._layer)

        if held is None:
            if cache_layer is not None and not _can_reuse(cache_layer, storage):
                self._discard(cache_layer)
        elif held.format != storage.format:
            if self._cache.offloading:
                torch.accelerator.synchronize(keys.device)  # the rows may be on their way to or from the host
            self._repack(cache_layer, held, storage, keys, values)
            cache_layer.latentkv = storage
        return storage

    def _held_storage(self, cache_layer: Any) -> Storage | None:
        """How to read the rows that the cache has for this layer, or None if it has none."""
        if cache_layer is None or cache_layer.keys is None or not cache_layer.keys.numel():
            return None
        keys, values, switch = cache_layer.keys, cache_layer.values, self._layer.latentkv
        wanted: Storage = switch.storage
        noted: Storage | None = getattr(cache_layer, "latentkv", None)
        # Two formats can have rows of the same size, so the note counts for more than the shapes.
        other_format = noted.format if noted is not None and noted.is_bytes and noted.format != wanted.format else None
        fits = wanted.fits(keys, values) and not (wanted.is_bytes and other_format)
        if fits and wanted.format not in FP8_LARGEST:
            return wanted
        # A static cache that was reset keeps its tensors, and must not keep their format or scales with them.
        if fits and noted is not None and noted.format == wanted.format:
            is_stale = switch.has_moved_on_from(noted) and host_can_wait(keys.device)
            return None if is_stale and not cache_layer.get_seq_length() else noted
        unrounded: Storage = switch.unrounded
        if unrounded.fits(keys, values) and (keys.requires_grad or (noted is not None and noted.format is None)):
            return unrounded
        if not cache_layer.get_seq_length():
            return None
        if fits:
            raise ValueError(
                "past_key_values holds fp8 rows without their scales; it must be the cache object that the model "
                "filled, or a copy of the whole object, not one rebuilt from its tensors"
            )
        rows = f"{keys.shape[-1]} {keys.dtype}" + (f", in {other_format}" if other_format else "")
        raise ValueError(
            f"past_key_values holds rows of {rows}; it must be new, or have been filled in the model's present "
            f"format, {wanted.format or 'its own dtype'}"
        )


def _can_reuse(cache_layer: Any, storage: Storage) -> bool:
    """Whether an empty cache layer's tensors suit `storage`. A captured graph may depend on their staying in place."""
    keys = cache_layer.keys
    return keys is not None and keys.ndim == 4 and storage.fits(keys, cache_layer.values)
