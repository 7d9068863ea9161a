"""Random calls. LATENTKV_EXAMPLES sets how many each property draws; the draws are the same on every run."""

import itertools
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import latentkv as lkv
from harness import formats, inputs
from harness.cases import Case, verify
from harness.checker import assert_same_bits, check_result
from harness.sparse import SparseCase
from harness.spec import BASIC_FORMATS, FP8_TYPES, MIXED_FORMATS, Spec, backend_of, runs_gpu_code

pytestmark = pytest.mark.every_kernel
EXAMPLES = int(os.environ.get("LATENTKV_EXAMPLES", "60"))
SHARDS = 4  # with a seed each, so that a long run can use several processes
shards = pytest.mark.parametrize("shard", range(SHARDS))
extended_too = pytest.mark.parametrize(
    "extended", [False, pytest.param(True, marks=pytest.mark.extended)], ids=["basic", "more"]
)


def holds(shard, *strategies):
    """Runs the decorated function on this shard's examples, at once."""
    phases = [Phase.generate] if torch.cuda.is_available() else [Phase.generate, Phase.shrink]
    options = settings(
        max_examples=-(-EXAMPLES // SHARDS),
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda check: seed(shard)(options(given(*strategies)(check)))()


def one_of(*values):
    return st.sampled_from(values)


LENGTHS = (
    st.integers(0, 70)
    | st.builds(lambda tiles, off: 64 * tiles + off, st.integers(1, 5), st.integers(-1, 1))
    | st.integers(0, 1200)
)


def fnuz_on(device):
    return () if backend_of(device) == "cuda" else ("fp8_fnuz",)


@st.composite
def caches(draw, device, extended):
    plain = () if runs_gpu_code(device) else ("fp32",)
    format = draw(one_of(*(MIXED_FORMATS if extended else ()), *BASIC_FORMATS, *plain, *fnuz_on(device)))
    widths = [(512, 64)]
    if extended and format != "fp8_ds_mla":
        widths += [(256, 64), (256, 32)] + ([] if format == "mxfp4_rope16" else [(512, 0)])
    latent_dim, rope_dim = draw(one_of(*widths))
    return Spec(
        format,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        separate_rope=extended and rope_dim > 0 and format not in MIXED_FORMATS and draw(st.booleans()),
        page_size=draw(one_of(64, 1, 16, 128, 256) | st.integers(1, 130)),
        page_gap=16 * draw(one_of(0, 0, 1, 7)),
        row_gap=16 * draw(one_of(0, 0, 1, 8)),
        scale_gap=draw(one_of(0, 6, 1, 13)),
        scale_offset=draw(one_of(0, 0, 1, 2, 7)),
        paged_scales=draw(st.booleans()),
        raw_bytes=draw(st.booleans()),
        scale_tensors=draw(st.booleans()),
        power_of_two_scales=draw(st.booleans()),
        index_bits=draw(one_of(32, 64)),
        seed=draw(st.integers(0, 2**16)),
    )


@st.composite
def specs(draw, device, extended, ragged=True):
    spec = draw(caches(device, extended))
    lengths = tuple(draw(st.lists(LENGTHS, min_size=1, max_size=5)))
    q_types = {"bf16": ["bf16", "fp8"], "fp16": ["fp16", "fp8"], "fp32": []}.get(spec.format, ["bf16", "fp16", "fp8"])
    q_type = draw(one_of(*q_types, *fnuz_on(device), *([] if runs_gpu_code(device) else ["fp32"])))
    wide_range = "fp16" not in (spec.format, q_type) and q_type not in FP8_TYPES
    kind = draw(one_of(*inputs.RANDOM, *inputs.SHAPED, *(inputs.MIXED if wide_range else ())))
    spec = spec.but(
        lengths=lengths,
        q_type=q_type,
        inputs=kind,
        exponent=draw(st.just(0) | st.integers(-37, 33)) if wide_range and kind not in inputs.MIXED else 0,
        heads=draw(one_of(16, 8, 32, 64, 128) | st.integers(1, 24) | st.integers(1, 128)),
        q_len=draw(one_of(1, 1, 2, 3, 4)),
        q_layout=draw(one_of("packed", "wide", "head_major", *(("pair", "sliced_pair") if spec.rope_dim else ()))),
        out_layout=draw(one_of("packed", "wide", "head_major")),
        mask=draw(one_of("causal", "none", "visible")),
        addressing=draw(one_of("table", "indptr", "indices")),
        spare_entries=draw(one_of(0, 1, 5)),
        sink=extended and draw(st.booleans()),
        batch_invariant=extended and draw(st.booleans()),
    )
    if ragged and draw(st.booleans()):
        q_lens = tuple(draw(st.integers(0, 5)) for _ in lengths)
        spec = spec.but(q_len=q_lens, padding=draw(st.integers(0, 2)), max_q_len=draw(one_of(None, max(*q_lens, 1))))
    return spec


@shards
@extended_too
def test_decode_matches_float64(device, extended, shard):
    @holds(shard, specs(device, extended))
    def _(spec):
        verify(spec, device)


@shards
@pytest.mark.extended
def test_sparse_decode_matches_float64(device, shard):
    @holds(shard, specs(device, True, ragged=False), st.integers(0, 400), one_of(0, 0.1, 0.9))
    def _(spec, topk, holes):
        SparseCase(spec.but(mask="causal"), device, topk, holes).verify()


@shards
@extended_too
def test_the_three_ways_of_addressing_agree(device, extended, shard):
    """Bit for bit where the call asks for batch invariance; otherwise each is within the bounds of one reference."""

    @holds(shard, specs(device, extended))
    def _(spec):
        cases = [
            Case(spec.but(addressing=way, placement=i), device) for i, way in enumerate(["table", "indptr", "indices"])
        ]
        expected, results = cases[0].expected(), [case.run() for case in cases]
        for case, result in zip(cases, results, strict=True):
            check_result(*result, expected, case.owners, random=case.random, context=case.spec.__repr__)
            if spec.batch_invariant:
                assert_same_bits(result, results[0], str(case.spec))


@shards
def test_merging_any_partition_gives_the_whole(device, shard):
    @holds(shard, specs(device, False), st.integers(1, 5))
    def _(spec, parts):
        spec = spec.but(page_size=1, mask="none", addressing="indices")
        if spec.query_type == "fp32":
            spec = spec.but(inputs="flat")  # a part's lse is a float32, which near 200 is itself 1e-5 out
        case, random = Case(spec, device), np.random.default_rng(spec.seed)
        slots = [case.slots_of(request).cpu().numpy() for request in range(len(spec.lengths))]
        shares = [random.choice(parts, len(own), p=random.dirichlet([0.4] * parts)) for own in slots]
        results = []
        for part in range(parts):
            chosen = [own[share == part] for own, share in zip(slots, shares, strict=True)]
            indptr = case.indices([0, *itertools.accumulate(map(len, chosen))])
            results.append(
                case.call(
                    kv_indptr=indptr, kv_indices=case.indices(np.concatenate(chosen)), seq_lens=None, return_lse=True
                )
            )
        out, lse = lkv.merge(*zip(*results, strict=True))
        check_result(
            out.flatten(0, -3), lse.flatten(0, -2), case.expected(), case.owners, random=False, context=spec.__repr__
        )


@shards
@extended_too
def test_append_equals_quantize(device, extended, shard):
    @holds(
        shard,
        caches(device, extended),
        st.integers(1, 150),
        one_of("bf16", "fp16", "fp32"),
        one_of("flat", "outliers", "mixed_blocks"),
    )
    def _(spec, count, source, kind):
        spec = spec.but(lengths=(count,), inputs=kind, power_of_two_scales=True)
        rows = inputs.draw_inputs(spec, device)[0].clamp(-6e4, 6e4).to(formats.DTYPES[source])
        case = Case(spec, device, rows.float())
        expected = case.pool.snapshot()
        case.pool.poison()
        lkv.append(case.pool.cache, rows, case.slots)
        assert_same_bits(case.pool.snapshot(), expected, str(spec))
        scale = formats.fp8_scale_of(rows, spec.format) if spec.format in FP8_TYPES else None
        whole = lkv.quantize(rows, spec.format, scale, latent_dim=spec.latent_dim)
        assert_same_bits(lkv.dequantize(whole)[:, 0], case.pool.values_at(case.slots), str(spec))
