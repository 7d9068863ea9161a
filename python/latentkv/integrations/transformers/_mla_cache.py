"""Writes an MLA layer's rows into a transformers cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentkv.integrations.transformers._cache import PackingCache
from latentkv.integrations.transformers._storage import MlaStorage


class History(NamedTuple):
    """What the transformers cache holds for a layer, on its way from `update` to the attention function."""

    keys: Tensor
    values: Tensor
    storage: MlaStorage

    @property
    def shape(self) -> torch.Size:
        """A sparse layer reads the number of cached tokens from what it takes for its keys."""
        return self.keys.shape


class MlaCache(PackingCache):
    def update(self, latent: Tensor, rope: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[History, None]:
        return History(*self._update(latent, rope, layer_idx, *args, **kwargs)), None

    def _pack(self, storage: MlaStorage, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return storage.pack(latent, rope)

    def _repack(self, cache_layer: Any, held: MlaStorage, storage: MlaStorage, latent: Tensor, rope: Tensor) -> None:
        rows = (cache_layer.keys.to(latent.device), cache_layer.values.to(latent.device))
        latents, ropes = held.unpack(*rows, torch.promote_types(latent.dtype, rope.dtype))
        cache_layer.keys, cache_layer.values = storage.pack(latents.to(latent.dtype), ropes.to(rope.dtype))
