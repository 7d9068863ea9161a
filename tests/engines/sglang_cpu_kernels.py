"""Stands in for `sgl_kernel`, whose build for the CPU is not published. Any name imports, and most raise when called.

The rest are the bookkeeping of greedy speculation over a chain. None of them attends.
"""

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return absent


def _spans(requests, starts, ends):
    """Indexes `req_to_token` at a range of positions of each request."""
    positions = [torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return requests.repeat_interleave((ends - starts).long()), torch.cat(positions)


def assign_req_to_token_pool_cpu(requests, req_to_token, starts, ends, slots, row_width):
    rows, positions = _spans(requests, starts, ends)
    req_to_token[rows, positions] = slots[: len(rows)].int()


def assign_extend_cache_locs_cpu(requests, req_to_token, starts, ends, slots, row_width):
    slots.copy_(req_to_token[_spans(requests, starts, ends)])


def assign_draft_cache_locs_contiguous_cpu(requests, req_to_token, lengths, slots, row_width, topk, steps):
    slots.copy_(req_to_token[_spans(requests, lengths, lengths + topk * steps)])


def build_tree_kernel_efficient_cpu(parents, chosen, lengths, mask, positions, index, child, sibling, topk, *shape):
    assert topk == 1
    requests, width = index.shape
    depth = torch.arange(width)
    positions.copy_((lengths[:, None] + depth).flatten())
    index.copy_(torch.arange(requests * width).view(requests, width))
    child.copy_(torch.where(depth + 1 < width, depth + 1, -1))
    sibling.fill_(-1)


def verify_tree_greedy_cpu(
    predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **links
):
    agreed = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    accept_token_num.copy_(agreed)
    depth = torch.arange(candidates.shape[1], device=candidates.device)
    accept_index.copy_(torch.where(depth <= agreed[:, None], retrive_index, -1))
    predicts[: target_predict.numel()] = target_predict.flatten()


def fill_bonus_tokens_cpu(accepted, counts, bonus, stride):
    bonus.copy_(accepted.view(-1, stride)[torch.arange(len(counts)), counts.long() - 1])
