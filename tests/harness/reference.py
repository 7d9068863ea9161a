"""Attention in float64."""

import math
from typing import NamedTuple

import torch

CHUNK = 1 << 13  # tokens that are in float64 at a time


class Expected(NamedTuple):
    out: torch.Tensor  # [..., heads, R]
    lse: torch.Tensor  # [..., heads]
    size: torch.Tensor  # [..., heads]: the norm of softmax(scores) @ abs(row[:R])


def attend(q, rows, seen, sm_scale, latent_dim, sink=None, row_scale=1.0):
    """q is [requests, tokens, heads, R + P], rows [requests, length, R + P], seen bool [requests, tokens, length]."""
    axes = q.shape[1:3]
    chunks = rows.split(CHUNK, 1)
    queries = q.double().flatten(1, 2)
    sm_scale = torch.tensor(sm_scale, dtype=torch.float32).item()  # as the C ABI takes it
    scores = sm_scale * row_scale * torch.cat([queries @ chunk.double().mT for chunk in chunks], -1)
    scores = scores.unflatten(1, axes).masked_fill(~seen[:, :, None], -math.inf)
    lse = scores.logsumexp(-1)
    if sink is not None:
        lse = torch.logaddexp(lse, sink.double())
    weights = (scores - lse.masked_fill(lse == -math.inf, 0)[..., None]).exp().flatten(1, 2)
    out = size = 0
    for part, chunk in zip(weights.split(CHUNK, -1), chunks, strict=True):
        values = chunk[..., :latent_dim].double() * row_scale
        out, size = out + part @ values, size + part @ values.abs()
    return Expected(out.unflatten(1, axes), lse, size.norm(dim=-1).unflatten(1, axes))


def nothing_attended(tokens, heads, latent_dim, device):
    zeros = torch.zeros(tokens, heads, latent_dim, dtype=torch.float64, device=device)
    return Expected(zeros, zeros[..., 0] - math.inf, zeros[..., 0].clone())
