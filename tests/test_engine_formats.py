"""The formats of DeepSeek V4 and V4.1, NVFP4, SGLang's blocks of 16 and index keys: their bytes, and decode on them."""

import math

import pytest
import torch

import latentkv as lkv
from harness import engine_formats, formats
from harness.cases import Case, verify
from harness.checker import assert_same_bits
from harness.memory import make_pool
from harness.sparse import SparseCase
from harness.spec import ENGINE_FORMATS, INDEX_FORMATS, Spec, named

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]
attended = pytest.mark.parametrize("format", ENGINE_FORMATS)
written = pytest.mark.parametrize("format", [*ENGINE_FORMATS, *INDEX_FORMATS])


@written
def test_ties_and_every_size_of_block(device, format):
    spec, generator = Spec(format), torch.Generator().manual_seed(0)
    rows = torch.randint(-56, 57, (300, spec.width), generator=generator).float()
    rows *= torch.arange(-150, 150).clamp(max=120).double().exp2()[:, None]
    rows[::7, :128], rows[::5, 3] = 0, -0.0
    pool, slots = make_pool(spec, 5, device), torch.arange(300, device=device)
    lkv.append(pool.cache, rows.to(device), slots)
    for name, plane in engine_formats.encode(rows, format).items():
        assert_same_bits(pool.bytes_at(slots)[name].cpu(), plane, name)


@written
def test_nan_is_never_lost(device, format):
    rows = torch.ones(3, Spec(format).width, device=device)
    rows[0, 5] = rows[2, -1] = math.nan
    values = lkv.dequantize(lkv.quantize(rows, format))[:, 0]
    assert values[rows.isnan()].isnan().all()
    assert values[1].isfinite().all()


# A page of two rows. The first repeats (1, -2, 3, 6) and doubles at column 16; the second is zeros.
PINNED = {
    "fp8_ds_v4": "60e86c74" * 4
    + "68f0747c" * 108
    + "004080c0c0404041" * 16
    + "00" * 576
    + "7a" * 7
    + "00"
    + "69" * 7
    + "00",
    "fp8_ds_v41": "60e86c74" * 4 + "68f0747c" * 124 + "7a" * 16 + "00" * 512 + "69" * 16,
    "nvfp4_ds_v41": "c275" * 128 + "38" + "40" * 31 + "00" * 256 + "01" * 32,
    "nvfp4_ds_mla": "c275" * 128 + "40c84c54" * 16 + "38" + "40" * 31 + "00" * 320 + "01" * 32,
    "mxfp4_block16": "c275" * 144 + "00" * 288 + "7f" + "80" * 35 + "5e" * 36,
    "fp8_index": "60e86c74" * 4 + "68f0747c" * 28 + "00" * 128 + "0000003d" + "00008034",
    "mxfp4_index": "a153" * 4 + "c275" * 28 + "00" * 64 + "80" * 4 + "01" * 4,
}


@written
def test_pinned_bytes(device, format):
    rows = torch.zeros(1, 2, Spec(format).width)
    rows[0, 0] = torch.tensor([2.0, -4, 6, 12]).repeat(rows.shape[-1] // 4)
    rows[0, 0, :16] /= 2
    cache = lkv.quantize(rows.to(device), format)
    planes = [plane.cpu().numpy().tobytes() for plane in (cache.data, cache.scale) if plane is not None]
    assert b"".join(planes).hex() == PINNED[format]
    assert torch.equal(lkv.dequantize(cache).cpu(), rows)


@pytest.mark.small
@attended
@pytest.mark.parametrize("heads", [8, 64])
def test_decode(device, format, heads):
    verify(Spec(format, heads=heads, page_size=5, inputs="outliers", sink=True), device)


@attended
@named(
    {
        "draft_tokens": dict(q_len=(3, 0, 2), heads=12, inputs="peaked", page_size=2, page_gap=560, cache_axes=4),
        "fp16_query": dict(q_type="fp16", addressing="indices", page_size=1, row_gap=16, scale_gap=1),
        "fp8_query": dict(q_type="fp8", batch_invariant=True, lengths=(700, 3)),
        "narrow": dict(latent_dim=256, rope_dim=32),
    }
)
def test_options(device, format, changes):
    verify(Spec(format, **changes), device)


@attended
def test_sparse_decode(device, format):
    SparseCase(Spec(format, (200, 0, 9), q_len=2, page_size=2, split_pages="v41" in format), device, 150).verify()


@pytest.mark.parametrize("format", ["fp8_ds_v4", "fp8_ds_v41", "mxfp4_block16"])
@pytest.mark.parametrize("exponent", [-18, 37])
def test_far_from_1(device, format, exponent):
    verify(Spec(format, exponent=exponent), device)


@attended
@pytest.mark.parametrize("heads", [1, 17])
def test_decode_reads_every_finite_code_under_every_scale_in_range(device, format, heads):
    """A request of one token gives back that token's values."""
    count, generator = 128, torch.Generator().manual_seed(0)
    spec = Spec(format, (1,) * count, heads=heads, page_size=4)
    case = Case(spec, device, torch.zeros(count, spec.width), torch.zeros(count, heads, spec.width))
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes[formats.E4M3.isfinite()]
    choices = {"data": finite, "scale": finite if format.startswith("nvfp4") else codes[127 - 40 : 127 + 33]}
    planes = {
        name: choices[name][torch.randint(len(choices[name]), plane.shape, generator=generator)]
        for name, plane in case.planes.items()
    }
    if format == "fp8_ds_v4":
        planes["data"][:, 448:] = formats.as_bytes(torch.randn(count, 64, generator=generator).bfloat16())
        planes["scale"][:, 7] = 0xFF
    case.pool.write(case.slots, {name: plane.to(device) for name, plane in planes.items()})
    expected = engine_formats.decode(planes, format)[:, None, :512].expand(-1, heads, -1)
    torch.testing.assert_close(case.run()[0].float().cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "plane", "byte", "code"),
    [
        *((format, "scale", byte, 0xFF) for format in ENGINE_FORMATS for byte in (0, 6)),
        ("nvfp4_ds_v41", "scale", 31, 0x7F),
        ("mxfp4_block16", "scale", 35, 0xFF),
        ("fp8_ds_v4", "data", 447, 0x7F),
        ("fp8_ds_v41", "data", 511, 0xFF),
        ("nvfp4_ds_mla", "data", 319, 0x7F),
    ],
)
@pytest.mark.parametrize("heads", [16, 64])
def test_decode_reads_a_single_nan_code_as_nan(device, format, plane, byte, code, heads):
    case = Case(Spec(format, (70, 70), heads=heads), device)
    case.planes[plane][3, byte] = code
    case.pool.write(case.slots, case.planes)
    out, lse = case.run()
    assert out[0].isnan().all()
    case.check(out, lse, ignore=[0])


@pytest.mark.parametrize(
    ("name", "row", "options", "message"),
    [
        ("fp8_ds_v4", 576, {}, "its last axis must be 584"),
        ("fp8_ds_v41", 512, {}, "must be 528 without cache.scale, or 512 with it"),
        ("nvfp4_ds_mla", 352, dict(latent_dim=256), "in nvfp4_ds_mla it must be 512"),
        ("fp8_index", 132, dict(scale=1.0), "fp8_index takes none"),
    ],
)
def test_a_size_that_fits_no_layout(device, name, row, options, message):
    with pytest.raises(ValueError, match=message):
        lkv.Cache(torch.zeros(2, 4, row, dtype=torch.uint8, device=device), name, **options)


def test_a_split_page_has_no_gaps_between_its_rows(device):
    with pytest.raises(ValueError, match="it must be 584, since a page holds all its codes"):
        lkv.Cache(torch.zeros(2, 4, 592, dtype=torch.uint8, device=device)[..., :584], "fp8_ds_v4")
