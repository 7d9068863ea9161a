"""Promise 1 on inputs chosen to break it."""

import math

import pytest
import torch

from harness import inputs
from harness.cases import Case, verify
from harness.spec import (
    FORMATS,
    Spec,
    every_format,
    narrow_and_wide,
)

pytestmark = pytest.mark.every_kernel
WIDE_RANGE_FORMATS = tuple(format for format in FORMATS if format != "fp16")
LENGTHS = (1500, 3, 130)


@narrow_and_wide
@pytest.mark.parametrize("kind", inputs.RANDOM | inputs.SHAPED)
@every_format
def test_score_distributions(device, format, kind, heads):
    verify(Spec(format, LENGTHS, inputs=kind, heads=heads), device)


@pytest.mark.parametrize("kind", inputs.SHAPERS)
def test_fp32(device, kind):
    verify(Spec("fp32", LENGTHS, inputs=kind), device)


@narrow_and_wide
@pytest.mark.parametrize("exponent", [-40, -17, 15, 38])
@pytest.mark.parametrize("format", WIDE_RANGE_FORMATS)
def test_large_and_small_values(device, format, exponent, heads):
    verify(Spec(format, (300, 3), exponent=exponent, heads=heads, inputs="peaked"), device)


@pytest.mark.parametrize("exponent", [-10, 12])
@pytest.mark.parametrize("format", ["fp16", "fp8", "mxfp4"])
def test_the_range_of_an_fp16_query(device, format, exponent):
    verify(Spec(format, (300, 3), q_type="fp16", exponent=exponent, inputs="peaked"), device)


@pytest.mark.parametrize("exponent", [-37, 37])
@pytest.mark.parametrize("format", WIDE_RANGE_FORMATS)
def test_sm_scale_makes_up_for_the_values(device, format, exponent):
    """Query and cache are both large or both small, so their product is far from any score."""
    spec = Spec(format, (300, 3), inputs="peaked")
    rows, q = inputs.draw_inputs(spec, device)
    size = 2.0**exponent
    Case(spec.but(sm_scale=spec.sm_scale / size**2), device, rows * size, q * size).verify()


@narrow_and_wide
@pytest.mark.parametrize("kind", inputs.MIXED)
@pytest.mark.parametrize("format", WIDE_RANGE_FORMATS)
def test_mixed_magnitudes(device, format, kind, heads):
    verify(Spec(format, (700, 3, 130, 64), inputs=kind, heads=heads), device)


@narrow_and_wide
@pytest.mark.parametrize("format", WIDE_RANGE_FORMATS)
def test_heads_of_very_different_size(device, format, heads):
    spec = Spec(format, (300, 3), heads=heads, inputs="peaked")
    _, q = inputs.draw_inputs(spec, device)
    q[:, 1::2] *= 2.0**-40
    q[:, 4] = 0
    Case(spec, device, q=q).verify()


@every_format
def test_zero_rows_among_others(device, format):
    """A zero block has the smallest scale that its format can hold."""
    spec = Spec(format, (200, 70, 64))
    rows, _ = inputs.draw_inputs(spec, device)
    rows[:64] = rows[100::3] = rows[200:270] = rows[:, 128:256] = 0
    Case(spec, device, rows).verify()


@every_format
def test_the_query_keeps_every_bit(device, format):
    """Its coordinates differ only in their last bit, and the scores hang on that difference."""
    spec = Spec(format, (2,), sm_scale=1.0)
    signs = torch.tensor([1.0, -1.0]).repeat(spec.width // 2)
    last_bit = torch.finfo(torch.float16 if format == "fp16" else torch.bfloat16).eps
    q = (1 + last_bit * (signs > 0)).expand(1, spec.heads, -1)
    _, lse = Case(spec, device, torch.stack([signs, -signs]), q).verify()
    score = last_bit * spec.width / 2
    assert lse[0, 0].item() == pytest.approx(math.log(2 * math.cosh(score)), abs=1e-2)
