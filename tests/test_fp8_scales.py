"""A scale that the library chooses never clips or flushes in silence, and a scale of zero is never used."""

import math

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import Spec, narrow_and_wide, runs_gpu_code

pytestmark = pytest.mark.small


def gaussian(device, *shape):
    return torch.randn(*shape, 576, generator=torch.Generator().manual_seed(0)).to(device)


def rows_of(device, *peaks):
    """Each row has its peak in another column, the rope part's among them."""
    rows = torch.zeros(len(peaks), 576)
    rows[range(len(peaks)), [575 - 300 * i % 576 for i in range(len(peaks))]] = torch.tensor(peaks).float()
    return rows.to(device)


def test_an_empty_cache_needs_a_scale():
    with pytest.raises(ValueError, match="scale is missing"):
        lkv.Cache.empty(2, 64, "fp8")


@pytest.mark.parametrize(
    ("peaks", "scale"),
    [([8, -896], 32), ([0.5, 0, -896], 8), ([2**-5, 896], 2), ([0, -0.0], 1), ([math.nan, 112], 4), ([1e-38], 2**-126)],
    ids=["room_for_16_times", "less_room", "no_room", "zeros", "nan", "tiny"],
)
def test_the_scale_of_quantize(device, peaks, scale):
    assert float(lkv.quantize(rows_of(device, *peaks), "fp8").scale) == scale


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_quantize_leaves_room(device, size):
    rows = size * gaussian(device, 2, 8)
    cache = lkv.quantize(rows, "fp8")
    rows[1, 3] = 20 * size
    lkv.append(cache, rows[1, 3:4], torch.tensor([11], device=device))
    errors = (lkv.dequantize(cache) - rows).norm(dim=-1) / rows.norm(dim=-1)
    assert errors.max() <= 2**-4
    assert errors.median() <= 0.03


CACHES = {
    "quantize": lambda device: lkv.quantize(torch.full((4, 576), 28.0, device=device), "fp8"),
    "no_scale": lambda device: lkv.Cache(torch.zeros(4, 576, device=device).to(torch.float8_e4m3fn)),
    "asked": lambda device: lkv.Cache(torch.zeros(4, 576, device=device).byte(), "fp8", -1.0, saturate=False),
}


@pytest.mark.parametrize("peak", [465, -1e30, math.inf, 0.015, 1e-30])
@pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)
def test_a_row_that_does_not_fit(device, make, peak):
    """Each cache has a scale of magnitude 1. A row that goes to no slot doesn't count."""
    cache, slots = make(device), torch.tensor([0, -1, 2, 1, 3], device=device)
    rows, before = rows_of(device, 448, peak, peak, -(2**-6), 0), lkv.dequantize(cache)
    with pytest.raises(ValueError, match=r"row 2 of kv .* 0, or 0.015625 to 448"):
        lkv.append(cache, rows, slots, validate=runs_gpu_code(device))
    assert_same_bits(lkv.dequantize(cache), before)
    if runs_gpu_code(device):
        lkv.append(cache, (rows[:, :512], rows[:, 512:]), slots)
        rows[2] = math.nan
        torch.testing.assert_close(lkv.dequantize(cache)[:, 0], rows[[0, 3, 2, 4]], rtol=0, atol=0, equal_nan=True)


def test_quantize_of_rows_too_far_apart_for_one_scale(device):
    rows = rows_of(device, 1e6, 1)
    if runs_gpu_code(device):
        assert lkv.dequantize(lkv.quantize(rows, "fp8"))[:, 0].isnan().sum(1).tolist() == [0, 576]
    else:
        with pytest.raises(ValueError, match="row 1 of kv"):
            lkv.quantize(rows, "fp8")


def test_a_given_scale_saturates(device):
    cache = lkv.Cache.empty(2, 1, "fp8", device, scale=0.5)
    lkv.append(cache, rows_of(device, 1e4, 1e-9), torch.arange(2, device=device), validate=True)
    assert torch.equal(lkv.dequantize(cache)[:, 0], rows_of(device, 224, 0))


def test_validate_names_a_slot_past_the_end(device):
    cache = lkv.quantize(gaussian(device, 4), "mxfp4")
    before = lkv.dequantize(cache)
    with pytest.raises(ValueError, match=r"slots\[1\] is 4"):
        lkv.append(cache, rows_of(device, 1, 1), torch.tensor([0, 4], device=device), validate=True)
    assert_same_bits(lkv.dequantize(cache), before)


@pytest.mark.every_kernel
@narrow_and_wide
@pytest.mark.parametrize("name", ["cache.scale", "q_scale"])
def test_a_scale_tensor_that_holds_zero(device, name, heads):
    case = Case(Spec("fp8", heads=heads, q_type="fp8", scale_tensors=True), device)
    (case.arguments["q_scale"] if name == "q_scale" else case.pool.cache.scale).zero_()
    with pytest.raises(ValueError, match=f"{name} is 0"):
        case.call(validate=runs_gpu_code(device))
    if runs_gpu_code(device):
        assert all(result.isnan().all() for result in case.call(return_lse=True))


def test_a_scale_of_zero_in_the_other_calls(device):
    cache, rows = lkv.quantize(gaussian(device, 2), "fp8"), gaussian(device, 1)
    scale = cache.scale.clone()
    cache.scale.zero_()
    with pytest.raises(ValueError, match=r"cache.scale is 0"):
        lkv.append(cache, rows, torch.tensor([1], device=device), validate=runs_gpu_code(device))
    if not runs_gpu_code(device):
        with pytest.raises(ValueError, match=r"cache.scale is 0"):
            lkv.dequantize(cache)
        return
    assert lkv.dequantize(cache).isnan().all()
    lkv.append(lkv.Cache(cache.data, scale=cache.scale), rows, torch.tensor([1], device=device))
    cache.scale.copy_(scale)
    assert lkv.dequantize(cache)[:, 0].isnan().sum(1).tolist() == [0, 576]
