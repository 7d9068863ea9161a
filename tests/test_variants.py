"""Other widths, the mixed formats, a rope tensor of its own, and sinks."""

import math

import pytest
import torch

import latentkv as lkv
from harness.cases import Case, verify
from harness.checker import assert_same_bits, check_result
from harness.spec import (
    BASIC_FORMATS,
    MIXED_FORMATS,
    Spec,
    named,
    runs_gpu_code,
)

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]

CALLS = {
    "tails": pytest.param(dict(lengths=(1, 0, 65, 130)), marks=pytest.mark.small),
    "split_wide": pytest.param(dict(lengths=(330,), heads=24, q_len=3, page_size=16), marks=pytest.mark.small),
    "shuffled_tokens": dict(page_size=1, addressing="indices", scale_gap=3, scale_offset=1, heads=5, q_type="fp8"),
    "strided": dict(page_size=24, page_gap=32, row_gap=16, paged_scales=True, raw_bytes=True, q_layout="wide"),
    "ragged": dict(lengths=(2500, 2, 70), q_len=(4, 3, 1), heads=40, padding=1, inputs="peaked"),
    "many_heads": dict(lengths=(700, 63), heads=128, q_len=2, power_of_two_scales=True, inputs="outliers"),
}


@named(CALLS)
@pytest.mark.parametrize("widths", [(512, 0), (256, 64), (256, 32)], ids=str)
@pytest.mark.parametrize("format", BASIC_FORMATS)
def test_widths(device, format, widths, changes):
    verify(Spec(format, latent_dim=widths[0], rope_dim=widths[1], **changes), device)


@named(CALLS)
@pytest.mark.parametrize("format", MIXED_FORMATS)
def test_mixed_formats(device, format, changes):
    verify(Spec(format, **changes), device)


@pytest.mark.small
@pytest.mark.parametrize("q_type", ["fp16", "fp32"])
@pytest.mark.parametrize("format", MIXED_FORMATS)
def test_mixed_formats_with_other_queries(device, format, q_type):
    verify(Spec(format, q_type=q_type, q_layout="pair", inputs="peaked"), device)


@named(CALLS)
@pytest.mark.parametrize("format", MIXED_FORMATS)
def test_mixed_formats_without_a_rope_part(device, format, changes):
    verify(Spec(format, rope_dim=0, **changes), device)


@pytest.mark.parametrize("rope_dim", [32, 64])
def test_mxfp4_rope16_at_latent_256(device, rope_dim):
    verify(Spec("mxfp4_rope16", latent_dim=256, rope_dim=rope_dim), device)


@named(CALLS)
@pytest.mark.parametrize("format", [*BASIC_FORMATS, "fp8_ds_mla"])
def test_separate_rope(device, format, changes):
    verify(Spec(format, separate_rope=True, **changes), device)


@pytest.mark.parametrize("widths", [(32, 0), (32, 32), (96, 64), (160, 96), (1024, 128)], ids=str)
@pytest.mark.parametrize("format", [*BASIC_FORMATS, "fp32"])
def test_any_multiples_of_32_on_the_cpu_only(device, format, widths):
    case = Case(Spec(format, latent_dim=widths[0], rope_dim=widths[1], heads=7, q_len=2), device)
    if not runs_gpu_code(device):
        case.verify()
        return
    with pytest.raises(NotImplementedError, match=r"(?s)512 \+ 64.*256 \+ 32"):
        case.call()


@named(CALLS)
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4", "fp8_ds_mla"])
def test_sink(device, format, changes):
    verify(Spec(format, sink=True, **changes), device)


@pytest.mark.parametrize("heads", [16, 64])
def test_extreme_sinks(device, heads):
    case = Case(Spec(lengths=(3000, 0, 5), sink=True, heads=heads), device)
    case.arguments["sink"][:4] = torch.tensor([-math.inf, -200, 200, 0])
    case.verify()


@pytest.mark.small
@pytest.mark.parametrize(("format", "heads"), [("bf16", 16), ("fp8", 64), ("fp8_ds_v4", 16), ("fp8_ds_v4", 64)])
def test_an_infinite_sink_outside_lse_leaves_zeros(device, format, heads):
    case = Case(Spec(format, (300, 0, 5), heads=heads), device)
    out, lse = case.call(sink=torch.full((heads,), math.inf, device=device), sink_in_lse=False, return_lse=True)
    assert not out.any()
    assert_same_bits(lse, case.call(return_lse=True)[1])


def test_a_sink_of_minus_infinity_is_no_sink(device):
    case = Case(Spec(lengths=(3000, 0, 5)), device)
    case.verify(sink=torch.full((16,), -math.inf, device=device))


def test_an_empty_row_with_a_sink_has_the_sink_as_its_lse(device):
    case = Case(Spec(lengths=(0,), sink=True), device)
    out, lse = case.run()
    assert_same_bits(out.abs(), torch.zeros_like(out))
    torch.testing.assert_close(lse[0], case.arguments["sink"])


def test_one_shard_gets_the_sink(device):
    case = Case(Spec(lengths=(192, 192), sink=True), device)
    table, lengths = case.arguments["block_table"], case.arguments["seq_lens"]
    first = case.call(seq_lens=lengths - 128, return_lse=True)
    rest = case.call(block_table=table[:, 1:], seq_lens=lengths - 64, sink=None, return_lse=True)
    out, lse = lkv.merge(*zip(first, rest, strict=True))
    check_result(out[:, 0], lse[:, 0], case.expected(), case.owners, random=False)
