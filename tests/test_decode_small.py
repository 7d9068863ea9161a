"""Every path through a decode kernel, on few enough tokens for the emulator and the sanitizers."""

import pytest

from harness.cases import verify
from harness.spec import (
    BASIC_FORMATS,
    Spec,
    named,
)

FORMATS = (*BASIC_FORMATS, pytest.param("mxfp4_block16", marks=pytest.mark.extended))
pytestmark = [pytest.mark.small, pytest.mark.every_kernel, pytest.mark.parametrize("format", FORMATS)]

TOKENS = {
    "one_token": dict(lengths=(1,)),
    "one_tile": dict(lengths=(64,)),
    "two_tiles": dict(lengths=(128,)),
    "tails": dict(lengths=(2, 15, 17, 33, 63, 65)),
    "split": dict(lengths=(900,)),
    "split_among_short": dict(lengths=(3, 520, 0, 70), inputs="peaked"),
    "rising": dict(lengths=(400,), inputs="rising"),
    "empty_requests": dict(lengths=(0, 5, 0, 0)),
    "only_empty_requests": dict(lengths=(0, 0)),
    "no_requests": dict(lengths=()),
}
ADDRESSING = {
    "back_to_back": dict(addressing="indptr", page_size=1, cache_axes=2, seq_lens=False),
    "back_to_back_pages": dict(addressing="indptr", page_size=16, index_bits=64),
    "indices": dict(addressing="indices", page_size=16),
    "shuffled_tokens": dict(addressing="indices", page_size=1, seq_lens=False, index_bits=64),
    "pages_of_3": dict(page_size=3, index_bits=64),
    "pages_of_24": dict(page_size=24, page_gap=48),
    "pages_of_100": dict(page_size=100, row_gap=16, scale_gap=1, scale_offset=1),
    "pages_of_256": dict(page_size=256, scale_gap=6, paged_scales=True, raw_bytes=True, scale_tensors=True),
}
QUERIES = {
    "rows_1": dict(heads=1),
    "rows_8": dict(heads=8, q_layout="flat"),
    "rows_20": dict(heads=20, q_layout="wide", out_layout="wide"),
    "rows_32": dict(q_len=2, q_layout="pair"),
    "rows_48": dict(heads=12, q_len=4, q_layout="head_major", out_layout="head_major"),
    "rows_64": dict(heads=64, lengths=(200, 5)),
    "rows_128": dict(heads=128, lengths=(130,)),
    "rows_200": dict(heads=40, q_len=5, lengths=(66,)),
    "fp8_query": dict(q_type="fp8"),
    "causal_across_tiles": dict(heads=4, q_len=4, lengths=(65, 66, 129)),
    "shorter_than_query": dict(heads=4, q_len=4, lengths=(2, 0, 4, 1)),
    "not_causal": dict(heads=5, q_len=3, mask="none", lengths=(2, 65)),
    "visible": dict(heads=4, q_len=4, mask="visible", lengths=(300, 7)),
    "ragged": dict(heads=4, q_len=(3, 0, 1), padding=2, max_q_len=3),
    "ragged_wide": dict(q_len=(5, 1), lengths=(67, 20), padding=1, mask="visible"),
    "prompt": dict(heads=6, q_len=200, lengths=(230,)),
    "prompt_longer_than_its_request": dict(heads=6, q_len=200, lengths=(70,), sink=True),
    "prompt_among_decodes": dict(heads=8, q_len=(1, 70, 2, 1, 3), lengths=(90, 75, 0, 200, 9), padding=3),
    "empty_prompt": dict(heads=8, q_len=(30, 30), lengths=(0, 40), max_q_len=30),
    "longer_than_the_hint": dict(q_len=(1, 3, 1), max_q_len=1),
}
# More than 32 requests have gaps between them, in which a block's range may start, end or wholly lie.
BATCHES = {
    "unequal": dict(lengths=(3, 0, 70) * 11 + (700,)),
    "unequal_any_call": dict(lengths=(700,) + (3, 0, 70) * 11, index_bits=64),
    "ragged_queries": dict(lengths=(5, 130, 0) * 12, q_len=(1, 0, 2, 9) * 9, padding=1),
    "scattered": dict(lengths=((0,) * 99 + (200,)) * 3 + (0,) * 20, heads=2),
    "scattered_plain": dict(lengths=((0,) * 49 + (200,)) * 4, heads=2),
    "one_token_each": dict(lengths=(5, 130, 0) * 12, q_len=(1, 1, 1, 0) * 9, padding=400, max_q_len=1, heads=2),
    "whole_requests_a_block": dict(lengths=(9,) * 264),
    "wide": dict(lengths=(0, 0, 0, 66) * 9 + (500,), heads=64),
}
RINGS = {
    "pages": dict(inputs="rising"),
    "shuffled_tokens": dict(addressing="indices", page_size=1, separate_rope=True),
    "no_rope": dict(rope_dim=0, page_size=6),
    "latent_256": dict(latent_dim=256, rope_dim=32, inputs="rising"),
    "rows_32": dict(heads=32, page_size=24),
    "rows_64": dict(heads=64, page_size=12),
}


@named(TOKENS)
def test_tokens(device, format, changes):
    verify(Spec(format, **changes), device)


@named(ADDRESSING)
def test_addressing(device, format, changes):
    verify(Spec(format, **changes), device)


@named(QUERIES)
def test_queries(device, format, changes):
    verify(Spec(format, **changes), device)


@named(BATCHES)
def test_large_batches(device, format, changes):
    verify(Spec(format, **changes), device)


@named(RINGS)
def test_a_block_goes_around_its_ring_of_stages(device, format, changes):
    """Batch invariance gives a block eight tiles in a row, however many blocks there are."""
    verify(Spec(format, (4100,), batch_invariant=True, **changes), device)
