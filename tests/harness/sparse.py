"""A case for sparse_decode."""

import numpy as np
import torch

from harness import reference
from harness.cases import Case

TOKENS_AT_A_TIME = 32


class SparseCase(Case):
    """Each query token picks `topk` of its request's tokens at random. A share `holes` of its picks are negative."""

    function = "sparse_decode"

    def __init__(self, spec, device, topk, holes=0.2, **given):
        super().__init__(spec, device, **given)
        random = np.random.default_rng(spec.seed)
        lengths = np.array(spec.lengths, np.int64)[self.owners, None]
        longest = max(topk, *spec.lengths, 0)
        keys = random.random((len(lengths), longest)) + (np.arange(longest) >= lengths)
        positions = random.permuted(keys.argsort(1)[:, :topk], axis=1)
        live = (positions < lengths) & (random.random(positions.shape) >= holes)
        slots = np.resize(np.array([-1, -1, -5, -(2 ** (spec.index_bits - 1))]), positions.shape)
        slots[live] = self.slots.cpu().numpy()[(self.starts[self.owners, None] + positions)[live]]
        for name in ("block_table", "seq_lens", "kv_indptr", "kv_indices"):
            self.arguments.pop(name, None)
        self.arguments["indices"] = self.indices(slots.reshape(*self.shape[:-1], topk))

    def expected(self):
        spec = self.spec
        slots, parts = self.arguments["indices"].flatten(0, -2).long(), []
        for q, picks in zip(self.q_values.split(TOKENS_AT_A_TIME), slots.split(TOKENS_AT_A_TIME), strict=True):
            live = (picks >= 0) & (picks < self.pool.pages * spec.page_size)
            rows = self.pool.unscaled_at((picks * live).flatten()).view(*picks.shape, spec.width)
            rows = rows.masked_fill(~live[..., None], 0)
            parts.append(self._attend(q[:, None], rows, live[:, None]))
        return reference.Expected(*(torch.cat(pieces)[:, 0] for pieces in zip(*parts, strict=True)))
