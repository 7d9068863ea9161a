"""Cases for sparse_decode."""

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

    def cut_lists(self):
        """Gives each list a length, some 0 and some full, and fills the rest with slots that must not be used."""
        indices = self.arguments["indices"]
        topk, random = indices.shape[-1], np.random.default_rng(self.spec.seed + 1)
        lengths = self.indices((random.uniform(-0.25, 1.25, indices.shape[:-1]).clip(0, 1) * topk).round())
        indices.masked_fill_(torch.arange(topk, device=self.device) >= lengths[..., None], 2**31 - 1)
        self.arguments["lengths"] = lengths
        return self

    def picked(self, tokens):
        """The rows that a slice of the query tokens lists, without fp8's scale, and which of them count."""
        picks = self.arguments["indices"].flatten(0, -2).long()[tokens]
        live = (picks >= 0) & (picks < self.pool.pages * self.spec.page_size)
        if "lengths" in self.arguments:
            live &= torch.arange(picks.shape[1], device=self.device) < self.arguments["lengths"].flatten()[tokens, None]
        rows = self.pool.unscaled_at((picks * live).flatten()).view(*picks.shape, self.spec.width)
        return rows.masked_fill(~live[..., None], 0), live

    def expected(self):
        parts = []
        for first in range(0, max(len(self.q_values), 1), TOKENS_AT_A_TIME):
            tokens = slice(first, first + TOKENS_AT_A_TIME)
            rows, live = self.picked(tokens)
            parts.append(self._attend(self.q_values[tokens, None], rows, live[:, None]))
        return reference.Expected(*(torch.cat(pieces)[:, 0] for pieces in zip(*parts, strict=True)))


class TwoCacheCase(SparseCase):
    """`second` gives the other cache and its lists. Its own queries are not used."""

    def __init__(self, spec, device, topk, second, holes=0.2):
        super().__init__(spec, device, topk, holes)
        self.second, lists = second, second.arguments
        self.arguments["extra"] = (
            second.pool.cache,
            *(lists[name] for name in ("indices", "lengths") if name in lists),
        )

    def picked(self, tokens):
        (rows, live), (other_rows, other_live) = super().picked(tokens), self.second.picked(tokens)
        other_rows = other_rows.double() * (self.second.pool.scale / self.pool.scale)
        return torch.cat([rows.double(), other_rows], 1), torch.cat([live, other_live], 1)
