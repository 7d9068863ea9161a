"""A case for the indexer."""

import numpy as np
import torch

import latentkv as lkv
from harness.cases import Case
from harness.memory import Guarded, filled_workspace

BOUND = 2e-3


class IndexCase(Case):
    """The keys, queries and addressing of a decode case, with a weight of either sign for each head."""

    def __init__(self, spec, device, **given):
        super().__init__(spec, device, **given)
        self.q_values /= self.arguments.pop("q_scale", 1)
        del self.arguments["sm_scale"]
        self.weights = torch.randn(self.shape, generator=torch.Generator().manual_seed(spec.seed)).to(device)

    def expected_scores(self):
        """Float64, for each query token over the keys that it sees."""
        keys = [self.pool.values_at(self.slots_of(request)).double() for request in range(len(self.lengths))]
        keys.append(torch.empty(0, 128, dtype=torch.float64, device=self.device))
        tokens = zip(self.q_values, self.weights.flatten(0, -2).double(), self.owners, self.limits(), strict=True)
        return [weights @ (q @ keys[owner][:seen].T).relu() for q, weights, owner, seen in tokens]

    def scores(self, **changes):
        """[tokens, the longest request and a few more], poisoned where nothing was written."""
        out = Guarded(self.shape[:-1], max(self.lengths, default=0) + 3, torch.float32, self.device, "wide")
        lkv.index_scores(self.q, self.weights, self.pool.cache, out=out.tensor, **self.arguments | changes)
        assert not out.stray_writes()
        return out.tensor.flatten(0, -2)

    def select(self, topk, **changes):
        """Lists [tokens, topk] and counts [tokens]."""
        operands = (self.q, self.weights, self.pool.cache, topk)
        workspace = filled_workspace(lkv.index_workspace_size(*operands, **self.arguments), self.device)
        out = Guarded(self.shape[:-1], topk, torch.int32, self.device, "wide")
        out.tensor.fill_(-9)
        _, counts = lkv.select(*operands, out=out.tensor, workspace=workspace, **self.arguments | changes)
        assert not out.stray_writes()
        return out.tensor.flatten(0, -2), counts.flatten()

    def check_scores(self, scores, ignore=()):
        for token, (got, want) in enumerate(zip(scores, self.expected_scores(), strict=True)):
            if self.owners[token] not in ignore:
                assert (got[: len(want)] - want).norm() <= BOUND * want.norm(), (token, self.spec)
                assert (got[len(want) :].view(torch.int32) == -1).all(), f"token {token} wrote past what it sees"

    def check_selection(self, scores, chosen, counts, positions=False, ignore=()):
        """Against a stable sort of the library's own scores, which puts NaN last."""
        for token, (owner, seen) in enumerate(zip(self.owners, self.limits(), strict=True)):
            if owner in ignore:
                continue
            best = np.sort(np.argsort(-scores[token, :seen].cpu().numpy(), kind="stable")[: chosen.shape[1]])
            listed = best if positions or not seen else self.slots_of(owner).cpu().numpy()[best]
            assert chosen[token].tolist() == [*listed, *[-1] * (chosen.shape[1] - len(best))], (token, self.spec)
            assert counts[token] == len(best)

    def verify(self, topk=50, positions=False):
        scores = self.scores()
        self.check_scores(scores)
        self.check_selection(scores, *self.select(topk, positions=positions), positions)
