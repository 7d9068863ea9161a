"""Decode over a cache that is divided among the ranks of a torch.distributed group. See docs/context-parallel.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import latentkv as lkv

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

__all__ = ["Shard", "decode", "merge"]

_ALIGNMENT = 16  # of tensors on CUDA


@dataclasses.dataclass(frozen=True)
class Shard:
    """One rank's share of every request, whose tokens are dealt to the ranks in turn, `interleave` at a time.

    A rank keeps its tokens in order, with no gaps. No method reads a tensor on the host.
    """

    rank: int
    world_size: int
    interleave: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank is {self.rank}; it must be at least 0 and below world_size, {self.world_size}")
        if self.interleave < 1:
            raise ValueError(f"interleave is {self.interleave}; it must be at least 1")

    @classmethod
    def of(cls, group: ProcessGroup | None = None, interleave: int = 1) -> Shard:
        """This process's share in `group`, by default the whole world."""
        import torch.distributed as dist

        return cls(dist.get_rank(group), dist.get_world_size(group), interleave)

    def lengths(self, seq_lens: Tensor) -> Tensor:
        """How many of the first `seq_lens` tokens of a request this rank holds."""
        a_round = self.world_size * self.interleave
        in_last_round = (seq_lens % a_round - self.rank * self.interleave).clamp(0, self.interleave)
        return seq_lens // a_round * self.interleave + in_last_round

    def slots(self, positions: Tensor, block_table: Tensor, page_size: int) -> Tensor:
        """`latentkv.append`'s slots for `positions` `[batch, n]`, with -1 for negative ones and other ranks'."""
        positions = positions.long()
        foreign = (positions // self.interleave % self.world_size != self.rank) | (positions < 0)
        local = self.lengths(positions).masked_fill(foreign, 0)
        pages = block_table.gather(1, local // page_size).long()
        return (pages * page_size + local % page_size).masked_fill(foreign, -1)

    def visible(self, seq_lens: Tensor, tokens: int, qo_indptr: Tensor | None = None) -> Tensor:
        """`latentkv.decode`'s `visible` under the causal rule, for requests of `seq_lens` tokens over all ranks.

        It is `[batch, tokens]` for that many query tokens in each request, or with `qo_indptr`, `[tokens]` in all.
        """
        import torch

        token = torch.arange(tokens, device=seq_lens.device, dtype=seq_lens.dtype)
        if qo_indptr is None:
            return self.lengths((seq_lens[:, None] - (tokens - 1 - token)).clamp(min=0))
        if not len(seq_lens):
            return torch.zeros_like(token)
        request = torch.searchsorted(qo_indptr[1:-1].contiguous(), token, right=True)
        later_tokens = qo_indptr[1:][request] - 1 - token
        padding = (later_tokens < 0) | (token < qo_indptr[0])
        return self.lengths((seq_lens[request] - later_tokens).clamp(min=0).masked_fill(padding, 0))


def decode(
    q: Tensor | Sequence[Tensor],
    cache: lkv.Cache,
    *,
    seq_lens: Tensor,
    group: ProcessGroup | None = None,
    interleave: int = 1,
    qo_indptr: Tensor | None = None,
    causal: bool = True,
    visible: Tensor | None = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`latentkv.decode` over all ranks' shares. Every rank of `group` calls it, and gets the whole result.

    `q`, `sink`, `seq_lens` and `visible` are the same on every rank, and the last two count all ranks' tokens. `cache`
    and its addressing (`block_table`, or `kv_indptr` and `kv_indices`) are this rank's, filled as `Shard` says.
    """
    shard = Shard.of(group, interleave)
    first = q[0] if isinstance(q, Sequence) else q
    if visible is not None:
        visible = shard.lengths(visible)
    elif causal and qo_indptr is not None:
        visible = shard.visible(seq_lens, len(first), qo_indptr)
    elif causal and first.ndim == 4 and first.shape[1] > 1:
        visible = shard.visible(seq_lens, first.shape[1])
    part = lkv.decode(
        q,
        cache,
        seq_lens=shard.lengths(seq_lens),
        qo_indptr=qo_indptr,
        causal=causal,
        visible=visible,
        sink=sink if shard.rank == 0 else None,
        return_lse=True,
        **options,
    )
    result = merge(part[0], part[1], group, out=out, lse=lse)
    return result if return_lse else result[0]


def merge(
    part: Tensor,
    part_lse: Tensor,
    group: ProcessGroup | None = None,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Exchanges the ranks' results over their own tokens. Every rank gets the same bits of `(out, lse)` over all."""
    import torch
    import torch.distributed as dist

    if part_lse.dtype != torch.float32:
        raise TypeError(f"part_lse has dtype {part_lse.dtype}; it must be float32")
    # One message carries both, since an exchange this small costs its latency.
    pieces = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in (part, part_lse)]
    pieces.append(pieces[0].new_empty(-sum(map(len, pieces)) % _ALIGNMENT))
    message = torch.cat(pieces)
    messages = message.new_empty(dist.get_world_size(group), len(message))
    dist.all_gather(list(messages), message, group)

    outs, lses, _ = messages.split([len(piece) for piece in pieces], 1)
    merged = lkv.merge(
        [each.view(part.dtype).view(part.shape) for each in outs],
        [each.view(torch.float32).view(part_lse.shape) for each in lses],
        out=out,
        lse=lse,
    )
    followed = [tensor for tensor in (part, part_lse) if tensor.requires_grad]
    if followed and torch.is_grad_enabled():  # autograd loses sight of them as bytes
        from latentkv._torch_ops import forbid_gradients

        forbid_gradients("context_parallel.merge", followed, list(merged))
    return merged
