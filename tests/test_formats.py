"""The bytes of each format: every code, the writers' corner cases, and the layouts that releases must keep."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import latentkv as lkv
from harness import formats
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import FP8_TYPES, Spec, narrow_and_wide

pytestmark = pytest.mark.every_kernel
INF, NAN = math.inf, math.nan
FP8_DTYPES = {"fp8": ml_dtypes.float8_e4m3fn, "fp8_fnuz": ml_dtypes.float8_e4m3fnuz}
both_fp8s = pytest.mark.parametrize("format", FP8_TYPES)


def assert_same_values(got, want):
    """Bit for bit, signed zeros too, but for NaN's payload."""
    want = torch.as_tensor(want, dtype=torch.float32)
    got = got.cpu().view(want.shape)
    assert_same_bits(got.isnan(), want.isnan(), "NaN")
    assert_same_bits(got.masked_fill(got.isnan(), 0), want.masked_fill(want.isnan(), 0), "values")


def as_rows(values, width=576):
    """Flat values in as many rows as they need, zeros after them."""
    values = torch.as_tensor(values).flatten()
    return torch.cat([values, values.new_zeros(-len(values) % width)]).view(-1, width)


def bytes_of(tensor):
    return formats.as_bytes(tensor).flatten().cpu()


def cast(values, dtype):
    """The codes that ml_dtypes rounds to."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.numpy().astype(dtype).view(np.uint8))


def around_ties(grid):
    """The values of a grid, the midpoints between them and the floats beside each, in both signs."""
    points = torch.cat([grid, (grid[1:].double() + grid[:-1].double()).div(2).float()])
    points = torch.cat([points, points.nextafter(torch.tensor(INF)), points.nextafter(torch.tensor(0.0))])
    return torch.cat([points, -points])


def all_mxfp4_pairs():
    """Rows of (pairs, scales) in which each scale byte meets each code, in both nibbles."""
    codes = torch.tensor([*range(16), *range(1, 16), 0], dtype=torch.uint8)
    scales = as_rows(torch.arange(256, dtype=torch.uint8), 18)
    return (codes[0::2] | codes[1::2] << 4).repeat(len(scales), 18), scales


@both_fp8s
@pytest.mark.parametrize("scale", [1.0, 0.37, 2.0**-130, 2.0**125])
def test_every_fp8_code(device, format, scale):
    codes = as_rows(torch.arange(256, dtype=torch.uint8))
    with np.errstate(over="ignore"):
        expected = codes.numpy().view(FP8_DTYPES[format]).astype(np.float32) * np.float32(scale)
    assert_same_values(lkv.dequantize(lkv.Cache(codes.to(device), format, scale)), expected)


def test_every_mxfp4_code_and_scale(device):
    pairs, scales = all_mxfp4_pairs()
    codes = np.stack([pairs.numpy() & 15, pairs.numpy() >> 4], -1).reshape(-1, 18, 32)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    with np.errstate(over="ignore"):
        expected = (values * scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)[..., None]).astype(
            np.float32
        )
    assert np.isinf(expected).any()
    assert_same_values(lkv.dequantize(lkv.Cache(pairs.to(device), "mxfp4", scales.to(device))), expected)


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_every_16_bit_code(device, format):
    data = as_rows(torch.arange(-(2**15), 2**15, dtype=torch.int16)).view(formats.DTYPES[format])
    assert_same_values(lkv.dequantize(lkv.Cache(data.to(device))), data.float())
    assert_same_bits(bytes_of(lkv.quantize(data.to(device), format).data), bytes_of(data), "a copy")


def attend_to_each_row_alone(format, planes, heads, device):
    """Decode has readers of its own. A request of one token gives back that token's latent."""
    count = len(planes["data"])
    spec = Spec(format, (1,) * count, heads=heads, page_size=4)
    case = Case(spec, device, torch.zeros(count, 576), torch.zeros(count, heads, 576), scale=1.0)
    case.pool.write(case.slots, {name: plane.to(device) for name, plane in planes.items()})
    out, _ = case.run()
    latents = formats.decode(planes, format)[:, None, :512]
    torch.testing.assert_close(out.float().cpu(), latents.expand_as(out), rtol=0, atol=0)


@narrow_and_wide
@both_fp8s
def test_decode_reads_every_finite_fp8_code(device, format, heads):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[formats.decode({"data": codes}, format).isfinite()]
    attend_to_each_row_alone(format, {"data": codes.repeat(14)[: 6 * 576].view(6, 576)}, heads, device)


@narrow_and_wide
def test_decode_reads_every_mxfp4_code_from_2_to_the_minus_40_to_2_to_the_40(device, heads):
    scales = torch.arange(127 - 42, 127 + 41, dtype=torch.uint8)[:, None].expand(-1, 18)
    attend_to_each_row_alone("mxfp4", {"data": all_mxfp4_pairs()[0][:1].expand(83, -1), "scale": scales}, heads, device)


@narrow_and_wide
@pytest.mark.parametrize("column", [0, 511, 575])
@pytest.mark.parametrize(
    ("format", "plane", "code"),
    [("fp8", "data", 0x7F), ("fp8", "data", 0xFF), ("fp8_fnuz", "data", 0x80), ("mxfp4", "scale", 0xFF)],
)
def test_decode_reads_a_single_nan_code_as_nan(device, format, plane, code, column, heads):
    case = Case(Spec(format, (70, 70), heads=heads), device)
    case.planes[plane][3, column // 32 if plane == "scale" else column] = code
    case.pool.write(case.slots, case.planes)
    out, lse = case.run()
    assert out[0].isnan().all()
    case.check(out, lse, ignore=[0])


@narrow_and_wide
@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("power_of_two_scales", [False, True])
def test_decode_reads_a_nan_code_of_fp8_ds_mla_as_nan(device, power_of_two_scales, code, heads):
    case = Case(Spec("fp8_ds_mla", (70, 70), heads=heads, power_of_two_scales=power_of_two_scales), device)
    case.planes["data"][3, 300] = code
    case.pool.write(case.slots, case.planes)
    out, lse = case.run()
    assert out[0].isnan().all()
    case.check(out, lse, ignore=[0])


@narrow_and_wide
@pytest.mark.parametrize("page_size", [3, 64])
def test_decode_reads_fp8_ds_mla_scales_of_every_length_side_by_side(device, page_size, heads):
    """Tiles whose values all fit a bf16 lie among tiles where a single block's don't."""
    spec = Spec("fp8_ds_mla", (1100, 70), heads=heads, page_size=page_size, inputs="peaked", power_of_two_scales=True)
    case = Case(spec, device)
    scales = case.planes["data"][:, 512:528].clone().view(torch.float32)
    scales[::3] *= 1.125
    for token, block in [(5, 0), (200, 3), (260, 1), (700, 2), (1099, 3), (1100, 0)]:
        scales[token, block] *= 1.2345
    case.planes["data"][:, 512:528] = scales.view(torch.uint8)
    case.pool.write(case.slots, case.planes)
    case.verify()


@both_fp8s
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_fp8_rounds_to_nearest_even(device, format, scale):
    grid = formats.E4M3[:127] if format == "fp8" else formats.FNUZ[:128]
    rows = as_rows(around_ties(grid) * scale)
    expected = cast((rows / torch.tensor(scale)).clamp(-grid[-1], grid[-1]), FP8_DTYPES[format])
    assert_same_bits(bytes_of(lkv.quantize(rows.to(device), format, scale).data), expected.flatten())


def test_fp8_corner_cases(device):
    cases = {
        0.0: 0x00,
        -1e-45: 0x80,
        2.0**-10: 0x00,
        2.0**-9: 0x01,
        465: 0x7E,
        -3e38: 0xFE,
        INF: 0x7E,
        -INF: 0xFE,
        NAN: 0x7F,
    }
    written = bytes_of(lkv.quantize(as_rows([*cases, -0.0]).to(device), "fp8", 1.0).data)
    assert written[: len(cases) + 1].tolist() == [*cases.values(), 0x80]


@pytest.mark.parametrize("exponent", [0, -125, 124])
def test_mxfp4_rounds_to_nearest_even(device, exponent):
    blocks = as_rows(around_ties(formats.E2M1[:8]), 31)
    blocks = torch.cat([torch.full((len(blocks), 1), 6.0), blocks], 1)
    rows = as_rows(blocks.double() * 2.0**exponent).float()
    cache = lkv.quantize(rows.to(device), "mxfp4")
    codes = cast((rows.double() * 2.0**-exponent).float().clamp(-6, 6), ml_dtypes.float4_e2m1fn).flatten()
    assert_same_bits(bytes_of(cache.data), codes[0::2] | codes[1::2] << 4)
    assert bytes_of(cache.scale)[: len(blocks)].tolist() == [127 + exponent] * len(blocks)


@pytest.mark.parametrize(
    ("first", "second", "scale", "pair"),
    [
        (4.0, 0.25, 127, 0x06),
        (np.nextafter(np.float32(7), np.float32(0)), -0.75, 127, 0xA7),
        (7.0, 1.0, 128, 0x16),
        (3.5, -0.0, 127, 0x86),
        (0.0, -0.0, 0, 0x80),
        (2.0**-127, -(2.0**-128), 0, 0x92),
        (1e-45, 0.0, 0, 0x00),
        (3.4e38, 1.0, 253, 0x06),
        (-INF, 1.0, 253, 0x0F),
        (1.0, NAN, 255, 0x00),
    ],
)
def test_mxfp4_scale_rule_and_corner_cases(device, first, second, scale, pair):
    row = torch.ones(1, 576)
    row[0, 32:64] = 0
    row[0, 32], row[0, 33] = float(first), second
    cache = lkv.quantize(row.to(device), "mxfp4")
    assert bytes_of(cache.scale)[:3].tolist() == [125, scale, 125]
    assert bytes_of(cache.data)[15:33].tolist() == [0x66, pair, *[0] * 15, 0x66]


@pytest.mark.parametrize(("format", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_16_bit_formats_round_to_nearest_even(device, format, dtype):
    grid = torch.arange(2**15, dtype=torch.int16).view(formats.DTYPES[format]).float()
    rows = as_rows(torch.cat([around_ties(grid[grid.isfinite()]), torch.tensor([65519.9, 65520, 3.4e38, INF, -INF])]))
    assert_same_bits(bytes_of(lkv.quantize(rows.to(device), format).data), cast(rows, dtype).flatten())
    assert bytes_of(lkv.quantize(as_rows([NAN]).to(device), format).data)[:2].tolist() == [0xFF, 0x7F]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("values", "scale", "codes"),
    [
        ([448, -1], 1, [0x7E, 0xB8]),
        ([448.001, 1], 2, [0x76, 0x30]),
        ([0, -0.0], 2.0**-126, [0x00, 0x80]),
        ([2.0**-127, 0], 2.0**-126, [0x30, 0x00]),
        ([-INF, 448], 1, [0xFE, 0x7E]),
        ([NAN, 224], 0.5, [0x7F, 0x7E]),
    ],
)
def test_fp8_ds_mla_scale_rule_and_corner_cases(device, values, scale, codes):
    written = bytes_of(lkv.quantize(as_rows(values).float().to(device), "fp8_ds_mla").data)
    assert written[:2].tolist() == codes
    assert written[512:516].view(torch.float32).item() == scale


# One row: its latent repeats (1, -2, 3, 6) and doubles every 128 columns; its rope repeats (0.5, -1.5).
PINNED = {
    "bf16": {
        "data": "803f00c04040c040" * 32
        + "004080c0c0404041" * 32
        + "804000c14041c041" * 32
        + "004180c1c0414042" * 32
        + "003fc0bf" * 32
    },
    "fp16": {
        "data": "003c00c000420046" * 32
        + "004000c40046004a" * 32
        + "004400c8004a004e" * 32
        + "004800cc004e0052" * 32
        + "003800be" * 32
    },
    "fp8": {"data": "38c0444c" * 32 + "40c84c54" * 32 + "48d0545c" * 32 + "50d85c64" * 32 + "30bc" * 32},
    "fp8_fnuz": {"data": "40c84c54" * 32 + "48d0545c" * 32 + "50d85c64" * 32 + "58e0646c" * 32 + "38c4" * 32},
    "mxfp4": {"data": "c275" * 128 + "f4" * 32, "scale": "7f7f7f7f808080808181818182828282" + "7d7d"},
    "mxfp4_rope16": {"data": "c275" * 128, "scale": "7f7f7f7f808080808181818182828282", "rope": "003fc0bf" * 32},
    "fp8_ds_mla": {"data": "68f0747c" * 128 + "0000803c0000003d0000803d0000003e" + "003fc0bf" * 32},
}


@pytest.mark.parametrize("format", PINNED)
def test_pinned_bytes(device, format):
    latent = torch.tensor([1.0, -2, 3, 6]).repeat(128) * torch.tensor([1, 2, 4, 8]).repeat_interleave(128)
    row = torch.cat([latent, torch.tensor([0.5, -1.5]).repeat(32)])[None]
    cache = lkv.quantize(row.to(device), format, 1.0 if format in FP8_TYPES else None)
    written = {name: getattr(cache, name) for name in PINNED[format]}
    for writer, planes in [("library", written), ("tests", formats.encode(row, format))]:
        assert {name: bytes_of(plane).numpy().tobytes().hex() for name, plane in planes.items()} == PINNED[format], (
            writer
        )
    assert_same_values(lkv.dequantize(cache), row)
