"""FlashInfer's wrapper."""

import math

import pytest
import torch

from adapter_tools import graphed
from harness import reference
from harness.cases import Case
from harness.checker import check_result
from harness.graphs import capture
from harness.spec import Spec, named, needs_the_cpu
from latentkv.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

BASE = Spec(
    lengths=(70, 0, 131, 2), q_len=(3, 1, 1, 2), q_layout="pair", addressing="indices", page_size=16, separate_rope=True
)
INDICES = ("qo_indptr", "kv_indptr", "kv_indices", "seq_lens")


def wrapper_on(device, *arguments, **options):
    return BatchMLAPagedAttentionWrapper(torch.empty(0, dtype=torch.uint8, device=device), *arguments, **options)


def indices_of(case):
    return [case.arguments[name] for name in INDICES]


def table_of(case):
    given = case.arguments
    return dict(cum_seq_lens_q=given["qo_indptr"], block_tables=given["block_table"], seq_lens=given["seq_lens"])


def description_of(case):
    """The rest of plan's arguments, in its order."""
    spec = case.spec
    sizes = dict(
        num_heads=spec.heads, head_dim_ckv=spec.latent_dim, head_dim_kpe=spec.rope_dim, page_size=spec.page_size
    )
    dtypes = dict(q_data_type=case.q[0].dtype, kv_data_type=case.pool.cache.data.dtype)
    return sizes | dict(causal=spec.mask == "causal", sm_scale=spec.sm_scale) | dtypes


def plan(wrapper, case, device=None, **options):
    wrapper.plan(*(tensor.to(device) for tensor in indices_of(case)), *description_of(case).values(), **options)
    return wrapper


def tensors_of(case):
    return *case.q, case.pool.cache.data, case.pool.cache.rope


@named({"causal": {}, "not_causal": dict(mask="none"), "fp16": dict(format="fp16"), "pages_of_1": dict(page_size=1)})
def test_the_lse_is_in_base_2(device, changes):
    case = Case(BASE.but(**changes), device)
    wrapper = wrapper_on(device)
    out, lse = graphed(device, lambda: plan(wrapper, case).run(*tensors_of(case), return_lse=True))
    case.check(out, lse * math.log(2))


def test_a_natural_lse_into_given_outputs_from_a_plan_on_the_host(device):
    case = Case(BASE, device)
    wrapper = plan(wrapper_on(device), case, "cpu")
    out = wrapper.run(*tensors_of(case), case.out.tensor, case.lse.tensor, return_lse_base_on_e=True)
    assert out is case.out.tensor
    case.check(*case.result())


def test_no_rope_part(device):
    case = Case(BASE.but(rope_dim=0, separate_rope=False, q_layout="packed"), device)
    rows = case.pool.cache.data
    case.check(plan(wrapper_on(device), case).run(case.q, case.q[..., :0], rows, rows[..., :0]))


@pytest.mark.parametrize("form", ["csr", "dense", "dual", "flat_dense"])
@pytest.mark.parametrize("backend", ["fa3", "trtllm-gen"])
def test_metadata_and_packed_tensors(device, form, backend):
    spec = BASE.but(q_layout="packed", separate_rope=False)
    case, lists = Case(spec.but(addressing="table"), device), Case(spec, device)
    csr = dict(zip(("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"), indices_of(lists), strict=True))
    dense = table_of(case)
    given = {"csr": csr, "dense": dense, "dual": csr | dense}
    requests = dense if form == "flat_dense" else dict(metadata=getattr(MLAPlanMetadata, form)(**given[form]))
    wrapper = wrapper_on(device, backend=backend)

    def work():
        wrapper.plan(**requests, **description_of(case), lse_mode="basee")
        return wrapper.run(query=case.q, kv_cache=case.pool.cache.data, return_lse=True, return_lse_base_on_e=True)

    case.check(*graphed(device, work))


def test_pairs_and_tensors_given_with_their_parts(device):
    case = Case(BASE.but(q_layout="packed", separate_rope=False), device)
    q, rows = case.q, case.pool.cache.data
    q_parts, row_parts = q.split((512, 64), -1), rows.split((512, 64), -1)
    wrapper = plan(wrapper_on(device), case)
    for query, kv_cache in [(q_parts, rows), (q, row_parts), ((q, q_parts), (row_parts, rows))]:
        case.check(wrapper.run(query=query, kv_cache=kv_cache))


def test_a_flat_plan_ignores_entries_past_the_batch(device):
    case = Case(BASE, device)
    longer = [case.arguments[name] for name in INDICES]
    longer[1] = torch.cat([longer[1], longer[1][-1:] + 5])
    wrapper = wrapper_on(device)
    wrapper.plan(*longer, **description_of(case))
    case.check(wrapper.run(*tensors_of(case)))
    with pytest.raises(ValueError, match="kv_indptr has 6 entries; it must have 5"):
        wrapper.plan(metadata=MLAPlanMetadata.csr(*longer), **description_of(case))


@pytest.mark.parametrize("source", ["device", "host", "graph_buffers"])
def test_run_has_the_lengths_of_the_plan_and_the_pages_of_now(device, source):
    case = Case(BASE, device)
    given = [tensor.to("cpu" if source == "host" else device, copy=True) for tensor in indices_of(case)]
    if source == "host" and device == "cuda":
        given = [tensor.pin_memory() for tensor in given]
    given[2] = torch.zeros_like(case.arguments["kv_indices"])
    wrapper = wrapper_on(device, True, *given) if source == "graph_buffers" else wrapper_on(device)
    wrapper.plan(*given, **description_of(case))
    for tensor in (*given[:2], given[3]):
        tensor //= 2
    given[2].copy_(case.arguments["kv_indices"])
    case.check(wrapper.run(*tensors_of(case)))


@pytest.mark.parametrize("backend", ["fa2", "trtllm-gen"])
def test_a_table_is_copied_or_read_in_place_as_by_the_back_end(device, backend):
    case = Case(BASE.but(addressing="table"), device)
    wrapper = wrapper_on(device, backend == "trtllm-gen", backend=backend)
    wrapper.plan(metadata=MLAPlanMetadata.dense(**table_of(case)), **description_of(case))
    if backend == "fa2":
        for tensor in table_of(case).values():
            tensor.zero_()
    else:
        case.set_lengths((3, 0, 100, 1))
        with pytest.raises(RuntimeError, match="plan is called again"):
            wrapper.plan(**table_of(case), **description_of(case))
    case.check(wrapper.run(*tensors_of(case)))


def test_a_table_fits_graph_buffers_that_hold_only_its_live_pages(device):
    case = Case(BASE.but(addressing="table"), device)
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (5, 5, 15, 4)]
    wrapper = wrapper_on(device, True, *buffers)
    wrapper.plan(**table_of(case), **description_of(case))
    assert buffers[1].tolist() == [0, 5, 5, 14, 15]
    case.check(wrapper.run(*tensors_of(case)))


def test_cutlass_runs_without_a_plan(device):
    case = Case(BASE.but(addressing="table", q_len=(1,) * 4, sm_scale=192**-0.5), device)
    table = dict(kv_len=case.arguments["seq_lens"], page_table=case.arguments["block_table"])
    case.check(wrapper_on(device, backend="cutlass").run(*tensors_of(case), **table))


def scaled_by_part(case, latent_scales, rope_scale, q_scale=1.0):
    """Float64 attention where the parts of the case's fp8 codes have these scales. Each request has one token."""
    codes = case.pool.unscaled_at(case.slots).double()
    rows = torch.cat([codes[:, :512] * latent_scales, codes[:, 512:] * rope_scale], -1).split(case.lengths)
    queries = torch.cat([part.double() for part in case.q], -1) * q_scale
    parts = []
    for q, own in zip(queries, rows, strict=True):
        seen = torch.ones(1, 1, len(own), dtype=torch.bool, device=q.device)
        parts.append(reference.attend(q[None, None], own[None], seen, case.spec.sm_scale, 512))
    return reference.Expected(*(torch.cat(pieces)[:, 0] for pieces in zip(*parts, strict=True)))


FP8 = BASE.but(format="fp8", lengths=(70, 33, 131, 2), q_len=(1,) * 4)


@pytest.mark.parametrize("kpe_scale", [0.013, 0.052, 0.1, 1.0])
@named(
    {
        "bf16": {},
        "fp16": dict(q_type="fp16"),
        "fp8": dict(q_type="fp8"),
        "few_pages_of_the_cache": dict(first_page=20),
        "table": dict(addressing="table", first_page=50),
    }
)
def test_fp8_with_a_scale_for_each_part(device, changes, kpe_scale):
    case = Case(FP8.but(**changes), device)
    wrapper = wrapper_on(device, backend="xqa" if case.spec.addressing == "table" else "fa3")
    if case.spec.addressing == "table":
        wrapper.plan(**table_of(case), **description_of(case))
    else:
        plan(wrapper, case)
    scales = dict(ckv_scale=0.013, kpe_scale=kpe_scale, q_scale=case.arguments.get("q_scale"))
    out, lse = graphed(device, lambda: wrapper.run(*tensors_of(case), return_lse=True, **scales))
    expected = scaled_by_part(case, 0.013, kpe_scale, scales["q_scale"] or 1)
    check_result(out, lse * math.log(2), expected, case.owners)


@pytest.mark.parametrize("first_page", [0, 20])
def test_fp8_with_scales_for_each_token(device, first_page):
    case = Case(FP8.but(first_page=first_page), device)
    live = torch.rand(len(case.slots), 4, generator=torch.Generator().manual_seed(0)).to(device) / 50 + 0.001
    scales = torch.full((case.pool.pages, 16, 4), math.nan, device=device)
    scales.view(-1, 4)[case.slots] = live
    out = plan(wrapper_on(device), case).run(*tensors_of(case), ckv_scale_arr=scales, kpe_scale=0.03)
    check_result(out, None, scaled_by_part(case, live.double().repeat_interleave(128, 1), 0.03), case.owners)


@needs_the_cpu
def test_a_bad_page_is_reported_through_the_copy():
    case = Case(FP8.but(first_page=20), "cpu")
    case.arguments["kv_indices"][0] = case.pool.pages
    with pytest.raises(ValueError, match=r"kv_indices\[0\]"):
        plan(wrapper_on("cpu"), case).run(*tensors_of(case), ckv_scale=0.013, kpe_scale=0.1)


def test_fused_scales_sinks_and_another_output_type(device):
    case = Case(BASE.but(format="fp8", q_type="fp8", sink=True), device)
    wrapper = plan(wrapper_on(device), case, scale_mode="bmm-scalar", use_sinks=True, output_dtype=torch.float16)
    bmm1_scale = case.spec.sm_scale * case.arguments["q_scale"] * case.pool.scale
    out = wrapper.run(
        *tensors_of(case), bmm1_scale=bmm1_scale, bmm2_scale=case.pool.scale, sinks=case.arguments["sink"]
    )
    assert out.dtype == torch.float16
    case.check(out)


def test_a_graph_follows_later_plans(device):
    case = Case(BASE, device)
    buffers = [torch.zeros_like(case.arguments[name]) for name in INDICES]
    buffers[2] = buffers[2].repeat(2)
    wrapper = plan(wrapper_on(device, True, *buffers), case)

    def run():
        wrapper.run(*tensors_of(case), case.out.tensor, case.lse.tensor, return_lse_base_on_e=True)

    replay = capture(run)[0].replay if device == "cuda" else run
    for lengths in [(3, 0, 100, 1), (70, 0, 17, 2)]:
        case.set_lengths(lengths)
        plan(wrapper, case, "cpu")
        replay()
        assert buffers[3].tolist() == list(lengths)
        case.check(*case.result())


def test_refusals():
    case, fp8 = Case(BASE, "cpu"), Case(BASE.but(format="fp8"), "cpu")
    planned, planned_fp8 = plan(wrapper_on("cpu"), case), plan(wrapper_on("cpu"), fp8)
    natural = plan(wrapper_on("cpu"), case, lse_mode="basee", use_sinks=True)
    small_buffers = [torch.zeros(size, dtype=torch.int32) for size in (5, 5, 5, 4)]
    tensors, one = tensors_of(case), torch.ones(1)
    metadata = MLAPlanMetadata.csr(*indices_of(case))
    for work, error, message in [
        (lambda: wrapper_on("cpu", backend="fa9"), ValueError, "backend is 'fa9'"),
        (lambda: plan(wrapper_on("cpu", True), case), ValueError, "qo_indptr is None"),
        (lambda: plan(wrapper_on("cpu", True, *small_buffers), case), ValueError, "kv_indices has .* at most the 5"),
        (lambda: plan(planned, case, use_profiler=True), NotImplementedError, "use_profiler is True"),
        (lambda: plan(planned, case, output_scale="per-tensor"), NotImplementedError, "output_scale is 'per-tensor'"),
        (lambda: plan(planned, case, metadata=metadata), ValueError, "metadata is given along with"),
        (lambda: planned.plan(metadata=metadata, causal=True), TypeError, "sm_scale is None"),
        (lambda: planned.plan(**description_of(case)), TypeError, "plan has no requests"),
        (lambda: planned.plan(metadata.qo_indptr, **description_of(case)), ValueError, "kv_indptr is None"),
        (lambda: wrapper_on("cpu").run(*tensors), RuntimeError, "before plan"),
        (lambda: planned.run(*tensors, profiler_buffer=one), NotImplementedError, "profiler_buffer is"),
        (lambda: planned.run(*tensors, o_scale=2.0), NotImplementedError, "o_scale is 2.0"),
        (lambda: planned.run(*tensors, kv_len=one), ValueError, "page_table is None"),
        (lambda: planned.run(*tensors, query=case.q), TypeError, "query is given along with"),
        (lambda: planned.run(query=list(case.q), kv_cache=tensors[2:]), TypeError, "query is of type list"),
        (lambda: planned.run(*tensors_of(fp8)), ValueError, "ckv_cache.dtype is torch.float8_e4m3fn"),
        (lambda: planned.run(*tensors_of(Case(BASE.but(page_size=8), "cpu"))), ValueError, "ckv_cache has shape"),
        (lambda: planned.run(*tensors, ckv_scale=2.0), ValueError, "ckv_scale is 2.0"),
        (lambda: planned.run(*tensors, q_scale=2.0), ValueError, "q_scale is 2.0"),
        (lambda: planned.run(*tensors, bmm1_scale=2.0), ValueError, "bmm2_scale is None"),
        (lambda: planned_fp8.run(*tensors_of(fp8)), ValueError, "ckv_scale and ckv_scale_arr are both None"),
        (lambda: planned_fp8.run(*tensors_of(fp8), ckv_scale=2.0), ValueError, "kpe_scale is None"),
        (lambda: planned_fp8.run(*tensors_of(fp8), ckv_scale_arr=one, kpe_scale=1.0), ValueError, "arr has shape"),
        (lambda: natural.run(*tensors, return_lse=True), ValueError, "lse_mode, 'basee'"),
        (lambda: natural.run(*tensors), ValueError, "sinks is None"),
    ]:
        with pytest.raises(error, match=message):
            work()


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.uint8])
def test_bytes_of_another_type_are_refused(dtype):
    case = Case(FP8, "cpu")
    wrapper = wrapper_on("cpu")
    wrapper.plan(*indices_of(case), **description_of(case) | dict(kv_data_type=dtype))
    caches = [tensor.view(dtype) for tensor in tensors_of(case)[2:]]
    with pytest.raises(TypeError, match=f"ckv_cache has dtype {dtype}"):
        wrapper.run(*case.q, *caches, ckv_scale=0.013, kpe_scale=0.1)
