"""An fp16 query over block scales. NVIDIA's wide kernel attends it in fp16, and has it redone where that won't do."""

import math

import pytest
import torch

from harness import inputs
from harness.cases import Case, verify
from harness.checker import assert_same_bits
from harness.spec import Spec, named

pytestmark = pytest.mark.small

BLOCK_SCALED = {
    "mxfp4": dict(format="mxfp4"),
    "mxfp4_rope16": dict(format="mxfp4_rope16"),
    "powers_of_two": dict(format="fp8_ds_mla", power_of_two_scales=True),
    "any_scales": dict(format="fp8_ds_mla", power_of_two_scales=False),
}


@pytest.fixture(autouse=True)
def wide_blocks(monkeypatch):
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "wide")


@pytest.fixture(params=BLOCK_SCALED)
def spec(request):
    return Spec(q_type="fp16", heads=64, **BLOCK_SCALED[request.param])


ORDINARY = {
    "flat": {},
    "peaked": dict(inputs="peaked", lengths=(700, 1)),
    "outliers": dict(inputs="outliers", page_size=16),
    "masked": dict(heads=20, q_len=5, mask="visible", sink=True, sm_scale=-0.1),
}


def verify_without_a_redo(case, monkeypatch):
    """A redo would leave the narrow kernel's bits."""
    out, _ = case.verify()
    if case.explain().kernel == "hopper_wide":
        monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "narrow")
        assert not torch.equal(out, case.call().flatten(0, -3))


@named(ORDINARY)
def test_ordinary_values_are_not_redone(device, monkeypatch, spec, changes):
    verify_without_a_redo(Case(spec.but(**changes), device), monkeypatch)


def test_large_outliers_and_blocks_of_zeros_are_not_redone(device, monkeypatch, spec):
    rows, q = inputs.draw_inputs(spec, device)
    sizes = torch.ones(576, device=rows.device)
    sizes[[3, 363]], sizes[[109, 409]] = 3000, 1 / 3000
    rows[:, 128:256] = 0
    verify_without_a_redo(Case(spec, device, rows * sizes, q / sizes), monkeypatch)


@pytest.mark.parametrize("size", [2.0**-18, 2.0**-14, 2.0**-8, 2.0**4, 2.0**12])
def test_blocks_of_several_sizes(device, spec, size):
    spec = spec.but(sm_scale=0.1 / max(size, 1))
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, 128:256] *= size
    rows[:, 384:512] = 0
    Case(spec, device, rows, q).verify()


def beyond_fp16(spec, device):
    rows, q = inputs.draw_inputs(spec, device)
    rows[80, :128], q[..., :128] = 2.0**17, 0
    return Case(spec, device, rows, q / 16)


@named({"alone": {}, "ragged": dict(heads=40, q_len=(1, 2, 12), padding=2), "groups": dict(heads=128, q_len=2)})
def test_a_value_too_large_for_fp16(device, spec, changes):
    beyond_fp16(spec.but(**changes), device).verify()


def test_a_redo_leaves_the_workspace_as_it_was(device, spec):
    ordinary = Case(spec, device)
    before = ordinary.verify()
    beyond_fp16(spec, device).verify(workspace=ordinary.workspace)
    assert_same_bits(ordinary.run(), before)


def test_a_rope_key_too_large_for_fp16_keeps_its_token(device, spec):
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, -32:], rows[72, -1], q[..., -1] = 0, 2.0**17, -(2.0**-14)
    Case(spec, device, rows, q).verify()


def test_keys_too_small_for_fp16_that_decide_the_scores(device, spec):
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, :128] *= 2.0**-28
    q[..., :128] *= 2.0**13
    q[..., 128:] = 0
    Case(spec.but(sm_scale=2.0**14), device, rows, q).verify()


def test_weights_too_small_for_fp16_that_show_in_the_result(device, spec):
    """Each tile has one heavy token with small values. The others are 2^-40 as heavy, and add a fiftieth."""
    spec = spec.but(lengths=(256,), sm_scale=40.1 * math.log(2))
    rows, q = torch.full((256, 576), 1.5 * 2.0**15), torch.zeros(1, 64, 576)
    rows[::64], rows[:, 512:] = 2.0**-13, 0
    rows[::64, -1], q[..., -1] = 1, 1
    Case(spec, device, rows, q).verify()


def test_batch_invariance(device, spec):
    verify(spec.but(batch_invariant=True), device)
