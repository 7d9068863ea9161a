"""index_scores and select."""

import math

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.graphs import capture
from harness.indexer import BOUND, IndexCase
from harness.spec import INDEX_FORMATS, Spec, backend_of, named, runs_gpu_code

pytestmark = [pytest.mark.extended, pytest.mark.every_kernel]
both_formats = pytest.mark.parametrize("format", INDEX_FORMATS)


@pytest.mark.small
@both_formats
@pytest.mark.parametrize(("q_type", "heads"), [("bf16", 20), ("fp8", 64)])
def test_small(device, format, q_type, heads):
    IndexCase(Spec(format, (200, 0, 1, 50), q_len=2, heads=heads, q_type=q_type, page_size=7), device).verify()


@pytest.mark.small
@both_formats
@pytest.mark.parametrize(("q_type", "heads", "q_len"), [("bf16", 32, 1), ("fp8", 64, 3)])
def test_a_decode_step(device, format, q_type, heads, q_len):
    IndexCase(Spec(format, (700, 0, 290), q_len=q_len, heads=heads, q_type=q_type, page_size=16), device).verify()


@both_formats
@pytest.mark.parametrize("q_type", ["bf16", "fp8"])
@named(
    {
        "ragged": dict(q_len=(37, 0, 2), padding=2, heads=1, index_bits=64),
        "visible": dict(mask="visible", q_len=3, page_size=64, page_gap=48, cache_axes=4),
        "not_causal": dict(mask="none", q_len=5, heads=256, lengths=(70,)),
        "pages_of_1": dict(addressing="indices", page_size=1, q_layout="flat", inputs="outliers"),
        "one_page": dict(addressing="indptr", page_size=512, q_layout="head_major", exponent=30),
        "many_requests": dict(lengths=(3, 0, 70) * 23, heads=2),
        "no_requests": dict(lengths=()),
        "pages_aligned_to_4_bytes": dict(page_size=8, page_gap=4),
        "prefill": dict(lengths=(300,), q_len=23, heads=33),
    }
)
def test_options(device, format, q_type, changes):
    IndexCase(Spec(format, (450, 5, 131), q_type=q_type).but(**changes), device).verify()


@pytest.mark.parametrize("topk", [0, 1, 2048, 4999, 5000, 5001])
def test_a_long_request(device, topk):
    IndexCase(Spec("mxfp4_index", (5000, 64)), device).verify(topk, positions=topk % 2 == 0)


@pytest.mark.parametrize("topk", [10, 700, 1300, 2000, 2450])
def test_ties_go_to_the_earlier_key_and_nan_is_lowest(device, topk):
    kinds = torch.tensor([1.0, 0, -1, 2, -0.0, 1, 0.5])[torch.arange(2500) % 7]
    q = torch.stack([torch.ones(128), -torch.ones(128)])[None]
    case = IndexCase(Spec("fp8_index", (2500,), heads=2), device, rows=kinds[:, None].repeat(1, 128), q=q)
    case.weights[:] = torch.tensor([1.0, -1.0])
    case.planes["data"][5::25, 77] = 0x7F
    case.pool.write(case.slots, case.planes)
    scores = case.scores()
    kinds[5::25] = math.nan
    torch.testing.assert_close(scores[0, :2500].cpu(), 128 * kinds, rtol=0, atol=0, equal_nan=True)
    case.check_selection(scores, *case.select(topk))


SCORES = {
    "random": lambda n: torch.randn(n, generator=torch.Generator().manual_seed(n)),
    "rising": lambda n: torch.linspace(-3, 1, n),
    "negative": lambda n: -1 - torch.rand(n, generator=torch.Generator().manual_seed(n)),
    "nearly_equal": lambda n: 1 + torch.arange(n) * 7919 % 1000 * 2.0**-23,
    "rare_ties": lambda n: (torch.arange(n) % 13 == 0).float(),
    "mostly_nan": lambda n: torch.where(torch.arange(n) % 100 == 0, 1, math.nan),
}


@pytest.mark.parametrize(
    ("kind", "length"),
    [
        pytest.param("random", 17_001, marks=pytest.mark.small),
        ("random", 140_001),
        *((name, 33_333) for name in SCORES),
    ],
)
def test_selection_among_many_scores(device, kind, length):
    """A GPU first narrows such a request to a shortlist, where one fits. Each key's scale is its score."""
    q = torch.eye(128)[:1] * torch.tensor([[1.0], [-1.0]])
    spec = Spec("fp8_index", (length,), heads=2, q_type="fp8")
    case = IndexCase(spec, device, rows=torch.eye(128)[:1].expand(length, 128), q=q[None])
    case.weights[:] = torch.tensor([1.0, -1.0])
    case.planes["scale"].view(torch.float32)[:, 0] = SCORES[kind](length)
    case.pool.write(case.slots, case.planes)
    scores = case.scores()
    for topk in (2048, 2500) if kind == "random" else (2048,):
        case.check_selection(scores, *case.select(topk))


@pytest.mark.parametrize("q_type", ["bf16", "fp8"])
def test_e8m0_scales_that_lie_far_apart(device, q_type):
    """A block of zeros has any scale, and the others are up to 2^40 apart. Each key is held to the bound by itself."""
    case = IndexCase(Spec("mxfp4_index", (300,), q_type=q_type), device)
    scales, codes = case.planes["scale"], case.planes["data"].view(300, 4, 16)
    scales[:] = torch.randint(100, 141, (300, 4), generator=torch.Generator().manual_seed(0))
    for block, scale in enumerate([0, 1, 200, 254]):
        codes[block::7, block], scales[block::7, block] = 0x88 * (block % 2), scale
    scales[5::50, 2] = 0xFF
    case.weights.abs_()
    case.pool.write(case.slots, case.planes)
    (expected,) = case.expected_scores()
    torch.testing.assert_close(case.scores()[0, :300].double(), expected, rtol=BOUND, atol=0, equal_nan=True)


@both_formats
def test_a_graph_replays_with_other_lengths(cuda, format):
    case = IndexCase(Spec(format, (40_000, 300, 5000), q_len=2, heads=64, q_type="fp8"), cuda)
    operands, lengths = (case.q, case.weights, case.pool.cache), case.arguments["seq_lens"]
    lengths.fill_(1)
    graph, (chosen, counts) = capture(lambda: lkv.select(*operands, 2048, **case.arguments))
    for live in [(40_000, 300, 5000), (0, 299, 2049), (20_001, 0, 0)]:
        lengths.copy_(torch.tensor(live))
        graph.replay()
        assert_same_bits((chosen.flatten(0, 1), counts.flatten()), case.select(2048))


def test_float_scales_of_any_value(device):
    case = IndexCase(Spec("fp8_index"), device)
    case.planes["scale"].view(torch.float32).mul_(
        torch.randn(206, 1, generator=torch.Generator().manual_seed(0)).to(device)
    )
    case.pool.write(case.slots, case.planes)
    case.verify()


def test_the_library_provides_the_outputs(device):
    case = IndexCase(Spec("fp8_index", q_len=2), device)
    operands = (case.q, case.weights, case.pool.cache)
    scores = lkv.index_scores(*operands, **case.arguments)
    assert scores.shape == (3, 2, 5 * 64)
    assert_same_bits(scores[2, 1, :131], case.scores()[5, :131])
    chosen, counts = lkv.select(*operands, 9, **case.arguments)
    assert (chosen.shape, counts.shape) == ((3, 2, 9), (3, 2))
    assert_same_bits((chosen.flatten(0, 1), counts.flatten()), case.select(9))


def test_a_wide_table_takes_bounded_memory(device):
    case = IndexCase(Spec("mxfp4_index", (300, 20), q_len=(5, 4), page_size=512, spare_entries=10000), device)
    size = lkv.index_workspace_size(case.q, case.weights, case.pool.cache, 50, **case.arguments)
    assert size == (0 if backend_of(device) == "cpu" else 64 << 20)
    case.verify()


def test_a_prefill_of_more_scores_than_the_cpu_holds_at_once(device):
    if runs_gpu_code(device):
        pytest.skip("the limit is the CPU's")
    IndexCase(Spec("fp8_index", (20000,), q_len=230, heads=1), device).verify(300)


@pytest.mark.small
@pytest.mark.parametrize(
    ("changes", "name", "place", "value"),
    [
        ({}, "block_table", (1, 20), -1),
        (dict(index_bits=64), "block_table", (1, 0), 2**32),
        ({}, "seq_lens", 1, 2**31 - 1),
        (dict(mask="visible", q_len=2), "visible", (1, 1), 331),
        (dict(q_len=(1, 2)), "qo_indptr", 2, 4),
    ],
)
def test_a_bad_value_spoils_its_requests_attention_alone(device, changes, name, place, value):
    spec = Spec("fp8_index", (40, 330), page_size=16, **changes)
    case = IndexCase(spec, device)
    case.arguments[name][place] = value
    for call in (case.scores, lambda **changes: case.select(9, **changes)):
        with pytest.raises(ValueError, match=name):
            call(validate=runs_gpu_code(device))
    if not runs_gpu_code(device):
        return
    scores, (chosen, counts), spoiled = case.scores(), case.select(9), torch.from_numpy(case.owners == 1)
    assert (scores[spoiled].isnan() & (scores[spoiled].view(torch.int32) != -1)).all()
    case.check_scores(scores, ignore=[1])
    case.check_selection(scores, chosen, counts, ignore=[1])
    rows = Case(spec.but(format="bf16", latent_dim=512), device)
    out = lkv.sparse_decode(rows.q.flatten(0, -3), rows.pool.cache, chosen, lengths=counts, sm_scale=0.1)
    assert out.isnan().flatten(1).any(1).tolist() == out.isnan().flatten(1).all(1).tolist() == spoiled.tolist()


def test_refusals(device):
    case = IndexCase(Spec("fp8_index"), device)
    good = dict(q=case.q, weights=case.weights, keys=case.pool.cache, **case.arguments)
    rows = lkv.Cache(torch.zeros(9, 64, 128, dtype=torch.bfloat16, device=device), latent_dim=128)
    narrow = torch.zeros(3, 1, 130, device=device)
    for function, changes, error, message in [
        (lkv.index_scores, dict(keys=rows), ValueError, "this call takes fp8_index or mxfp4_index"),
        (lkv.index_scores, dict(keys=rows.data), TypeError, "keys is of type Tensor"),
        (lkv.index_scores, dict(q=case.q.half()), TypeError, "q has dtype float16"),
        (lkv.index_scores, dict(q=case.q[..., :64]), ValueError, "as wide as the keys"),
        (lkv.index_scores, dict(weights=case.weights[..., 1:]), ValueError, "weights has shape"),
        (lkv.index_scores, dict(out=narrow, validate=True), ValueError, "must have at least 131"),
        (lkv.select, dict(topk=-1), ValueError, "topk is -1"),
        (lkv.select, dict(topk=5, out=narrow.int()), ValueError, "its last axis must be topk, 5"),
        (lkv.select, dict(topk=130, out=narrow.long()), TypeError, "has dtype int64"),
    ]:
        with pytest.raises(error, match=message):
            function(**good | changes)
    with pytest.raises(ValueError, match="holds index keys"):
        lkv.decode(case.q, case.pool.cache, sm_scale=1, **case.arguments)
