"""A sparse model's indexer. The projections stay SGLang's; latentkv stores the keys, scores them and selects.

SGLang also turns queries and keys by a Hadamard matrix, which changes no score, before it rounds both to fp8. Here the
query keeps its 16 bits and nothing is turned.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import latentkv as lkv


class LatentKVIndexer(Indexer):  # type: ignore[misc]
    key_cache: lkv.Cache

    @classmethod
    def take_over(cls, indexer: Any, key_cache: lkv.Cache) -> None:
        """The model is built before any back end. The module stays in place, so its weights keep their names."""
        indexer.__class__, indexer.key_cache = cls, key_cache

    def forward(
        self,
        x: Tensor,
        q_lora: Tensor,
        positions: Tensor,
        forward_batch: Any,
        layer_id: int,
        return_indices: bool = True,
    ) -> Tensor:
        if forward_batch.forward_mode.is_idle():  # under data parallelism, a rank with only padding
            return torch.full((len(x), self.index_topk), -1, dtype=torch.int32, device=x.device)
        q = self.wq_b(q_lora)[0].view(len(x), self.n_heads, self.head_dim)
        key, weights = self._key_and_weights(x)
        self._rotate_in_place(positions, q, key)
        lkv.append(self.key_cache, key, forward_batch.out_cache_loc)
        # SGLang's scales of the weights are positive constants, which change no choice.
        chosen: Tensor = get_attn_backend().select(q, weights.float(), self.key_cache, self.index_topk)
        return chosen

    def forward_k_only(self, *, x: Tensor, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
        """SGLang calls this for the tokens of a long prompt that the draft model never attends from."""
        key, _ = self._key_and_weights(x)
        self._rotate_in_place(positions, torch.empty_like(key)[:, None], key)
        lkv.append(self.key_cache, key, forward_batch.out_cache_loc)

    def _key_and_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.use_dsa_indexer_fusion:
            key, weights = self.wk_weights_proj(x)[0].split([self.head_dim, self.n_heads], -1)
        else:
            key, weights = self.wk(x)[0], self.weights_proj(x)[0]
        return self.k_norm(key), weights

    def _rotate_in_place(self, positions: Tensor, q: Tensor, key: Tensor) -> None:
        parts = q[..., : self.rope_head_dim], key[:, None, : self.rope_head_dim]
        for part, rotated in zip(parts, self.rotary_emb(positions, *parts), strict=True):
            part.copy_(rotated.view_as(part))  # free on a GPU, where SGLang's kernel works in place
