"""The cluster kernel: the ways in which it divides a call, and what only it has to mind."""

import pytest
import torch

from harness.cases import Case
from harness.sparse import SparseCase
from harness.spec import Spec, backend_of, named

pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True)
def forced(device, monkeypatch):
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "cluster")
    if backend_of(device) != "cuda" or not Case(Spec(), device).explain().kernel.startswith("hopper"):
        pytest.skip("needs Hopper or its emulator")


def verify(case):
    assert case.explain().kernel == "hopper_cluster"
    case.verify()


@pytest.mark.parametrize("blocks", range(1, 17))
@pytest.mark.parametrize("heads", [7, 64])
def test_every_size_of_cluster(device, blocks, heads):
    if device == "cpu" and (heads > 8 or blocks > 6):
        pytest.skip("the emulator has six SMs")
    case = Case(Spec("fp8", (64 * blocks - 5,), heads=heads, sink=True, spare_entries=0), device)
    assert f"a cluster of {blocks}" in case.explain().reason or heads > 8
    verify(case)


@named(
    {
        "one_batch_of_lookups_and_a_step": dict(lengths=(64 * 8 + 1,) * 133, heads=1),
        "rows_of_18_scales": dict(format="mxfp4", page_size=6),
        "rows_of_22_scales": dict(format="mxfp4", scale_gap=4),
        "no_rope": dict(format="mxfp4_block16", rope_dim=0),
        "more_rows_than_max_q_len_says": dict(q_len=(0, 5, 1), max_q_len=2, format="fp8_ds_mla"),
        "padding": dict(q_len=(1, 1, 0), padding=1, max_q_len=1, sink=True),
        "drafts_of_short_requests": dict(q_len=3, lengths=(2, 33, 0), heads=5, index_bits=64),
    }
)
def test_dense(device, changes):
    spec = Spec(**changes)
    verify(Case(spec.but(lengths=spec.lengths[:7]) if device == "cpu" else spec, device))


@pytest.mark.parametrize("format", ["bf16", "nvfp4_ds_mla"])
def test_sparse(device, format):
    verify(SparseCase(Spec(format, (900, 40), heads=12, q_len=2), device, 700).cut_lists())


@pytest.mark.parametrize("sms", [8, 32])
def test_a_green_context_takes_smaller_clusters(device, sms):
    if device == "cpu":
        pytest.skip("the emulator has no green contexts")
    case = Case(Spec(lengths=(1024,), heads=8, spare_entries=0), device)
    assert "a cluster of 16" in case.explain().reason
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        verify(case)
