"""Decode against float64, one kind of variation at a time."""

import numpy as np
import pytest
import torch

from harness.cases import Case, positions_within, verify
from harness.checker import assert_same_bits
from harness.spec import (
    BASIC_FORMATS,
    Spec,
    named,
    one_format_of_each_size,
)

pytestmark = pytest.mark.every_kernel
basic_formats = pytest.mark.parametrize("format", BASIC_FORMATS)
addressings = pytest.mark.parametrize("addressing", ["table", "indptr", "indices"])


@basic_formats
@pytest.mark.parametrize("heads", [1, 2, 4, 5, 8, 12, 16, 17, 20, 24, 32, 40, 64, 65, 96, 128])
def test_heads(device, format, heads):
    verify(Spec(format, heads=heads, lengths=(1, 700, 64, 0, 193)), device)


@one_format_of_each_size
@pytest.mark.parametrize(
    ("heads", "q_len"),
    [(1, 7), (8, 2), (16, 2), (16, 3), (16, 4), (20, 5), (64, 2), (128, 2), (96, 3), (128, 4), (2, 130), (16, 129)],
)
def test_several_query_tokens(device, format, heads, q_len):
    verify(Spec(format, heads=heads, q_len=q_len, lengths=(513, q_len, q_len - 1, 130), inputs="peaked"), device)


@one_format_of_each_size
@pytest.mark.parametrize("mask", ["causal", "none", "visible"])
@named(
    {
        "equal": dict(q_len=4, heads=8),
        "ragged": dict(q_len=(4, 1, 0, 2, 3), heads=8, max_q_len=4),
        "ragged_without_bound": dict(q_len=(1, 1, 1, 1, 9), padding=3),
        "ragged_with_loose_bound": dict(q_len=(1, 2, 1, 0, 1), heads=5, max_q_len=64, padding=20),
        "ragged_with_a_prefill": dict(q_len=(1, 1, 140, 2, 1), heads=4, max_q_len=140, index_bits=64),
        "ragged_wide": dict(q_len=(2, 3, 1, 0, 1), heads=128, max_q_len=3, padding=1),
        "only_padding": dict(q_len=(0, 0, 0, 0, 0), padding=2),
    }
)
def test_masks(device, format, mask, changes):
    verify(Spec(format, lengths=(2, 1025, 200, 64, 0), mask=mask, **changes), device)


@basic_formats
@pytest.mark.parametrize("heads", [16, 64])
def test_every_tail(device, format, heads):
    verify(Spec(format, lengths=(*range(67), 127, 128, 129, 191, 193), heads=heads), device)


@one_format_of_each_size
@addressings
@pytest.mark.parametrize("page_size", [1, 2, 3, 16, 24, 48, 64, 100, 256])
def test_page_sizes(device, format, addressing, page_size):
    lengths = (page_size, 601, 0, page_size + 1, 2 * page_size - 1)
    verify(Spec(format, lengths, addressing=addressing, page_size=page_size, index_bits=32 << page_size % 2), device)


@one_format_of_each_size
@pytest.mark.parametrize("page_size", [1, 3, 16, 100])
def test_page_sizes_with_many_heads(device, format, page_size):
    verify(Spec(format, (601, 0, 17), heads=128, page_size=page_size, page_gap=32, scale_gap=page_size % 7), device)


@basic_formats
@pytest.mark.parametrize("addressing", ["indptr", "indices"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_requests_fill_their_pages_without_seq_lens(device, format, addressing, page_size):
    verify(Spec(format, (48, 0, 400, 16), addressing=addressing, page_size=page_size, seq_lens=False), device)


@basic_formats
@named(
    {
        "page_gap": dict(page_gap=16),
        "other_layers_between_pages": dict(page_size=16, page_gap=3 * 16 * 1152, paged_scales=True),
        "row_gap": dict(row_gap=48),
        "both_gaps": dict(page_size=24, page_gap=80, row_gap=16, addressing="indptr"),
        "spaced_tokens": dict(page_size=1, cache_axes=2, page_gap=128, addressing="indptr"),
        "kv_head_axis": dict(cache_axes=4),
        "raw_bytes": dict(raw_bytes=True),
        "shared_prefix": dict(page_size=16, shared_pages=3),
        "all_pages_shared": dict(shared_pages=100, addressing="indices"),
        "no_spare_entries": dict(spare_entries=0, lengths=(64, 320, 320)),
        "wide_table": dict(spare_entries=3000, index_bits=64),
    }
)
def test_cache_layouts(device, format, changes):
    verify(Spec(format, (70, 333, 5)).but(**changes), device)


@pytest.mark.parametrize("row", [18, 19, 24, 32, 37])
@named(
    {
        "flat": dict(),
        "paged": dict(paged_scales=True, page_gap=16),
        "odd_address": dict(scale_offset=1, raw_bytes=True),
        "even_address_wide": dict(scale_offset=6, heads=64),
        "shuffled_tokens": dict(scale_offset=3, page_size=1),
        "back_to_back": dict(page_size=1, addressing="indptr", seq_lens=False),
    }
)
def test_mxfp4_scale_rows(device, row, changes):
    verify(Spec("mxfp4", (70, 333, 5), scale_gap=row - 18, **changes), device)


@pytest.mark.parametrize("heads", [pytest.param(16, marks=pytest.mark.small), 128])
@pytest.mark.parametrize(
    ("format", "q_type"),
    [(format, q_type) for format in ("fp8", "mxfp4") for q_type in ("fp16", "fp8", "fp32")]
    + [(format, q_type) for format in ("bf16", "fp16", "fp32") for q_type in ("fp8", "fp32")],
)
def test_query_types(device, format, q_type, heads):
    verify(Spec(format, (300, 9), q_type=q_type, heads=heads, inputs="peaked", scale_tensors=heads == 16), device)


@one_format_of_each_size
@pytest.mark.parametrize("heads", [6, 40])
@pytest.mark.parametrize("q_type", ["bf16", "fp8"])
def test_layouts_of_q_and_out_give_the_same_bits(device, format, heads, q_type):
    spec = Spec(format, (200, 9), heads=heads, q_len=2, q_type=q_type)
    packed = verify(spec, device)
    for q_layout, out_layout in [
        ("wide", "head_major"),
        ("head_major", "wide"),
        ("pair", "packed"),
        ("sliced_pair", "wide"),
    ]:
        result = Case(spec.but(q_layout=q_layout, out_layout=out_layout), device).verify()
        assert_same_bits(result, packed, f"q {q_layout}, out {out_layout}")


def test_one_query_broadcast_to_every_request(device):
    spec = Spec()
    q = torch.randn(1, spec.heads, spec.width, generator=torch.Generator().manual_seed(0)).expand(3, -1, -1)
    case = Case(spec, device, q=q)
    case.verify(q=case.q[:1].expand(3, -1, -1, -1))


def test_table_and_visible_sliced_from_wider_ones(device):
    case = Case(Spec(q_len=3, mask="visible", page_size=16), device)
    wider = {
        name: torch.nn.functional.pad(case.arguments[name], (3, 4), value=-7) for name in ("block_table", "visible")
    }
    case.verify(**{name: tensor[:, 3:-4] for name, tensor in wider.items()})


@pytest.mark.parametrize("wide", ["kv_indptr", "kv_indices", "seq_lens", "qo_indptr", "visible"])
def test_index_tensors_may_differ_in_width(device, wide):
    case = Case(Spec(addressing="indices", q_len=(2, 1, 3), mask="visible"), device)
    case.verify(**{wide: case.arguments[wide].long()})


@basic_formats
@pytest.mark.parametrize("sm_scale", [0.0, -0.1352, 1.0, 1e-4])
def test_any_finite_sm_scale(device, format, sm_scale):
    verify(Spec(format, sm_scale=sm_scale, q_len=2, heads=8), device)


@addressings
@named({"equal": dict(), "ragged": dict(q_len=()), "only_padding": dict(q_len=(), padding=3)})
def test_empty_batch(device, addressing, changes):
    verify(Spec(lengths=(), addressing=addressing, **changes), device)


def test_no_query_tokens(device):
    verify(Spec(q_len=0), device)


def test_table_without_columns(device):
    verify(Spec(lengths=(0, 0), spare_entries=0), device)


@one_format_of_each_size
@pytest.mark.parametrize("ragged", [False, True])
def test_batch_above_1000(device, format, ragged):
    random = np.random.default_rng(0)
    lengths = random.choice([0, 1, 3, 17, 70, 700], 1100, p=[0.3, 0.35, 0.3, 0.04, 0.008, 0.002])
    q_len = tuple(random.integers(0, 3, len(lengths)).tolist()) if ragged else 1
    addressing = "indices" if ragged else "table"
    verify(Spec(format, tuple(lengths.tolist()), heads=2, q_len=q_len, page_size=4, addressing=addressing), device)


@one_format_of_each_size
@named(
    {
        "one_long": dict(lengths=(20_001,)),
        "long_among_short": dict(lengths=(100,) * 9 + (9000,) + (64,) * 9),
        "equal": dict(lengths=(1024,) * 8),
        "wide": dict(lengths=(4641, 130, 1696), q_len=4, heads=32),
    }
)
def test_every_token_counts_once(device, format, changes):
    """A lost or doubled token hides under the error bound in a long request, so count them: each marks one column."""
    spec = Spec(format, mask="none", **changes)
    position = torch.from_numpy(positions_within(spec.lengths)[1])
    rows = torch.zeros(len(position), spec.width).scatter_(1, position[:, None] % 509, 1.0)
    case = Case(spec, device, rows, torch.zeros(sum(spec.q_lens), spec.heads, spec.width))
    out, _ = case.verify()
    lengths = torch.tensor(spec.lengths)[case.owners, None, None]
    columns = torch.arange(spec.latent_dim)
    counts = (lengths - columns + 508) // 509 * (columns < 509)
    assert_same_bits((out.cpu().double() * lengths).round().long(), counts.expand(out.shape), "tokens counted")


@one_format_of_each_size
@named(
    {
        "headline": dict(lengths=(1024,) * 32),
        "headline_long": dict(lengths=(8192,) * 32),
        "no_round_number": dict(lengths=(3000,) * 7, page_size=16),
        "more_requests_than_multiprocessors": dict(lengths=(1000, 650, 2049) * 100),
        "one_huge_among_short": dict(lengths=(1000,) * 31 + (100_000,) + (1000,) * 32),
        "half_empty": dict(lengths=(0, 4097) * 40, page_size=1, addressing="indices"),
        "speculative": dict(lengths=(4641, 45118, 1730, 1696), q_len=4),
        "batch_1500": dict(lengths=(0, 1, 70, 3, 300) * 300, page_size=16),
        "batch_1030_wide": dict(lengths=(0, 1, 70, 3, 300) * 206, heads=64),
        "rows_32": dict(lengths=(4000, 2111) * 20, heads=32),
        "rows_128": dict(lengths=(4000, 2111) * 20, heads=128),
        "rows_256": dict(lengths=(4000, 130) * 75, heads=128, q_len=2),
        "rows_512": dict(lengths=(9000, 2111, 64), heads=128, q_len=4, inputs="peaked"),
    }
)
def test_serving_sizes(cuda, format, changes):
    """Enough tiles for each block to go round its pipeline many times, and to pass from one request to the next."""
    case = Case(Spec(format, **changes), cuda)
    assert_same_bits(case.verify(), case.run(), "second call")
