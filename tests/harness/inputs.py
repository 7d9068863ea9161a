"""Distributions of cache rows and queries. Gaussian inputs alone miss most numerical faults."""

import math

import torch


class Draw:
    """Gaussian rows and queries whose scores have a deviation of 1, for a shaper to change in place."""

    def __init__(self, spec, device):
        self.spec, self.device = spec, device
        self.generator = torch.Generator(device).manual_seed(spec.seed)
        self.rows = self.normal(sum(spec.lengths), spec.width)
        self.q = self.normal(sum(spec.q_lens) + spec.padding, spec.heads, spec.width)
        self.q /= (abs(spec.sm_scale) or 1) * math.sqrt(spec.width)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def powers_of_two(self, *shape):
        """From 2^-37 to 2^37, which takes Gaussian values to about 2^-40 and 2^40."""
        return torch.randint(-37, 38, shape, generator=self.generator, device=self.device).float().exp2()

    def progress(self):
        """For each token, its position over its request's length."""
        return torch.cat([torch.arange(n) / max(n, 1) for n in (0, *self.spec.lengths)]).to(self.device)

    def add_scores(self, levels, factor):
        """Adds factor * levels to the tokens' scores, through the last coordinate."""
        self.rows[:, -1] = levels
        self.q[..., -1] = factor / (self.spec.sm_scale or 1)


def outlier_channels(draw):
    draw.rows[:, [3, 77 % draw.spec.width, -40, -2]] *= 40
    draw.q[..., [9, -7]] *= 20
    draw.q *= 0.5


def mixed_requests(draw):
    sizes = draw.powers_of_two(len(draw.spec.lengths)).cpu()
    draw.rows *= sizes.repeat_interleave(torch.tensor(draw.spec.lengths)).to(draw.device)[:, None]
    for_queries = sizes.repeat_interleave(torch.tensor(draw.spec.q_lens)).to(draw.device)
    draw.q[: len(for_queries)] /= for_queries[:, None, None]


def mixed_tokens(draw):
    draw.rows *= draw.powers_of_two(len(draw.rows), 1)
    draw.q *= 2.0**-37


def mixed_columns(draw):
    """Each block of 32 columns has its own size, and all of them count in the scores."""
    sizes = draw.powers_of_two(draw.spec.width // 32).repeat_interleave(32)
    draw.rows *= sizes
    draw.q /= sizes


def mixed_blocks(draw):
    draw.rows *= draw.powers_of_two(len(draw.rows), draw.spec.width // 32).repeat_interleave(32, -1)
    draw.q *= 2.0**-37


def _large_and_small_tokens(draw, score_of_large):
    large = (draw.normal(len(draw.rows)) > 0).float()
    draw.rows[:, :-32] *= (large * 74 - 37).exp2()[:, None]
    draw.q[..., :-32] *= 2.0**-37
    draw.add_scores(large * 4, score_of_large / 4)


# Promise 1 bounds the relative error on these.
RANDOM = {
    "flat": lambda draw: None,
    "peaked": lambda draw: draw.q.mul_(7),
    "outliers": outlier_channels,
}
SHAPED = {
    "rising": lambda draw: draw.add_scores(draw.progress() * 4, 20),
    "creeping": lambda draw: draw.add_scores(draw.progress() * 4, 2),
    "falling": lambda draw: draw.add_scores(draw.progress() * 4, -20),
    "long_tail": lambda draw: draw.add_scores((draw.progress() == 0) * 4.0, 2),
    "near_plus_200": lambda draw: draw.add_scores(4, 48),
    "near_minus_200": lambda draw: draw.add_scores(4, -48),
    "within_200": lambda draw: draw.q.mul_(38),
    "positive": lambda draw: draw.rows.abs_(),
}
# These need a format with an exponent for each value or block.
MIXED = {
    "mixed_requests": mixed_requests,
    "mixed_tokens": mixed_tokens,
    "mixed_columns": mixed_columns,
    "mixed_blocks": mixed_blocks,
    # Huge tokens with scores so low that they add as much to the output as the tiny ones do, or nothing.
    "huge_tokens_balanced": lambda draw: _large_and_small_tokens(draw, -74 * math.log(2)),
    "huge_tokens_ignored": lambda draw: _large_and_small_tokens(draw, -120),
}
SHAPERS = RANDOM | SHAPED | MIXED


def draw_inputs(spec, device):
    """Float32 rows [tokens of all requests, R + P] and queries [query tokens, heads, R + P]."""
    draw = Draw(spec, device)
    SHAPERS[spec.inputs](draw)
    if spec.exponent:
        draw.rows *= 2.0**spec.exponent
        draw.q *= 2.0**-spec.exponent
    return draw.rows, draw.q
