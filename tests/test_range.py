"""Promise 1 where fp16 operands and weights run out of range."""

import pytest
import torch

from harness import formats, inputs
from harness.cases import Case
from harness.spec import Spec, every_format, narrow_and_wide

pytestmark = pytest.mark.every_kernel
BLOCK_SCALED = ["mxfp4", "mxfp4_rope16", "fp8_ds_mla"]
any_rows = pytest.mark.parametrize("heads", [16, 32, 64])


def give_zero_blocks_a_scale(case, exponent):
    """As vLLM's writers do, with an exponent of 0."""
    planes, zeros = case.planes, formats.decode(case.planes, case.spec.format) == 0
    if case.spec.format == "fp8_ds_mla":
        scales = planes["data"][:, 512:528].clone().view(torch.float32)
        scales[zeros[:, :512].unflatten(1, (4, 128)).all(2)] = 2.0**exponent
        planes["data"][:, 512:528] = formats.as_bytes(scales)
    else:
        planes["scale"][zeros.unflatten(1, (18, 32)).all(2)[:, : planes["scale"].shape[1]]] = 127 + exponent
    case.pool.write(case.slots, planes)


ZEROS = {
    "in_every_row": (slice(None), slice(128, 256)),
    "in_some_rows": (slice(0, None, 3), slice(0, 384)),
    "whole_rows": (slice(0, None, 7), slice(None)),
}


@any_rows
@pytest.mark.parametrize(("size", "scale"), [(-28, 0), (-40, 30)])
@pytest.mark.parametrize("zeros", ZEROS.values(), ids=ZEROS)
@pytest.mark.parametrize("format", BLOCK_SCALED)
def test_blocks_of_zeros_with_a_large_scale(device, format, zeros, size, scale, heads):
    spec = Spec(format, (200, 3), heads=heads, exponent=size)
    rows, _ = inputs.draw_inputs(spec, device)
    rows[zeros] = 0
    case = Case(spec, device, rows)
    give_zero_blocks_a_scale(case, scale)
    case.verify()


@narrow_and_wide
@pytest.mark.parametrize("query", [0.0, 1e-11, -1e-10], ids=["unseen", "heavy", "light"])
@pytest.mark.parametrize("column", [70, 540])
@pytest.mark.parametrize("format", ["bf16", *BLOCK_SCALED])
def test_one_huge_value(device, format, column, query, heads):
    spec = Spec(format, (200, 3), heads=heads)
    rows, q = inputs.draw_inputs(spec, device)
    rows[100, column], q[..., column] = 1e12, query
    Case(spec, device, rows, q).verify()


@any_rows
@pytest.mark.parametrize("value", [1e5, 1e8, 1e10, 1e12])
@pytest.mark.parametrize("format", ["bf16", "fp8", *BLOCK_SCALED])
def test_one_huge_score(device, format, value, heads):
    """float32 can't give its `lse` within 1e-2, but it does give the token all of the weight, or none."""
    spec = Spec(format, (200, 3), heads=heads)
    rows, q = inputs.draw_inputs(spec, device)
    rows[100, 70], q[..., 70] = value, q[..., 70].sign()
    case = Case(spec, device, rows, q)
    out, lse = case.run()
    case.check(out)
    torch.testing.assert_close(lse.double(), case.expected().lse, rtol=1e-5, atol=1e-2)


@any_rows
@pytest.mark.parametrize(("length", "gap", "value"), [(64, 24, 6e4), (700, 27, 6e4), (700, 20, 30), (8192, 25, 1000)])
@pytest.mark.parametrize("faint", [0, 2**-17], ids=["zero", "faint"])
@every_format
def test_a_heavy_token_without_values_hides_no_light_one(device, format, faint, length, gap, value, heads):
    if length > 1000 and (device != "cuda" and (heads > 16 or faint)):
        pytest.skip("long, and no other path than the shorter requests take")
    spec = Spec(format, (length, 70), heads=heads, sm_scale=1.0)
    rows, q = torch.full((length + 70, 576), float(value)), torch.zeros(2, heads, 576)
    heavy = [min(length - 1, 100), length]
    rows[:, 512:] = rows[heavy] = 0
    rows[heavy, 0], rows[heavy, -1], q[:, ::2, -1] = faint * value, value, gap / value
    Case(spec, device, rows, q).verify()


@narrow_and_wide
@pytest.mark.parametrize("gap", [30, 45, 60])
@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8", *BLOCK_SCALED])
def test_a_result_far_below_the_values(device, format, gap, heads):
    """An fp8 query's result is bf16, whatever the cache."""
    spec = Spec(format, (300, 70), heads=heads, sm_scale=1.0, q_type="fp8")
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, -1] = rows[[5, 305]] = q[:] = 0
    rows[[5, 305], -1], q[..., -1] = 4, gap / 4
    Case(spec, device, rows, q).verify()


@narrow_and_wide
@every_format
def test_terms_that_add_up_to_the_limit(device, format, heads):
    """The magnitudes of a score's terms add up to nearly 2^14, and the scores to about 1."""
    spec = Spec(format, (200, 3), heads=heads, sm_scale=1.0)
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, 0:512:32] = 32
    q[..., 0:256:32], q[..., 256:512:32] = 31, -31
    Case(spec, device, rows, q).verify()
