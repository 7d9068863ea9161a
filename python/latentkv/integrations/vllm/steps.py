"""Divides the requests of a step into calls."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.attention.backend import max_decode_query_len


class Group(NamedTuple):
    """Neighbouring requests of a step that one call serves, and so with one kernel."""

    requests: slice
    tokens: slice
    # Counted from the group's first token. None where every request has `max_query_len`, which takes a faster path.
    query_start_loc: Tensor | None
    max_query_len: int

    def rows_of(self, per_token: Tensor) -> Tensor:
        """The group's part of an array with a row for each token, in the shape that its call takes."""
        rows = per_token[self.tokens]
        if self.query_start_loc is None and self.max_query_len > 1:
            return rows.view(-1, self.max_query_len, *rows.shape[1:])
        return rows

    def addressing(self, block_table: Tensor, seq_lens: Tensor) -> dict[str, Any]:
        pages = {"block_table": block_table[self.requests], "seq_lens": seq_lens[self.requests]}
        if self.query_start_loc is None:
            return pages
        return {**pages, "qo_indptr": self.query_start_loc, "max_q_len": self.max_query_len}


def groups_of(config: Any, host_starts: Tensor, device_starts: Tensor, tokens: int, max_query_len: int) -> list[Group]:
    """The decodes, then the prefills, whose lengths would otherwise send the decodes to a kernel for many rows.

    For a graph, vLLM pads `tokens`, and adds requests with no query and no rows.
    """
    decode_len, starts = max_decode_query_len(config), host_starts.tolist()
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    # Under adaptive verification the host knows how many tokens the decodes have in all, but not how they are shared
    # out. Only there does a graph replay batches that differ from the one that it was captured on, padding aside.
    trimmed = getattr(config.speculative_config, "enable_adaptive_verification", False)

    def decodes(count: int, end: int, bound: int) -> Group:
        each, live = lengths[0], list(itertools.takewhile(bool, lengths[:count]))
        if not trimmed and set(live) == {each} and sum(live) == starts[count] and end == each * count:
            return Group(slice(count), slice(end), None, each)
        return Group(slice(count), slice(end), device_starts[: count + 1], bound)

    if max_query_len <= decode_len:
        # A graph must suit each batch that replays it, so vLLM's bound is taken as it is.
        return [decodes(len(lengths), tokens, max(max_query_len, 1))]
    count = next((i for i, length in enumerate(lengths) if length > decode_len), len(lengths))
    longest_decode = decode_len if any(length > 1 for length in lengths[:count]) else 1
    if count == len(lengths):
        return [decodes(count, tokens, longest_decode)]
    if count == 0:
        return [Group(slice(None), slice(tokens), device_starts, max(lengths))]
    first = starts[count]
    prefills = Group(slice(count, None), slice(first, tokens), device_starts[count:] - first, max(lengths))
    return [decodes(count, first, longest_decode), prefills]
