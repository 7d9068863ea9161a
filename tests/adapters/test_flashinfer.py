"""FlashInfer's wrapper."""

import math

import pytest
import torch

from adapter_tools import graphed
from harness.cases import Case
from harness.graphs import capture
from harness.spec import Spec, named
from latentkv.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper

BASE = Spec(
    lengths=(70, 0, 131, 2), q_len=(3, 1, 1, 2), q_layout="pair", addressing="indices", page_size=16, separate_rope=True
)
INDICES = ("qo_indptr", "kv_indptr", "kv_indices", "seq_lens")


def wrapper_on(device, *arguments, **options):
    return BatchMLAPagedAttentionWrapper(torch.empty(0, dtype=torch.uint8, device=device), *arguments, **options)


def plan(wrapper, case, device=None, **options):
    spec = case.spec
    indices = [case.arguments[name].to(device) for name in INDICES]
    sizes = (spec.heads, spec.latent_dim, spec.rope_dim, spec.page_size)
    dtypes = (case.q[0].dtype, case.pool.cache.data.dtype)
    wrapper.plan(*indices, *sizes, spec.mask == "causal", spec.sm_scale, *dtypes, **options)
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


@pytest.mark.parametrize("ratio", [1, 4])
def test_fp8_with_a_scale_for_each_part(device, ratio):
    case = Case(BASE.but(format="fp8"), device)
    q_nope, q_pe, *caches = tensors_of(case)
    scales = dict(ckv_scale=case.pool.scale, kpe_scale=case.pool.scale * ratio)
    case.check(plan(wrapper_on(device), case).run(q_nope, q_pe / ratio, *caches, **scales))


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


@pytest.mark.parametrize("name", ["profiler_buffer", "kv_len", "page_table", "o_scale", "ckv_scale_arr"])
def test_run_refuses(name):
    case = Case(BASE, "cpu")
    with pytest.raises(NotImplementedError, match=f"{name} is"):
        plan(wrapper_on("cpu"), case).run(*tensors_of(case), **{name: torch.ones(1)})


def test_other_refusals():
    case, fp8 = Case(BASE, "cpu"), Case(BASE.but(format="fp8"), "cpu")
    planned = plan(wrapper_on("cpu"), case)
    small_buffers = [torch.zeros(5, dtype=torch.int32)] * 4
    for work, error, message in [
        (lambda: wrapper_on("cpu", backend="cutlass"), NotImplementedError, "backend is 'cutlass'"),
        (lambda: wrapper_on("cpu", True), ValueError, "qo_indptr is None"),
        (lambda: plan(wrapper_on("cpu", True, *small_buffers), case), ValueError, "kv_indices has .* at most the 5"),
        (lambda: plan(planned, case, use_profiler=True), NotImplementedError, "use_profiler is True"),
        (lambda: wrapper_on("cpu").run(*tensors_of(case)), RuntimeError, "before plan"),
        (lambda: planned.run(*tensors_of(fp8)), TypeError, "ckv_cache has dtype torch.float8_e4m3fn"),
        (lambda: planned.run(*tensors_of(Case(BASE.but(page_size=8), "cpu"))), ValueError, "ckv_cache has shape"),
        (lambda: planned.run(*tensors_of(case), ckv_scale=2.0), ValueError, "ckv_scale is 2.0"),
        (lambda: plan(wrapper_on("cpu"), fp8).run(*tensors_of(fp8), ckv_scale=2.0), ValueError, "kpe_scale is None"),
    ]:
        with pytest.raises(error, match=message):
            work()
