"""decode(window=). The harness poisons every row that a window has left, and spoils those pages' table entries."""

import pytest

from harness.cases import Case, verify
from harness.checker import assert_same_bits
from harness.spec import Spec, named, runs_gpu_code

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]


@pytest.mark.small
@pytest.mark.parametrize("window", [1, 64, 129])
@pytest.mark.parametrize(("format", "q_len"), [("bf16", 1), ("fp8_ds_v4", 3)])
def test_small(device, format, q_len, window):
    verify(Spec(format, (300, 0, 2, 129), q_len=q_len, heads=8, page_size=16, window=window), device)


@named(
    {
        "ragged": dict(q_len=(40, 0, 2), padding=2, heads=5, sink=True),
        "visible": dict(mask="visible", q_len=4, format="mxfp4"),
        "not_causal": dict(mask="none", q_len=2, format="fp8", q_type="fp16"),
        "one_page": dict(addressing="indptr", page_size=1024, heads=128),
        "tokens": dict(addressing="indices", page_size=1, index_bits=64, format="fp8_ds_mla", inputs="peaked"),
        "longer_than_any": dict(window=2**40),
    }
)
def test_options(device, changes):
    verify(Spec(lengths=(900, 70, 513), window=200).but(**changes), device)


def test_batch_invariant(device):
    case = Case(Spec(lengths=(1500, 90, 1100), q_len=2, window=700, batch_invariant=True), device)
    out, lse = case.verify()
    alone = {name: case.arguments[name][2:] for name in ("block_table", "seq_lens")}
    got = case.call(q=case.q[2:], return_lse=True, **alone)
    assert_same_bits((got[0][0], got[1][0]), (out[4:], lse[4:]))


@pytest.mark.small
def test_a_bad_page_within_the_window(device):
    case = Case(Spec(lengths=(300, 70), window=100), device)
    case.arguments["block_table"][0, 3] = -1
    with pytest.raises(ValueError, match=r"block_table\[0, 3\] is -1"):
        case.launch(validate=runs_gpu_code(device))
    if runs_gpu_code(device):
        out, lse = case.run()
        assert out[0].isnan().all()
        case.check(out, lse, ignore=[0])


@pytest.mark.parametrize(("window", "error"), [(0, ValueError), (-1, ValueError), (2.5, TypeError)])
def test_a_bad_window(device, window, error):
    with pytest.raises(error, match=f"window is {window}"):
        Case(Spec(), device).call(window=window)
