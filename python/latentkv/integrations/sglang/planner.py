"""Turns a batch into the index arrays of `decode`, once for all layers. No length is ever read on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.kvcache.kv_read_table import build_kv_read_table
from torch import Tensor


class Plan(NamedTuple):
    """One forward pass's arguments to `decode`."""

    block_table: Tensor
    seq_lens: Tensor
    qo_indptr: Tensor
    max_q_len: int


class _Buffers(NamedTuple):
    block_table: Tensor
    seq_lens: Tensor  # [passes, requests]
    qo_indptr: Tensor
    max_q_len: int


class Planner:
    """Plans one or more forward passes over a batch, which share a block table.

    `ahead` gives, for each pass, how many more tokens a request has in the cache than the batch's `seq_lens` say.
    """

    def __init__(self, runner: Any, passes: int = 1) -> None:
        pool = runner.token_to_kv_pool
        self._passes, self._page_size = passes, pool.page_size
        self._req_to_token = runner.req_to_token_pool.req_to_token
        self._device = self._req_to_token.device
        # SGLang's table builder also maps virtual pages to physical ones, which in the pools that we take are the same.
        self._physical_pages = torch.arange(len(pool.kv_buffer[0]) // pool.page_size + 1, device=self._device)
        self._graph_buffers: _Buffers

    def allocate_for_graphs(self, requests: int, q_len: int) -> None:
        self._graph_buffers = self._allocate(requests, self._uniform_indptr(requests, q_len), q_len)

    @property
    def graph_q_len(self) -> int:
        return self._graph_buffers.max_q_len

    def for_graph(self, batch: Any, ahead: Sequence[int]) -> list[Plan]:
        """Rewrites the buffers that every graph reads."""
        return self._fill(self._graph_buffers, batch, ahead)

    def uniform(self, batch: Any, q_len: int, ahead: Sequence[int]) -> list[Plan]:
        indptr = self._uniform_indptr(batch.batch_size, q_len)
        return self._fill(self._allocate(batch.batch_size, indptr, q_len), batch, ahead)

    def prefill(self, batch: Any) -> list[Plan]:
        indptr = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        longest = max([1, *batch.extend_seq_lens_cpu])
        return self._fill(self._allocate(batch.batch_size, indptr, longest), batch, [0])

    def _uniform_indptr(self, requests: int, q_len: int) -> Tensor:
        # With an indptr, the query may have more tokens than the batch, as when data parallelism pads it afterwards.
        return torch.arange(0, (requests + 1) * q_len, q_len, dtype=torch.int32, device=self._device)

    def _allocate(self, requests: int, qo_indptr: Tensor, max_q_len: int) -> _Buffers:
        pages = -(-self._req_to_token.shape[1] // self._page_size)
        block_table = torch.empty(requests, pages, dtype=torch.int32, device=self._device)
        return _Buffers(block_table, block_table.new_empty(self._passes, requests), qo_indptr, max_q_len)

    def _fill(self, buffers: _Buffers, batch: Any, ahead: Sequence[int]) -> list[Plan]:
        requests = batch.batch_size  # a replay's tensors may be longer
        block_table, indptr = buffers.block_table[:requests], buffers.qo_indptr[: requests + 1]
        plans = [
            Plan(
                block_table, torch.add(batch.seq_lens[:requests], tokens, out=out[:requests]), indptr, buffers.max_q_len
            )
            for tokens, out in zip(ahead, buffers.seq_lens, strict=True)
        ]
        # It writes only the entries that the requests use, so its time doesn't grow with the context limit.
        build_kv_read_table(
            req_to_token=self._req_to_token,
            req_pool_indices=batch.req_pool_indices[:requests],
            seq_lens=plans[-1].seq_lens,
            v2p=self._physical_pages,
            page_size=self._page_size,
            max_pages=block_table.shape[1],
            out=block_table,
        )
        return plans
