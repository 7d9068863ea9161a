"""A case's tensors, our calls on them, and float64 attention to check those against."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import latentkv as lkv
from latentkv.bench.caches import Pattern, equal_caches
from latentkv.bench.cases import WINDOW, Case
from latentkv.bench.clock import Call
from latentkv.verify.arrays import query_dtype

_CHECKED_TOKENS = 8  # of a request's query tokens
_QUERY_DTYPES = {"fp8": torch.float8_e4m3fn, "fp16": torch.float16}


class PagedRows:
    """`copies` equal caches in distinct memory, with one table for them all.

    With `one_page`, every entry of the table names the same page: enough for a figure that depends on shapes alone.
    """

    def __init__(self, case: Case, device: torch.device, copies: int, one_page: bool = False) -> None:
        self.case, self.device = case, device
        self._generator = torch.Generator(device).manual_seed(1)
        self._pattern = Pattern.of(case, device)
        self.seq_lens = torch.tensor(case.lengths, dtype=torch.int64 if case.int64 else torch.int32, device=device)

        counts = case.page_counts
        entries = max(*counts, case.table_tokens // case.page_size)
        self.block_table = self.seq_lens.new_zeros(case.batch, entries)
        self.used_entries = torch.arange(entries, device=device) * case.page_size < self.seq_lens[:, None]
        if not one_page:
            self.block_table[self.used_entries] = self.shuffled(sum(counts)).to(self.block_table)
        self.caches = equal_caches(case, self._pattern, 1 if one_page else sum(counts), copies)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, generator=self._generator)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, device=self.device, generator=self._generator)

    def table_slots(self, requests: int | slice = slice(None)) -> torch.Tensor:
        """The slots of some rows of the table, to its full width."""
        offsets = torch.arange(self.case.page_size, device=self.device)
        return (self.block_table[requests, :, None].long() * self.case.page_size + offsets).flatten(-2)

    def slots(self, request: int) -> torch.Tensor:
        return self.table_slots(request)[: self.case.lengths[request]]

    def values(self, slots: torch.Tensor) -> torch.Tensor:
        return self._pattern.values(slots)

    def checked_requests(self) -> set[int]:
        """The first, middle, last and longest, and the one with the most query tokens."""
        case = self.case
        largest = (sizes.index(max(sizes)) for sizes in (case.lengths, case.query_lengths))
        return {0, case.batch // 2, case.batch - 1, *largest}


class Inputs(PagedRows):
    """Those caches, and one query to attend them with."""

    def __init__(self, case: Case, device: torch.device, copies: int, one_page: bool = False) -> None:
        super().__init__(case, device, copies, one_page)
        self._q_starts = [0, *itertools.accumulate(case.query_lengths)]
        tokens = (case.batch, case.q_len) if case.q_lens is None else (self._q_starts[-1] + case.q_padding,)
        dtype = _QUERY_DTYPES[case.query] if case.query else getattr(torch, query_dtype(case.format).__name__)
        self.q = self.normal(*tokens, case.heads, case.width).mul_(self._pattern.query_factors).to(dtype)
        out_dtype = torch.bfloat16 if case.query == "fp8" else dtype
        self.out = self.q.new_full((*tokens, case.heads, case.latent_dim), math.nan, dtype=out_dtype)
        self.indices = None if case.topk is None else self._pick_slots(case.topk)
        self.window = self.window_slots = self.sink = None
        if case.window_format is not None:
            self.window = PagedRows(
                replace(case, lengths=(WINDOW,) * case.batch, format=case.window_format), device, copies
            )
            self.window_slots = self.window.table_slots()[:, None, :WINDOW].repeat(1, case.q_len, 1).int()
            self.sink = self.normal(case.heads) + math.log(WINDOW)  # large enough to show in the output

    def arguments(self) -> list[dict[str, Any]]:
        """For each copy, what goes to `explain`, and to `decode` or `sparse_decode`."""
        case = self.case
        shared = {"q": self.q, "out": self.out, "sm_scale": case.sm_scale, "batch_invariant": case.batch_invariant}
        if case.query == "fp8":
            shared["q_scale"] = 1.0
        if self.window is not None:
            shared |= {"indices": self.window_slots, "sink": self.sink}
            pairs = zip(self.window.caches, self.caches, strict=True)
            return [shared | {"cache": recent, "extra": (cache, self.indices)} for recent, cache in pairs]
        if self.indices is not None:
            shared["indices"] = self.indices
        else:
            shared |= {"block_table": self.block_table, "seq_lens": self.seq_lens, "causal": case.causal}
        if case.q_lens is not None:
            shared["qo_indptr"] = self.seq_lens.new_tensor(self._q_starts)
            shared["max_q_len"] = max(case.q_lens) if case.gives_max_q_len else None
        return [shared | {"cache": cache} for cache in self.caches]

    def calls(self) -> list[Call]:
        decode = lkv.decode if self.indices is None else lkv.sparse_decode
        return [partial(decode, each.pop("q"), each.pop("cache"), **each) for each in self.arguments()]

    def error(self, out: torch.Tensor) -> float:
        """The worst relative L2 error of the checked requests; infinite for a NaN anywhere."""
        out = out.reshape(-1, *self.out.shape[-2:])
        errors = []
        for request in self.checked_requests():
            count = self.case.query_lengths[request]
            tokens = torch.linspace(0, count - 1, min(count, _CHECKED_TOKENS), device=self.device).round().long()
            errors.append(relative_error(out[self._q_starts[request] + tokens], self._reference(request, tokens)))
        return float(torch.stack(errors).max()) if out.isfinite().all() else math.inf

    def _pick_slots(self, topk: int) -> torch.Tensor:
        """Each query token's own random choice among its request's slots; -1 where the request is too short."""
        slots = self.table_slots()
        slots.masked_fill_(torch.arange(slots.shape[1], device=self.device) >= self.seq_lens[:, None], -1)
        slots = torch.nn.functional.pad(slots, (0, max(0, topk - slots.shape[1])), value=-1)
        slots = slots[:, None].expand(-1, self.case.q_len, -1)
        order = self.normal(*slots.shape).masked_fill_(slots < 0, math.inf).argsort()
        return slots.gather(2, order[..., :topk]).int()

    def _reference(self, request: int, tokens: torch.Tensor) -> torch.Tensor:
        case = self.case
        count = case.query_lengths[request]
        if self.indices is None:
            kv = self.values(self.slots(request))[None]
            hidden = causal_mask(count, case.lengths[request], self.device)[tokens] & case.causal
        else:
            slots = self.indices[request, tokens].long()
            kv, hidden = self.values(slots), slots < 0
        if self.window is not None:
            kv = torch.cat([kv, self.window.values(self.window.slots(request)).expand(len(tokens), -1, -1)], dim=1)
            hidden = torch.nn.functional.pad(hidden, (0, WINDOW))
        q = self.q.flatten(0, -3).narrow(0, self._q_starts[request], count).float()[tokens]
        kv = kv.double().squeeze(0)  # so that a dense request's rows aren't copied for each token
        scores = (q.double() @ kv.mT * case.sm_scale).masked_fill(hidden[:, None], -math.inf)
        lse = scores.logsumexp(-1) if self.sink is None else scores.logsumexp(-1).logaddexp(self.sink.double())
        return (scores - lse[..., None]).exp().nan_to_num(0.0) @ kv[..., : case.latent_dim]


def relative_error(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    error: torch.Tensor = (got.double() - want).norm() / want.double().norm().clamp(min=1e-100)
    return error


def causal_mask(q_len: int, length: int, device: torch.device) -> torch.Tensor:
    """[q_len, length]: true where a query token does not see a row."""
    return torch.arange(length, device=device) > torch.arange(length - q_len, length, device=device)[:, None]
