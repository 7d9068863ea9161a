"""Cache, quantize, dequantize and append."""

import pytest
import torch

import latentkv as lkv
from harness import formats
from harness.checker import assert_same_bits
from harness.inputs import draw_inputs
from harness.memory import Guarded, make_pool
from harness.spec import (
    ENGINE_FORMATS,
    FIXED_WIDTHS,
    FORMATS,
    FP8_TYPES,
    INDEX_FORMATS,
    Spec,
    every_format,
    named,
    runs_gpu_code,
)

pytestmark = pytest.mark.every_kernel
with_fp32 = pytest.mark.parametrize("format", [*FORMATS, "fp32"])
LAYOUTS = {
    "packed": pytest.param(dict(), marks=pytest.mark.small),
    "gaps": pytest.param(
        dict(page_size=24, page_gap=48, row_gap=16, scale_gap=6, paged_scales=True), marks=pytest.mark.small
    ),
    "tokens": dict(page_size=1, cache_axes=2, scale_gap=1, scale_offset=1, raw_bytes=True, scale_tensors=True),
    "kv_head_axis": dict(page_size=3, cache_axes=4, index_bits=64),
    "narrow": pytest.param(dict(latent_dim=256, rope_dim=32), marks=pytest.mark.extended),
    "no_rope": pytest.param(dict(rope_dim=0), marks=pytest.mark.extended),
    "separate_rope": pytest.param(dict(separate_rope=True, row_gap=32), marks=pytest.mark.extended),
}

ENGINE_LAYOUTS = {
    "packed": dict(),
    "pages_of_2": dict(page_size=2, page_gap=48, row_gap=16, scale_gap=3, paged_scales=True, cache_axes=4),
    "pages_of_5": dict(page_size=5, latent_dim=256, rope_dim=32),
    "tokens": dict(page_size=1, cache_axes=2),
}
ENGINE_SPECS = {
    f"{format}-{layout}": Spec(format, **changes)
    for format in (*ENGINE_FORMATS, *INDEX_FORMATS)
    for layout, changes in ENGINE_LAYOUTS.items()
} | {f"{format}-split": Spec(format, page_size=6, split_pages=True) for format in FIXED_WIDTHS if "v41" in format}


def rows_for(spec, count, device):
    return draw_inputs(spec.but(lengths=(count,), inputs="outliers"), device)[0]


def pool_for(spec, device, slots=200):
    spec.skip_unless_valid_on(device)
    if spec.format == "fp8_ds_mla" and spec.latent_dim == 256 and runs_gpu_code(device):
        pytest.skip("such rows are no multiple of 16 bytes")
    return make_pool(spec.but(power_of_two_scales=True), -(-slots // spec.page_size), device, scale=0.0731)


def shuffled_slots(count, total, device, bits=32):
    slots = torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count]
    return slots.to(device, torch.int32 if bits == 32 else torch.int64)


def assert_append_writes(pool, kv, slots, rows, landed=slice(None)):
    """Appending `kv` stores rows[landed], and changes no other byte."""
    lkv.append(pool.cache, kv, slots)
    written = pool.snapshot()
    pool.poison()
    pool.write(slots[landed], pool.encode(rows[landed].float()))
    assert_same_bits(written, pool.snapshot(), f"bytes of {pool.spec}")


@with_fp32
@named(LAYOUTS)
def test_append(device, format, changes):
    spec = Spec(format, **changes)
    rows, slots = rows_for(spec, 77, device).bfloat16(), shuffled_slots(77, 200, device, spec.index_bits)
    slots[[0, 40, 76]] = torch.tensor([-1, -2, -(2**31)], dtype=slots.dtype, device=device)
    assert_append_writes(pool_for(spec, device), rows, slots, rows, slots >= 0)


@with_fp32
@named(LAYOUTS)
def test_dequantize(device, format, changes):
    pool = pool_for(Spec(format, **changes), device)
    shape = (pool.pages, pool.spec.page_size, pool.spec.width)
    slots = torch.arange(shape[0] * shape[1], device=device)
    pool.spec = pool.spec.but(power_of_two_scales=False)
    pool.write(slots, pool.encode(rows_for(pool.spec, len(slots), device)))
    assert_same_bits(lkv.dequantize(pool.cache), pool.values_at(slots).view(shape))


@pytest.mark.small
@pytest.mark.extended
@pytest.mark.parametrize("spec", ENGINE_SPECS.values(), ids=ENGINE_SPECS)
def test_an_engines_format_is_written_and_read_in_place(device, spec):
    pool = pool_for(spec, device)
    rows, slots = rows_for(spec, 77, device).bfloat16(), shuffled_slots(77, 200, device)
    slots[40] = -1
    assert_append_writes(pool, rows, slots, rows, slots >= 0)
    written = slots[slots >= 0]
    assert_same_bits(lkv.dequantize(pool.cache).flatten(0, 1)[written], pool.values_at(written))


@pytest.mark.small
@pytest.mark.parametrize("format", [*FORMATS, "fp32", *ENGINE_FORMATS, *INDEX_FORMATS])
def test_gather(device, format):
    pool = pool_for(Spec(format, page_size=5, page_gap=48, paged_scales=True), device)
    written = shuffled_slots(40, 200, device, 64)
    pool.write(written, pool.encode(rows_for(pool.spec, 40, device)))
    slots = torch.cat([written, written[:3], written[:2] - 2**40])
    expected = pool.values_at(slots.clamp(min=0)).masked_fill(slots[:, None] < 0, 0)
    assert_same_bits(lkv.gather(pool.cache, slots), expected.bfloat16())
    for dtype in (torch.float16, torch.float32):
        out = Guarded((len(slots),), pool.spec.width, dtype, device, "wide")
        assert lkv.gather(pool.cache, slots, out.tensor) is out.tensor
        assert_same_bits(out.tensor, expected.to(dtype))
        assert not out.stray_writes()
    assert lkv.gather(pool.cache, slots[:0]).shape == (0, pool.spec.width)


@pytest.mark.small
def test_gather_of_a_slot_past_the_end(device):
    cache, slots = lkv.quantize(torch.ones(4, 576, device=device), "mxfp4"), torch.tensor([3, 4], device=device)
    with pytest.raises(ValueError, match=r"slots\[1\] is 4"):
        lkv.gather(cache, slots, validate=runs_gpu_code(device))
    if runs_gpu_code(device):
        rows = lkv.gather(cache, slots)
        assert (rows[0] == 1).all()
        assert rows[1].isnan().all()


@every_format
@pytest.mark.parametrize("source", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("layout", ["sliced", "pair", "unaligned"])
def test_append_takes_any_source(device, format, source, layout):
    spec = Spec(format)
    rows = rows_for(spec, 33, device).to(formats.DTYPES[source])
    margin = 1 if layout == "unaligned" else 64
    kv = torch.nn.functional.pad(rows, (margin, 2 * margin), value=torch.nan)[:, margin : margin + 576]
    kv = (kv[:, :512], rows[:, 512:].contiguous()) if layout == "pair" else kv
    assert_append_writes(pool_for(spec, device), kv, shuffled_slots(33, 200, device), rows)


@every_format
@pytest.mark.parametrize("count", [0, 1, 3000])
def test_append_of_any_count(device, format, count):
    spec = Spec(format, page_size=16)
    rows = rows_for(spec, count, device).bfloat16()
    assert_append_writes(pool_for(spec, device, 3008), rows, shuffled_slots(count, 3008, device), rows)


@every_format
def test_a_slot_written_twice_spares_its_neighbours(device, format):
    pool = pool_for(Spec(format), device)
    rows, slots = rows_for(pool.spec, 64, device), torch.full((64,), 7, device=device)
    lkv.append(pool.cache, rows, slots)
    assert pool.values_at(slots[:1]).isfinite().all()
    pool.write(slots[:1], dict.fromkeys(pool.planes, formats.nan_byte(format)))
    assert (pool.snapshot() == formats.nan_byte(format)).all()


@pytest.mark.small
@every_format
@pytest.mark.parametrize("bad", [256, 2**31 - 1, 2**32 + 3, 2**63 - 1])
def test_a_slot_past_the_end(device, format, bad):
    pool = pool_for(Spec(format), device)
    rows, slots = rows_for(pool.spec, 3, device), torch.tensor([255, bad, 0], device=device)
    if runs_gpu_code(device):
        assert_append_writes(pool, rows, slots, rows, [0, 2])
        return
    with pytest.raises(ValueError, match=rf"slots.*{bad}"):
        lkv.append(pool.cache, rows, slots)
    assert (pool.snapshot() == formats.nan_byte(format)).all()


@with_fp32
@pytest.mark.parametrize("shape", [(5, 16), (37,), (0,)], ids=str)
@pytest.mark.parametrize("source", ["bf16", "fp32"])
def test_quantize(device, format, shape, source):
    spec = Spec(format)
    spec.skip_unless_valid_on(device)
    rows = rows_for(spec, torch.Size(shape).numel(), device).to(formats.DTYPES[source])
    cache = lkv.quantize(rows.view(*shape, 576), format)
    assert (cache.format, cache.data.device.type) == (format, device)
    scale = 16 * formats.fp8_scale_of(rows.float()) if len(rows) else 1.0
    scale *= 2 if format == "fp8_fnuz" else 1
    planes = formats.encode(rows.float(), format, scale=scale)
    for name, plane in planes.items():
        assert_same_bits(formats.as_bytes(getattr(cache, name)).view(plane.shape), plane, name)
    expected = formats.decode(planes, format, scale=scale).view(*(*shape, 1)[:2], 576)
    assert_same_bits(lkv.dequantize(cache), expected)


def test_quantize_with_a_scale_tensor(device):
    rows, scale = rows_for(Spec(), 9, device), torch.tensor([0.02], device=device)
    cache = lkv.quantize(rows, "fp8", scale)
    assert_same_bits(formats.as_bytes(cache.data).view(9, 576), formats.encode_e4m3(rows, 0.02))
    assert cache.scale.data_ptr() == scale.data_ptr()


@pytest.mark.parametrize(
    ("format", "size"),
    [("bf16", 1152), ("fp16", 1152), ("fp8", 576), ("mxfp4", 306), ("mxfp4_rope16", 400), ("fp8_ds_mla", 656)],
)
def test_an_empty_cache(device, format, size):
    cache = lkv.Cache.empty(3, 16, format, device=device, scale=1.0 if format == "fp8" else None)
    planes = [
        plane for plane in (cache.data, cache.rope, cache.scale if "mxfp4" in format else None) if plane is not None
    ]
    assert (cache.format, cache.data.shape[:2]) == (format, (3, 16))
    assert {plane.device.type for plane in planes} == {device}
    assert sum(plane.nbytes for plane in planes) == 3 * 16 * size
    rows = rows_for(Spec(), 48, device)
    lkv.append(cache, rows, torch.arange(48, device=device))
    assert_same_bits(lkv.dequantize(cache).view(48, 576), formats.decode(formats.encode(rows, format), format))


@every_format
def test_a_cache_gives_back_what_it_wraps(device, format):
    tensors = pool_for(Spec(format, scale_tensors=True), device).tensors()
    cache = lkv.Cache(format=format, **tensors)
    assert all(getattr(cache, name) is tensors.get(name) for name in ("data", "scale", "rope"))


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp32", *FP8_TYPES, "mxfp4"])
def test_the_format_is_inferred_from_the_dtype(device, format):
    assert lkv.Cache(**pool_for(Spec(format), device).tensors()).format == format
