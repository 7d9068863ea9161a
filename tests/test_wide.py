"""The paths of NVIDIA's kernels for 64 query rows, which short calls take only when they are forced to."""

import pytest
import torch

from harness import inputs
from harness.cases import Case, verify
from harness.spec import Spec, named

pytestmark = pytest.mark.small


@pytest.fixture(autouse=True)
def wide_blocks(monkeypatch):
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "wide")


CALLS = {
    "pages_of_16": dict(page_size=16, lengths=(1, 17, 47, 700)),
    "pages_of_48": dict(page_size=48, page_gap=32, row_gap=16),
    "back_to_back": dict(addressing="indptr", page_size=1, cache_axes=2, seq_lens=False),
    "shuffled_tokens": dict(addressing="indices", page_size=1),
    "query_pair": dict(q_layout="pair", sink=True),
    "visible": dict(heads=20, q_len=5, mask="visible", lengths=(300, 7), sm_scale=-0.1),
    "ragged": dict(heads=20, q_len=(1, 30, 2)),
    "rising": dict(lengths=(1100,), inputs="rising", batch_invariant=True),
    "one_tile_items": dict(lengths=(9,) * 30, heads=40),
}


@named(CALLS)
@pytest.mark.parametrize("format", ["fp8", "nvfp4_ds_mla"])
def test_quantized_caches(device, format, changes):
    verify(Spec(format, **{"heads": 64} | changes), device)


@named(CALLS | {"peaked": dict(inputs="peaked"), "causal": dict(q_len=3, lengths=(2, 130))})
def test_an_fp16_query_over_fp8(device, changes):
    verify(Spec("fp8", q_type="fp16", **{"heads": 64} | changes), device)


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("splits", [2, 7, 18])
def test_each_depth_of_the_combine(device, format, splits):
    """Batch invariance cuts a request by its length alone."""
    length = splits * (256 if splits <= 16 else 512)
    verify(Spec(format, (length,), heads=33, inputs="peaked", batch_invariant=True), device)


@pytest.mark.parametrize("column", [0, 301, 575])
def test_a_nan_code_reaches_all_of_its_request(device, column):
    case = Case(Spec("fp8", (70, 200, 5), heads=64), device)
    case.planes["data"].view(torch.uint8)[170, column] = 0x7F
    case.pool.write(case.slots, case.planes)
    out, lse = case.run()
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    case.check(out, lse, ignore=[1])


@pytest.mark.parametrize("gap", [19, 21, 28])
def test_fp16_weights_of_both_sizes_in_one_row(device, gap):
    """Light tokens lie on both sides of fp16's least normal weight, and make up the whole result."""
    spec = Spec("fp16", (300,), heads=64, sm_scale=1.0)
    rows, q = inputs.draw_inputs(spec, device)
    rows = rows.abs() * 2.0**13
    rows[:, -1], rows[3], q[:] = torch.linspace(-1, 1, 300), 0, 0
    rows[3, -1], q[..., -1] = gap, 1
    Case(spec, device, rows, q).verify()


@pytest.mark.parametrize(("gap", "spread"), [(20, 1), (36, 0), (39.5, 1), (42.75, 0), (43.125, 0)])
def test_light_tokens_with_the_largest_values_make_an_fp16_result(device, gap, spread):
    """Their weights lie around 2^-28 and 2^-57, where the kernel passes to another range of fp16, and beyond."""
    size = 2.0**40 if gap > 30 else 2.0**20
    spec = Spec("fp8", (256,), heads=64, sm_scale=1 / size, q_type="fp16", batch_invariant=True)  # so, not split
    rows, q = torch.full((256, 576), size), torch.zeros(1, 64, 576)
    rows[:, -2], rows[3] = torch.linspace(-size, size, 256), 0
    rows[:, -1], rows[3, -1], q[..., -1], q[..., -2] = 0, size, gap, spread
    Case(spec, device, rows, q).verify()


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8"])
def test_a_later_token_that_is_a_little_heavier(device, format):
    """Each head has another gap, on both sides of the one at which its row max moves."""
    spec = Spec(format, (1024,), heads=64, sm_scale=1.0, batch_invariant=True)
    rows, q = inputs.draw_inputs(spec, device)
    rows[:, -2:], q[:] = 0, 0
    rows[[5, 100], -1], rows[100, -2], q[..., -1], q[..., -2] = 4, 1, 4, torch.linspace(0, 1.5, 64)
    Case(spec, device, rows, q).verify()
