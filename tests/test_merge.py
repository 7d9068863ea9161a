"""merge: partial results over disjoint tokens."""

import math

import pytest
import torch

import latentkv as lkv
from harness.checker import assert_same_bits
from harness.formats import DTYPES


def partial_results(count, shape, dtype, device, spread=3):
    generator = torch.Generator(device).manual_seed(count)
    outs = torch.randn(count, *shape, generator=generator, device=device).to(DTYPES[dtype])
    return outs, spread * torch.randn(count, *shape[:-1], generator=generator, device=device)


def assert_merges(outs, lses):
    out, lse = lkv.merge(list(outs), list(lses))
    assert (out.dtype, lse.dtype, out.device) == (outs.dtype, torch.float32, outs.device)
    expected_lse = lses.double().logsumexp(0)
    weights = (lses.double() - expected_lse).exp()[..., None]
    expected = (weights * outs.double()).masked_fill(lses[..., None] == -math.inf, 0).sum(0)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-6, atol=1e-5, equal_nan=True)


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("count", [1, 2, 3, 70])
def test_any_number_of_parts(device, dtype, count):
    assert_merges(*partial_results(count, (2, 3, 512), dtype, device))


@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 512), (7, 256), (300, 16, 512), (3, 2, 32), (2, 2, 1024), (0, 16, 512)], ids=str
)
def test_shapes(device, shape):
    assert_merges(*partial_results(3, shape, "bf16", device))


def test_strided_parts(device):
    outs, lses = partial_results(3, (4, 2, 16, 576), "bf16", device)
    assert_merges(outs.transpose(1, 2)[:, :, ::2, 1:9, :512], lses.transpose(1, 2)[:, :, ::2, 1:9])


@pytest.mark.parametrize("offset", [0, 200, -200])
def test_lses_far_from_zero_and_from_each_other(device, offset):
    outs, lses = partial_results(4, (9, 16, 512), "bf16", device, spread=3 if offset else 70)
    assert_merges(outs, lses + offset)


@pytest.mark.parametrize("count", [2, 5, 70])
def test_an_empty_parts_output_is_ignored(device, count):
    outs, lses = partial_results(count, (9, 16, 512), "bf16", device)
    lses[lses < 0], lses[:, 0] = -math.inf, -math.inf
    outs[lses == -math.inf] = math.nan
    assert_merges(outs, lses)


@pytest.mark.small
@pytest.mark.parametrize("count", [2, 20])
def test_plus_infinity_marks_an_empty_part_too(device, count):
    outs, lses = partial_results(count, (3, 4, 512), "bf16", device)
    lses[lses < 0], lses[:, 0] = -math.inf, -math.inf
    outs[lses == -math.inf] = math.nan
    assert_same_bits(lkv.merge(outs, lses.masked_fill(lses == -math.inf, math.inf)), lkv.merge(outs, lses))


def test_nan_stays_in_its_row(device):
    outs, lses = partial_results(3, (4, 16, 512), "bf16", device)
    outs[1, 2, 3], lses[2, 0, 5], lses[:, 1, 1] = math.nan, math.nan, torch.tensor([-math.inf, math.nan, -math.inf])
    assert_merges(outs, lses)


def test_the_parts_are_left_alone(device):
    outs, lses = partial_results(3, (4, 16, 512), "bf16", device)
    before = (outs.clone(), lses.clone())
    lkv.merge(tuple(outs), tuple(lses))
    assert_same_bits((outs, lses), before)
