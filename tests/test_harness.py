"""The other tests are worth what their reference and their checker are."""

import math

import pytest
import torch

from harness.cases import Case
from harness.spec import Spec

SPEC = Spec(lengths=(70, 0, 2, 300), q_len=3, heads=8)


def perfect_result(case):
    out, lse, _ = case.expected()
    return out.bfloat16(), lse.float()


def test_the_reference_agrees_with_pytorchs_attention():
    case = Case(SPEC, "cpu")
    rows, q = case.pool.values_at(case.slots_of(3)).double(), case.q[3].double().transpose(0, 1)
    mask = torch.ones(3, 300, dtype=torch.bool).tril(297)
    out = torch.nn.functional.scaled_dot_product_attention(q, rows, rows[:, :512], mask, scale=SPEC.sm_scale)
    torch.testing.assert_close(case.expected().out[9:], out.transpose(0, 1))


def test_every_unused_slot_holds_nan():
    case = Case(SPEC.but(format="mxfp4"), "cpu")
    values = case.pool.values_at(torch.arange(case.pool.pages * SPEC.page_size))
    assert values[case.slots].isfinite().all()
    assert values.isnan().sum() == (len(values) - sum(SPEC.lengths)) * SPEC.width


def test_the_checker_takes_a_rounded_reference():
    case = Case(SPEC, "cpu")
    case.check(*perfect_result(case))


FAULTS = {
    "half_a_percent": (
        lambda out, lse: out[9:].copy_(out[9:].float() * 1.005),
        r"requests 3 of 4(.|\n)*out is 1\.00[456]",
    ),
    "columns_of_one_head": (lambda out, lse: out[1, 5, 64:128].fill_(3), "tokens 1 heads 5 columns 64-127"),
    "one_nan": (lambda out, lse: out[11, 2, 7].fill_(math.nan), "out NaN: 1/.* tokens 2 heads 2 columns 7"),
    "unwritten_row": (lambda out, lse: out[4].view(torch.int16).fill_(-1), "#1.*out unwritten.*tokens 1 heads 0-7"),
    "token_that_sees_nothing": (lambda out, lse: out[6, 0, 0].fill_(1e-20), "#2.*out wrong: 1/"),
    "lse_off": (lambda out, lse: lse[0, 3].add_(0.011), "lse wrong: 1/24 at tokens 0 heads 3"),
    "lse_of_an_empty_row": (lambda out, lse: lse[3, 0].fill_(math.inf), "#1.*lse inf"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_the_checker_locates_a_fault(damage, message):
    case = Case(SPEC, "cpu")
    result = perfect_result(case)
    damage(*result)
    with pytest.raises(AssertionError, match=message):
        case.check(*result)


def test_the_checker_sees_a_write_past_the_output():
    case = Case(SPEC, "cpu")
    out = case.out.tensor
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    with pytest.raises(AssertionError, match=f"bytes {out.nbytes}-{out.nbytes + 1} from out"):
        case.check(*perfect_result(case))
