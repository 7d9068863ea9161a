"""What `append` writes on an NVIDIA GPU, against vLLM's own writers, byte for byte.

Most of those also rotate or normalize a row. They get angles of 0, and norms that change nothing.
"""

import importlib

import pytest
import torch

import latentkv as lkv

if not torch.cuda.is_available() or torch.version.hip:
    pytest.skip("no NVIDIA GPU", allow_module_level=True)
ops = pytest.importorskip("vllm._custom_ops")
triton, tl = (pytest.importorskip(name) for name in ("triton", "triton.language"))

TOKENS, PAGES, PAGE_SIZE = 2000, 32, 64
HAS_E2M1 = torch.cuda.get_device_capability() >= (10, 0)
WIDTHS = {"fp8_ds_mla": 576, "nvfp4_ds_mla": 576, "fp8_index": 128, "mxfp4_index": 128}


def rows_for(format, least_exponent=-24):
    """Rows of every size, among them blocks of zeros, and largest values on and beside the edges of a scale."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(TOKENS, WIDTHS.get(format, 512), generator=generator)
    edges = torch.tensor([6, 6 + 2**-5, 6 - 2**-5, 7, 7 + 2**-5, 7 - 2**-5, 8, 8 - 2**-5])
    rows[::2, 5::16] = edges[torch.randint(len(edges), (TOKENS // 2, 1), generator=generator)]
    rows *= torch.randint(least_exponent, 13, (TOKENS, 1), generator=generator).float().exp2()
    rows[::7, 32:96] = 0
    return rows.bfloat16().cuda()


def no_rotation():
    """Positions, and a table of cosines and sines."""
    cos_sin = torch.cat([torch.ones(1, 32), torch.zeros(1, 32)], 1)
    return torch.zeros(TOKENS, dtype=torch.int64, device="cuda"), cos_sin.cuda()


@triton.jit
def e2m1_code(x):
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
    code += (size >= 1.75).to(tl.int32) + (size > 2.5).to(tl.int32)
    code += (size >= 3.5).to(tl.int32) + (size > 5.0).to(tl.int32)
    return code + 8 * (x.to(tl.int32, bitcast=True) < 0).to(tl.int32)


@triton.jit
def e2m1_pair(low, high):
    return (e2m1_code(low) + 16 * e2m1_code(high)).to(tl.uint8)


def v41_module(name, monkeypatch):
    """Before Blackwell, its one instruction that rounds to e2m1 is replaced."""
    module = importlib.import_module(f"vllm.models.deepseek_v41.common.ops.{name}")
    if not HAS_E2M1:
        monkeypatch.setattr(module, "_fp32x2_to_fp4x2", e2m1_pair)
    return module


def assert_same_bytes(format, rows, write):
    """`write(rows, pages, slots)` is vLLM's. Bytes that neither writes are compared too."""
    slots = torch.randperm(PAGES * PAGE_SIZE, generator=torch.Generator().manual_seed(1))[:TOKENS].cuda()
    slots[3] = -1
    ours = lkv.Cache.empty(PAGES, PAGE_SIZE, format, "cuda")
    theirs = lkv.Cache(ours.data.fill_(0x2A).clone(), format)
    lkv.append(ours, rows, slots)
    write(rows, theirs.data, slots)
    differs = ours.data != theirs.data
    wrong_rows = (lkv.gather(ours, slots) != lkv.gather(theirs, slots)).any(1)
    assert not differs.any(), (
        f"{int(differs.sum())} bytes differ, and the values of {int(wrong_rows.sum())} rows, whose largest are "
        f"{rows[wrong_rows].abs().amax(1)[:8].tolist()}. At {differs.nonzero()[:8].tolist()} we write "
        f"{ours.data[differs][:8].tolist()}, and vLLM {theirs.data[differs][:8].tolist()}"
    )


@pytest.mark.parametrize("format", ["fp8_ds_v4", "fp8_ds_v41"])
def test_v4s_window(format):
    def write(rows, pages, slots):
        q = rows.new_zeros(TOKENS, 64, 512)
        torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
            q, rows, pages.flatten(1), slots, *no_rotation(), 64, 1e-6, PAGE_SIZE, False, format == "fp8_ds_v41"
        )

    assert_same_bytes(format, rows_for(format), write)


@pytest.mark.parametrize("format", ["fp8_ds_v4", "fp8_ds_v41", "nvfp4_ds_v41"])
def test_v4s_compressed_rows(format, monkeypatch):
    insert = v41_module("fused_compress_quant_cache", monkeypatch).rope_quant_insert
    assert_same_bytes(format, rows_for(format), lambda rows, *place: insert(rows, *no_rotation(), *place, 1))


@pytest.mark.parametrize(
    "format",
    ["fp8_ds_mla", pytest.param("nvfp4_ds_mla", marks=pytest.mark.skipif(not HAS_E2M1, reason="needs Blackwell"))],
)
def test_v32s_rows(format):
    def write(rows, pages, slots):
        latent, rope = (part.contiguous() for part in rows.split([512, 64], 1))
        ops.concat_and_cache_mla(latent, rope, pages, slots, format, torch.ones(1, device="cuda"))

    # In 656 bytes vLLM's scales stop at 2^-13, which flushes small blocks, and ours go on down.
    assert_same_bytes(format, rows_for(format, least_exponent=-4 if format == "fp8_ds_mla" else -24), write)


def test_v32s_index_keys():
    assert_same_bytes(
        "fp8_index", rows_for("fp8_index"), lambda *all: ops.indexer_k_quant_and_cache(*all, 128, "ue8m0")
    )


@pytest.mark.parametrize("format", ["fp8_index", "mxfp4_index"])
def test_v41s_index_keys(format, monkeypatch):
    module = v41_module("indexer_k_store", monkeypatch)
    monkeypatch.setattr(module, "mqa_logits_use_mx_scales", lambda: False)  # Blackwell's fp8 keys are another format
    # The norm's epsilon swamps the mean square, and its weights undo that.
    norm = (torch.full((128,), 2.0**30, device="cuda"), 2.0**60)

    def write(rows, pages, slots):
        module.indexer_k_norm_rope_store(rows, *no_rotation(), *norm, pages, slots, 1, format == "mxfp4_index")

    assert_same_bytes(format, rows_for(format), write)
