"""A case of the indexer: our calls, PyTorch's on dequantized keys, and their errors."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import latentkv as lkv
from latentkv.bench.clock import Call
from latentkv.bench.inputs import Inputs, causal_mask


def _scores(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[requests, q_len, length], of keys [requests, length, width]."""
    products: torch.Tensor = (q.flatten(1, 2) @ keys.mT).relu_().unflatten(1, q.shape[1:3])
    return (weights[:, :, None] @ products)[:, :, 0]


class IndexCall:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._case = inputs, inputs.case
        self._q = inputs.q.to(torch.float8_e4m3fn)
        self._weights = inputs.q[..., 0].float()
        self._pages: dict[str, Any] = {"block_table": inputs.block_table, "seq_lens": inputs.seq_lens}

    def ours(self) -> list[Call]:
        """A call for each copy of the keys. They give scores, or with the case's `topk` slots."""
        case, operands = self._case, (self._q, self._weights)
        if case.topk is None:
            out = self._weights.new_empty(case.batch, case.q_len, max(case.lengths))
            return [partial(lkv.index_scores, *operands, keys, out=out, **self._pages) for keys in self._inputs.caches]
        chosen, counts = lkv.select(*operands, self._inputs.caches[0], case.topk, **self._pages)

        def select(keys: lkv.Cache) -> torch.Tensor:
            lkv.select(*operands, keys, chosen.shape[-1], out=chosen, counts=counts, **self._pages)
            return torch.as_tensor(chosen)

        return [partial(select, keys) for keys in self._inputs.caches]

    def pytorch_variants(self) -> Iterator[tuple[str, Call]]:
        """Scores of contiguous keys that were dequantized ahead, for requests of one length."""
        case = self._case
        if case.topk is not None or len(set(case.lengths)) > 1:
            return
        for dtype in (torch.bfloat16, torch.float32):
            keys = torch.stack([self._inputs.values(self._inputs.slots(i)).to(dtype) for i in range(case.batch)])
            yield f"matmul in {dtype}", partial(_scores, self._q.to(dtype), self._weights.to(dtype), keys)

    def error(self, result: Any) -> float:
        """The worst relative L2 error of some requests' scores, or of their chosen keys' scores against the best."""
        errors = []
        for request in self._inputs.checked_requests():
            slots = self._inputs.slots(request)
            hidden = causal_mask(self._case.q_len, len(slots), slots.device)
            operands = (self._q[request].float(), self._weights[request], self._inputs.values(slots))
            want = _scores(*(operand[None].double() for operand in operands))[0]
            if self._case.topk is None:
                got, want = result[request, :, : len(slots)].masked_fill(hidden, 0), want.masked_fill(hidden, 0)
            else:
                is_chosen = torch.stack([torch.isin(slots, listed) for listed in result[request]])
                got, want = (self._best(want.masked_fill(left_out, -math.inf)) for left_out in (~is_chosen, hidden))
            errors.append((got - want).norm() / want.norm().clamp(min=1e-100))
        return float(torch.stack(errors).max().nan_to_num(math.inf))

    def _best(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.sort(descending=True).values[:, : self._case.topk].nan_to_num(neginf=0)
