"""sparse_decode(lengths=, extra=): lists that end early, and a second cache under the same softmax."""

import pytest
import torch

import latentkv as lkv
from harness.checker import assert_same_bits
from harness.sparse import SparseCase, TwoCacheCase
from harness.spec import Spec, named, runs_gpu_code

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]
BASE = Spec(lengths=(300, 0, 40, 300, 200), heads=8, rope_dim=0, sink=True)


def two_caches(device, first, second, topk=(128, 200), spec=BASE, cut=True, holes=0.2, **second_changes):
    other = SparseCase(spec.but(format=second, page_size=2, seed=5, **second_changes), device, topk[1], holes)
    case = TwoCacheCase(spec.but(format=first), device, topk[0], other.cut_lists() if cut else other, holes)
    return case.cut_lists() if cut else case


@pytest.mark.small
@named({"plain": {}, "tokens": dict(q_len=3, index_bits=64, format="fp8_ds_mla"), "flat": dict(q_layout="flat")})
def test_lengths(device, changes):
    SparseCase(BASE.but(**changes), device, 200).cut_lists().verify()


@pytest.mark.small
@pytest.mark.parametrize("formats", [("fp8_ds_v4",) * 2, ("fp8_ds_v41", "nvfp4_ds_v41")], ids="+".join)
@pytest.mark.parametrize("heads", [8, 64])
def test_a_window_and_compressed_rows(device, formats, heads):
    two_caches(device, *formats, spec=BASE.but(q_len=2, heads=heads)).verify()


@pytest.mark.parametrize("formats", [("fp8_ds_v4",) * 2, ("nvfp4_ds_v41", "fp8_ds_v41")], ids="+".join)
@pytest.mark.parametrize("topk", [(0, 300), (300, 0), (1, 1), (333, 700)])
def test_many_heads_and_tokens_over_two_caches(device, formats, topk):
    two_caches(device, *formats, topk, BASE.but(lengths=(700,) * 37, heads=70), holes=0.05).verify()


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("fp8", "fp8", {}),
        ("bf16", "mxfp4", dict(heads=128, q_type="fp8")),
        ("fp16", "fp8_fnuz", dict(heads=20)),
        ("fp8_ds_v4", "fp16", dict(q_type="fp16")),
        ("nvfp4_ds_mla", "fp8_ds_mla", dict(rope_dim=64, heads=40, inputs="peaked")),
        ("mxfp4_rope16", "mxfp4_block16", dict(latent_dim=256, rope_dim=32, sink=False)),
        ("fp8", "bf16", dict(lengths=(150,) * 40, heads=1)),
    ],
)
def test_any_two_formats(device, first, second, changes):
    two_caches(device, first, second, spec=BASE.but(**changes)).verify()


@pytest.mark.parametrize(("topk", "holes"), [((0, 70), 0), ((70, 0), 0), ((0, 0), 0), ((1, 1), 0.5), ((65, 300), 1)])
def test_whole_lists_of_any_width(device, topk, holes):
    two_caches(device, "bf16", "bf16", topk, BASE.but(sink=False), cut=False, holes=holes).verify()


@pytest.mark.parametrize("exponent", [-30, 7])
def test_one_cache_far_larger_than_the_other(device, exponent):
    case = two_caches(device, "bf16", "mxfp4", cut=False, exponent=exponent)
    case.random = False
    case.verify()


@pytest.mark.parametrize("heads", [8, 64])
def test_batch_invariant_whatever_the_lists_widths(device, heads):
    spec = BASE.but(lengths=(700,) * 5, heads=heads, batch_invariant=True)
    case = two_caches(device, "fp8_ds_v4", "fp8_ds_v4", (130, 640), spec)
    out, lse = case.verify()
    cache, indices, lengths = case.arguments["extra"]
    for token in range(5):
        own = slice(token, token + 1)
        alone = {name: case.arguments[name][own] for name in ("indices", "lengths")}
        alone["extra"] = (cache, torch.nn.functional.pad(indices[own], (0, 999)), lengths[own])
        got = case.call(q=case.q[own], return_lse=True, **alone)
        assert_same_bits((got[0][0], got[1][0]), (out[own], lse[own]))


@pytest.mark.small
@pytest.mark.parametrize("in_second", [False, True])
@pytest.mark.parametrize(("name", "value"), [("lengths", -1), ("lengths", 201), ("indices", 2**31 - 1)])
@pytest.mark.parametrize("heads", [8, 64])
def test_a_bad_value(device, name, value, in_second, heads):
    case = two_caches(device, "fp8_ds_v4", "fp8_ds_v4", spec=BASE.but(heads=heads))
    lists = (case.second if in_second else case).arguments
    lists["lengths"][3], lists["indices"][3, 0, 0] = 1, -1
    lists[name][3].view(-1)[0] = value
    with pytest.raises(ValueError, match=f"^{'extra_' * in_second}{name} has {value}"):
        case.launch(validate=runs_gpu_code(device))
    if runs_gpu_code(device):
        out, lse = case.run()
        assert out[3].isnan().all()
        assert lse[3].isnan().all()
        case.check(out, lse, ignore=[3])


def test_refusals(device):
    case = two_caches(device, "bf16", "bf16")
    cache, indices, lengths = case.arguments["extra"]
    wider = lkv.Cache(torch.zeros(4, 576, dtype=torch.bfloat16, device=device))
    for changes, error, message in [
        (dict(extra=cache), TypeError, "extra is of type Cache"),
        (dict(extra=(cache.data, indices)), TypeError, r"extra\[0\] is of type Tensor"),
        (dict(extra=(cache, None)), ValueError, "extra_indices is missing"),
        (dict(extra=(cache, indices[1:])), ValueError, "extra_indices has shape"),
        (dict(extra=(cache, indices, lengths[1:])), ValueError, "extra_lengths has shape"),
        (dict(extra=(wider, indices)), ValueError, r"extra_cache has rows of 512 \+ 64"),
        (dict(lengths=lengths.float()), TypeError, "lengths has dtype float32"),
        (dict(out=cache.data.flatten()[: 5 * 8 * 512].view(5, 1, 8, 512)), ValueError, "overlaps extra_cache.data"),
    ]:
        with pytest.raises(error, match=message):
            case.call(**changes)
