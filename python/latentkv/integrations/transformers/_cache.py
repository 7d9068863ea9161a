"""Writes a layer's rows into a transformers cache, in the layer's format.

Each layer of the cache gets the attribute `latentkv`: the `Storage` of its rows. So fp8 scales go where the rows go,
through copies and pickles, and outlast changes to the model.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from latentkv.integrations.transformers._autograd import is_differentiated
from latentkv.integrations.transformers._scales import host_can_wait
from latentkv.integrations.transformers._storage import FP8_LARGEST, Storage

# These return the rows that they were given. Any other `update` may compute with them, which would ruin our bytes.
_VERBATIM_UPDATES = tuple(
    getattr(cache_utils, name).update
    for name in ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
)


class History(NamedTuple):
    """What the transformers cache holds for a layer, on its way from `update` to the attention function."""

    keys: Tensor
    values: Tensor
    storage: Storage


class PackingCache:
    """Stands for the caller's cache during one attention layer's `forward`."""

    def __init__(self, cache: Any, layer: Any) -> None:
        self._cache, self._layer = cache, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, latent: Tensor, rope: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[History, None]:
        cache, storage = self._cache, self._layer.latentkv.storage
        cache_layer = cache.layers[layer_idx] if layer_idx < len(cache.layers) else None
        layer_class = cache.layer_class_to_replicate if cache_layer is None else type(cache_layer)
        is_verbatim = type(cache).update is cache_utils.Cache.update and layer_class.update in _VERBATIM_UPDATES
        if is_verbatim:
            storage = self._prepare(cache_layer, latent, rope)
        elif storage.is_bytes:
            raise NotImplementedError(
                f"past_key_values is a {type(cache).__name__} of {layer_class.__name__}, whose own update may change "
                f"the rows; with format {storage.format!r} it must be a DynamicCache or a StaticCache"
            )
        # Autocast would have `cat` refuse rows in the 16-bit dtype that is not its own.
        device = latent.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            keys, values = cache.update(*storage.pack(latent, rope), layer_idx, *args, **kwargs)
        if is_verbatim:
            cache.layers[layer_idx].latentkv = storage
        return History(keys, values, storage), None

    def _prepare(self, cache_layer: Any, latent: Tensor, rope: Tensor) -> Storage:
        """Chooses the storage of this step's rows, and brings the earlier rows into it."""
        switch = self._layer.latentkv
        held = self._held_storage(cache_layer)
        # Rounding has no gradient, so the rows stay as they are while one may be asked for. A later layer may be the
        # only trainable one, which can't be seen from here, so a prompt needs no more reason than grad mode.
        inputs = (latent, rope) if held is None else (latent, rope, cache_layer.keys, cache_layer.values)
        if (held is None and torch.is_grad_enabled()) or is_differentiated(inputs, self._layer):
            storage: Storage = switch.unrounded
        elif held is not None and held.format == switch.storage.format:
            storage = held
        else:
            storage = switch.new_storage(self._layer)

        if held is None:
            if cache_layer is not None and not _can_reuse(cache_layer, storage):
                cache_layer.is_initialized = False
        elif held.format != storage.format:
            if self._cache.offloading:
                torch.accelerator.synchronize(latent.device)  # the rows may be on their way to or from the host
            rows = (cache_layer.keys.to(latent.device), cache_layer.values.to(latent.device))
            latents, ropes = held.unpack(*rows, torch.promote_types(latent.dtype, rope.dtype))
            cache_layer.keys, cache_layer.values = storage.pack(latents.to(latent.dtype), ropes.to(rope.dtype))
            cache_layer.latentkv = storage
        return storage

    def _held_storage(self, cache_layer: Any) -> Storage | None:
        """How to read the rows that the cache has for this layer, or None if it has none."""
        if cache_layer is None or cache_layer.keys is None or not cache_layer.keys.numel():
            return None
        keys, values, switch = cache_layer.keys, cache_layer.values, self._layer.latentkv
        wanted: Storage = switch.storage
        noted: Storage | None = getattr(cache_layer, "latentkv", None)
        if wanted.format not in FP8_LARGEST and wanted.fits(keys, values):
            return wanted
        # A static cache that was reset keeps its tensors, and must not keep their format or scales with them.
        if noted is not None and noted.format == wanted.format and wanted.fits(keys, values):
            is_stale = switch.has_moved_on_from(noted) and host_can_wait(keys.device)
            return None if is_stale and not cache_layer.get_seq_length() else noted
        unrounded: Storage = switch.unrounded
        if unrounded.fits(keys, values) and (keys.requires_grad or (noted is not None and noted.format is None)):
            return unrounded
        if not cache_layer.get_seq_length():
            return None
        if wanted.fits(keys, values):
            raise ValueError(
                "past_key_values holds fp8 rows without their scales; it must be the cache object that the model "
                "filled, or a copy of the whole object, not one rebuilt from its tensors"
            )
        raise ValueError(
            f"past_key_values holds rows of {keys.shape[-1]} {keys.dtype}; it must be new, or have been filled in the "
            f"model's present format, {wanted.format or 'its own dtype'}"
        )


def _can_reuse(cache_layer: Any, storage: Storage) -> bool:
    """Whether an empty cache layer's tensors suit `storage`. A captured graph may depend on their staying in place."""
    keys = cache_layer.keys
    return keys is not None and keys.ndim == 4 and storage.fits(keys, cache_layer.values)
