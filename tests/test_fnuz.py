"""e4m3fnuz, the fp8 of the MI300: where it differs from e4m3fn, and that neither is ever read as the other."""

import math

import pytest
import torch

import latentkv as lkv
from harness import formats
from harness.cases import Case, verify
from harness.checker import assert_same_bits
from harness.sparse import SparseCase
from harness.spec import FP8_TYPES, Spec, backend_of, named, narrow_and_wide, runs_gpu_code

pytestmark = [pytest.mark.extended, pytest.mark.small]
fnuz = pytest.mark.parametrize("format", ["fp8_fnuz"])


def rows_of(device, *peaks):
    return torch.nn.functional.pad(torch.tensor(peaks).float()[:, None], (575, 0)).to(device)


@pytest.mark.every_kernel
@fnuz
@named(
    {
        "tails": dict(lengths=(1, 0, 33, 65, 130)),
        "split_wide": dict(lengths=(330,), heads=24, q_len=3, page_size=16),
        "shuffled_tokens": dict(page_size=1, addressing="indices", heads=5, raw_bytes=True, scale_tensors=True),
        "separate_rope": dict(separate_rope=True, row_gap=16, sink=True, q_type="fp16"),
        "no_rope": dict(rope_dim=0, inputs="outliers"),
        "latent_256": dict(latent_dim=256, rope_dim=32, batch_invariant=True),
    }
)
def test_decode(device, format, changes):
    verify(Spec(format, **changes), device)


@pytest.mark.every_kernel
@pytest.mark.parametrize(
    ("format", "q_type"),
    [("fp8_fnuz", "fp8"), *((format, "fp8_fnuz") for format in (*FP8_TYPES, "bf16", "fp16", "mxfp4"))],
)
def test_either_fp8_query_with_any_cache(device, format, q_type):
    verify(Spec(format, q_type=q_type, q_len=(2, 1, 1), padding=1, inputs="peaked"), device)


@pytest.mark.every_kernel
@fnuz
def test_sparse_decode(device, format):
    SparseCase(Spec(format, q_len=2, q_type=format), device, 70).verify()


@pytest.mark.every_kernel
@narrow_and_wide
@pytest.mark.parametrize("format", FP8_TYPES)
def test_the_codes_that_differ_in_a_query(device, format, heads):
    """0x80 is -0 in e4m3fn and NaN in e4m3fnuz. 0x7F and 0xFF are NaN in the first, and +-240 in the second."""
    codes = torch.tensor([0x80, 0x7F, 0xFF], dtype=torch.uint8)
    case = Case(Spec(format, (40, 40, 40), heads=heads, q_type=format), device)
    case.q.view(torch.uint8)[:, 0, :, 7] = codes[:, None].to(device)
    values = formats.decode({"data": codes}, format)
    case.q_values[:, :, 7] = values[:, None].double().to(device) * case.arguments["q_scale"]
    out, lse = case.run()
    assert out.isnan().flatten(1).all(1).tolist() == values.isnan().tolist()
    case.check(out, lse, ignore=values.isnan().nonzero().flatten().tolist())


@pytest.mark.every_kernel
@fnuz
def test_no_number_is_written_as_nan(device, format):
    cases = [(-0.0, 0x00), (-1e-45, 0x00), (-(2.0**-11), 0x00), (-(2.0**-10), 0x81), (240, 0x7F), (250, 0x7F)]
    cases += [(-3e38, 0xFF), (math.inf, 0x7F), (-math.inf, 0xFF), (math.nan, 0x80), (-math.nan, 0x80)]
    values, codes = zip(*cases, strict=True)
    written = lkv.quantize(rows_of(device, *values), format, 1.0).data
    assert written.dtype == torch.float8_e4m3fnuz
    assert written.view(torch.uint8)[:, -1].tolist() == list(codes)


@fnuz
@pytest.mark.parametrize(("peaks", "scale"), [([8, -896], 64), ([0.5, 0, -896], 16), ([2**-5, 896], 4), ([0], 2)])
def test_quantize_keeps_the_values_that_it_does_in_fp8(device, format, peaks, scale):
    rows = rows_of(device, *peaks)
    cache = lkv.quantize(rows, format)
    assert float(cache.scale) == scale
    assert_same_bits(lkv.dequantize(cache), lkv.dequantize(lkv.quantize(rows, "fp8")))


@fnuz
@pytest.mark.parametrize("peak", [248, -448, math.inf, 0.0078])
def test_a_row_that_does_not_fit(device, format, peak):
    cache = lkv.Cache(torch.zeros(3, 576, dtype=torch.uint8, device=device), format)
    rows, slots = rows_of(device, 247, peak, -(2**-7)), torch.arange(3, device=device)
    with pytest.raises(ValueError, match=r"row 1 of kv .* 0, or 0.0078125 to 240"):
        lkv.append(cache, rows, slots, validate=runs_gpu_code(device))
    assert not cache.data.any()
    if runs_gpu_code(device):
        lkv.append(cache, rows, slots)
        expected = rows_of(device, 240, 0, -(2**-7))
        expected[1] = math.nan
        torch.testing.assert_close(lkv.dequantize(cache)[:, 0], expected, rtol=0, atol=0, equal_nan=True)


def test_nvidia_refuses_it(device):
    if backend_of(device) != "cuda":
        pytest.skip("only NVIDIA's GPUs do")
    case, rows = Case(Spec("fp8", q_type="fp8"), device), rows_of(device, 1)
    cache = lkv.Cache(case.pool.cache.data.view(torch.float8_e4m3fnuz), scale=1.0)
    before = case.pool.snapshot()
    for call in (
        lambda: case.call(cache=cache),
        lambda: case.call(q=case.q.view(torch.float8_e4m3fnuz)),
        lambda: lkv.append(cache, rows, case.slots[:1]),
        lambda: lkv.dequantize(cache),
        lambda: lkv.quantize(rows, "fp8_fnuz"),
    ):
        with pytest.raises(NotImplementedError, match=r"e4m3fnuz.*AMD"):
            call()
    assert_same_bits(case.pool.snapshot(), before)
