"""sparse_decode: a list of slots for each query token."""

import pytest
import torch

from harness.checker import assert_same_bits
from harness.sparse import SparseCase
from harness.spec import (
    Spec,
    every_format,
    named,
    runs_gpu_code,
)

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]


@pytest.mark.small
@every_format
@pytest.mark.parametrize(("heads", "topk"), [(16, 150), (72, 65)])
def test_small(device, format, heads, topk):
    SparseCase(Spec(format, (200, 0, 9), heads=heads), device, topk).verify()


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_ds_mla"])
@pytest.mark.parametrize(("topk", "holes"), [(0, 0), (1, 0), (63, 0.3), (64, 0), (129, 1), (2048, 0), (2048, 0.995)])
def test_list_lengths_and_holes(device, format, topk, holes):
    SparseCase(Spec(format, (2500, 40), inputs="peaked"), device, topk, holes).verify()


@every_format
@named(
    {
        "tokens": dict(q_len=3, heads=5, index_bits=64),
        "flat": dict(q_layout="flat", page_size=1, cache_axes=2),
        "wide": dict(q_len=2, heads=128, power_of_two_scales=True),
        "strided": dict(q_len=2, q_layout="pair", out_layout="wide", page_size=24, page_gap=48, paged_scales=True),
        "sink": dict(sink=True, heads=64),
        "fp8_query": dict(q_type="fp8", scale_gap=6),
    }
)
def test_options(device, format, changes):
    SparseCase(Spec(format, (400, 0, 30), **changes), device, 300).verify()


@pytest.mark.parametrize("widths", [(512, 0), (256, 32)], ids=str)
def test_widths(device, widths):
    SparseCase(Spec(latent_dim=widths[0], rope_dim=widths[1]), device, 100).verify()


@pytest.mark.parametrize("live", [slice(0, 3), slice(1000, 1003), slice(2045, 2048)], ids=["first", "middle", "last"])
def test_whole_tiles_of_holes(device, live):
    case = SparseCase(Spec("fp8_ds_mla", (2048,)), device, 2048, holes=0)
    indices = case.arguments["indices"]
    kept = indices[..., live].clone()
    indices.fill_(-1)[..., live] = kept
    case.verify()


def test_a_slot_listed_twice_counts_twice(device):
    case = SparseCase(Spec(lengths=(100,)), device, 100, holes=0)
    case.arguments["indices"][..., :50] = case.arguments["indices"][..., -1:]
    case.verify()


def test_indices_sliced_from_a_wider_tensor(device):
    case = SparseCase(Spec(q_len=2), device, 70)
    case.verify(indices=torch.nn.functional.pad(case.arguments["indices"], (1, 2), value=2**30)[..., 1:-2])


def test_empty_batch(device):
    SparseCase(Spec(lengths=()), device, 64).verify()


@pytest.mark.small
@pytest.mark.parametrize("beyond", [0, 2**32])
def test_a_slot_past_the_cache(device, beyond):
    case = SparseCase(Spec("fp8_ds_mla", index_bits=64), device, 100)
    case.arguments["indices"][1, 0, 70] = beyond or case.pool.pages * 64
    with pytest.raises(ValueError, match="indices"):
        case.launch(validate=runs_gpu_code(device))
    if runs_gpu_code(device):
        out, lse = case.run()
        assert out[1].isnan().all()
        assert lse[1].isnan().all()
        case.check(out, lse, ignore=[1])


@pytest.mark.parametrize("heads", [16, 128])
def test_batch_invariant(device, heads):
    case = SparseCase(Spec("fp8_ds_mla", (700,) * 9, heads=heads, batch_invariant=True), device, 640)
    out, lse = case.verify()
    alone = case.call(q=case.q[4:5], indices=case.arguments["indices"][4:5], return_lse=True)
    assert_same_bits((alone[0][0], alone[1][0]), (out[4:5], lse[4:5]))


@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (128, 2)])
def test_serving_size(cuda, heads, q_len):
    spec = Spec("fp8_ds_mla", (2500,) * 128, heads=heads, q_len=q_len, power_of_two_scales=q_len == 2)
    SparseCase(spec, cuda, 2048, holes=0.02).verify()
