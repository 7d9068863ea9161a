"""GPU MODE's entry point."""

import pytest
import torch

import latentkv as lkv
from adapter_tools import graphed
from harness import reference
from harness.checker import check_result
from harness.spec import FP8_TYPES, skip_what_nvidia_lacks
from latentkv.compat import contest
from latentkv.compat.contest import custom_kernel

BATCH, LENGTH = 3, 70


def contest_input(device, q_len=1):
    torch.manual_seed(0)
    q = torch.randn(BATCH * q_len, 16, 576, device=device).bfloat16()
    rows = torch.randn(BATCH * LENGTH, 1, 576, device=device).bfloat16()
    caches = {format: lkv.quantize(rows, format) for format in ("bf16", "fp8", "mxfp4")}
    padded_scales = torch.full((256, 24), 0xFF, dtype=torch.uint8, device=device)
    padded_scales[: len(rows), :18] = caches["mxfp4"].scale[:, 0]
    kv_data = {
        "bf16": rows,
        "fp8": (caches["fp8"].data, caches["fp8"].scale),
        "mxfp4": (caches["mxfp4"].data.view(torch.float4_e2m1fn_x2), padded_scales.view(torch.float8_e8m0fnu)),
    }
    steps = torch.arange(BATCH + 1, dtype=torch.int32, device=device)
    config = dict(num_kv_heads=1, kv_lora_rank=512, v_head_dim=512, q_seq_len=q_len, sm_scale=576**-0.5)
    return (q, kv_data, steps * q_len, steps * LENGTH, config), caches


@pytest.mark.parametrize("q_len", [1, 4])
@pytest.mark.parametrize("choice", [{}, {"format": "bf16"}, {"format": "mxfp4"}], ids=["default", "bf16", "mxfp4"])
def test_attends_the_chosen_cache(device, choice, q_len):
    data, caches = contest_input(device, q_len)
    out = graphed(device, lambda: custom_kernel(data, **choice))

    rows = lkv.dequantize(caches[choice.get("format", "fp8")]).view(BATCH, LENGTH, 576)
    seen = torch.ones(BATCH, q_len, LENGTH, dtype=torch.bool, device=device).tril(LENGTH - q_len)
    expected = reference.attend(data[0].view(BATCH, q_len, 16, 576), rows, seen, 576**-0.5, 512)
    assert out.dtype == torch.bfloat16
    flat = reference.Expected(*(part.flatten(0, 1) for part in expected))
    check_result(out, None, flat, torch.arange(BATCH * q_len) // q_len)


def test_refusals():
    data, _ = contest_input("cpu")
    with pytest.raises(ValueError, match="format is 'fp16'; it must be one of bf16, fp8, mxfp4"):
        custom_kernel(data, format="fp16")
    for name, value in (("num_kv_heads", 2), ("v_head_dim", 128)):
        with pytest.raises(NotImplementedError, match=rf"config\['{name}'\] is {value}"):
            custom_kernel((*data[:4], data[4] | {name: value}))


@pytest.mark.parametrize("raw_bytes", [False, True])
@pytest.mark.parametrize("native", FP8_TYPES)
@pytest.mark.parametrize("format", FP8_TYPES)
def test_an_fp8_cache_is_what_its_dtype_says_or_else_the_gpus_own(device, monkeypatch, format, native, raw_bytes):
    read_as = native if raw_bytes else format
    skip_what_nvidia_lacks(device, format, read_as)
    monkeypatch.setattr(contest, "native_fp8_is_fnuz", lambda: native == "fp8_fnuz")
    data, _ = contest_input(device)
    q, kv_data, _, kv_indptr, config = data
    cache = lkv.quantize(kv_data["bf16"].abs(), format)  # so that no byte is NaN in either
    codes = cache.data.view(torch.uint8)
    kv_data["fp8"] = (codes if raw_bytes else cache.data, cache.scale)
    expected = lkv.decode(q, lkv.Cache(codes, read_as, cache.scale), sm_scale=config["sm_scale"], kv_indptr=kv_indptr)
    assert torch.equal(custom_kernel(data), expected)


@pytest.mark.parametrize(
    ("format", "part", "dtype"),
    [("fp8", 0, torch.float8_e5m2)]
    + [("mxfp4", part, dtype) for part in (0, 1) for dtype in (torch.float8_e5m2, torch.float8_e4m3fnuz)],
)
def test_bytes_of_another_type_are_refused(format, part, dtype):
    data, _ = contest_input("cpu")
    tensors = list(data[1][format])
    tensors[part] = tensors[part].view(dtype)
    data[1][format] = tensors
    with pytest.raises(TypeError, match="has dtype"):
        custom_kernel(data, format)
