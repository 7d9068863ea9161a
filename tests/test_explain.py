"""explain and workspace_size: questions about a call's shapes."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.spec import EMULATED, FP8_TYPES, Spec, backend_of, every_format, runs_gpu_code


@every_format
def test_explain_names_a_kernel_and_a_reason_from_shapes_alone(device, format):
    case = Case(Spec(format), device)
    before = (case.explain(), case.workspace_size())
    assert before[0].kernel
    assert before[0].reason
    assert before[0].kernel in str(before[0])
    case.arguments["seq_lens"].fill_(-1)
    case.arguments["block_table"].fill_(-1)
    assert (case.explain(), case.workspace_size()) == before


@pytest.mark.parametrize("ask", [lkv.explain, lkv.workspace_size])
def test_they_take_every_argument_of_decode(device, ask):
    case = Case(Spec(q_len=(1, 2, 1), mask="visible", addressing="indices", q_type="fp8"), device)
    outputs = dict(out=case.out.tensor, lse=case.lse.tensor, return_lse=True, workspace=case.workspace, validate=True)
    assert ask(case.q, case.pool.cache, **case.arguments, **outputs) == ask(case.q, case.pool.cache, **case.arguments)
    assert (case.out.buffer == 0xFF).all()


@pytest.mark.parametrize("ask", [lkv.explain, lkv.workspace_size])
def test_they_refuse_what_decode_refuses(device, ask):
    case = Case(Spec(), device)
    with pytest.raises(ValueError, match="576"):
        ask(case.q[..., :512], case.pool.cache, **case.arguments)


@every_format
@pytest.mark.parametrize("batch_invariant", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_workspace_size_never_falls_as_a_shape_grows(device, format, batch_invariant):
    axes = {
        "batch": (1, 2, 66, 133, 600),
        "q_len": (1, 2, 3, 5),
        "heads": (1, 8, 16, 17, 32, 48, 64, 65, 128),
        "pages": (1, 40, 3000),
    }
    cache = lkv.Cache.empty(1, 64, format, device=device, scale=1.0 if format in FP8_TYPES else None)
    row = torch.empty(576, dtype=torch.float16 if format == "fp16" else torch.bfloat16, device=device)
    entries = torch.empty(3000, dtype=torch.int32, device=device)

    def size(batch, q_len, heads, pages):
        table = dict(block_table=entries[:pages].expand(batch, -1), seq_lens=entries[:batch])
        q = row.expand(batch, q_len, heads, -1)
        return lkv.workspace_size(q, cache, sm_scale=1.0, batch_invariant=batch_invariant, **table)

    sizes = torch.tensor([size(*shape) for shape in itertools.product(*axes.values())]).view(*map(len, axes.values()))
    for axis, name in enumerate(axes):
        falls = [
            [values[i] for values, i in zip(axes.values(), at, strict=True)]
            for at in (sizes.diff(dim=axis) < 0).nonzero()
        ]
        assert not falls, f"it falls as {name} grows from {list(axes)} = {falls[:3]}"


@pytest.mark.small
@pytest.mark.extended
def test_a_batch_invariant_workspace_grows_with_the_heads_within_its_bound(device):
    sizes = []
    for heads in (15, 16, 17, 32, 33):
        spec = Spec(lengths=(70, 9), heads=heads, q_len=(2, 1), spare_entries=300, batch_invariant=True)
        sizes.append(Case(spec, device).workspace_size())
        if runs_gpu_code(device):
            assert sizes[-1] <= 64 * 1024 + (3 * heads + 2 * 64) * 32 * 1.1 * 1024
    assert sizes == sorted(sizes)


@pytest.mark.small
def test_a_workspace_for_the_largest_ragged_batch_serves_a_smaller_one(device):
    """The smaller batch has more query rows a request, and so takes another kernel."""
    largest = Case(Spec(lengths=(70,) * 8, q_len=(1,) * 8), device)
    Case(Spec(lengths=(70,), q_len=(8,)), device).verify(workspace=largest.workspace)


def test_the_cpus_workspace_is_independent_of_the_lengths():
    sizes = {Case(Spec(spare_entries=spare), "cpu").workspace_size() for spare in (0, 100, 100_000)}
    assert len(sizes) == 1


def test_the_instruction_set_can_be_forced(monkeypatch):
    if runs_gpu_code("cpu"):
        pytest.skip("the emulator takes the CPU's calls")
    case = Case(Spec(), "cpu")
    for name in lkv.system_info()["cpu"]["available"]:
        monkeypatch.setenv("LATENTKV_CPU_ISA", name)
        assert f"{name} is set by LATENTKV_CPU_ISA" in case.explain().reason
    monkeypatch.setenv("LATENTKV_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"LATENTKV_CPU_ISA.*mmx.*portable"):
        case.call()


@pytest.mark.small
@pytest.mark.extended
def test_the_portable_kernel_can_be_forced(device, monkeypatch):
    if backend_of(device) != "cuda":
        pytest.skip("the variable is for CUDA")
    case = Case(Spec(), device)
    case.call()
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "portable")
    assert case.explain().kernel == "portable"
    assert "LATENTKV_CUDA_KERNEL" in case.explain().reason
    monkeypatch.setenv("LATENTKV_CUDA_KERNEL", "fastest")
    with pytest.raises(ValueError, match=r"LATENTKV_CUDA_KERNEL.*fastest.*portable"):
        case.call()


@pytest.mark.small
@pytest.mark.skipif(EMULATED != "cuda", reason="only the emulator can pose as another card")
@pytest.mark.parametrize(
    ("capability", "answer"), [(75, "capability 7.5; decoding needs 8.0"), (86, "portable\nportable_general")]
)
def test_other_cards_take_the_portable_kernel_or_are_refused(capability, answer):
    program = """
from harness.cases import Case
from harness.spec import BASIC_FORMATS, Spec
try:
    for format in (*BASIC_FORMATS, "nvfp4_ds_mla"):
        case = Case(Spec(format), "cpu")
        case.verify()
        print(case.explain().kernel)
except NotImplementedError as error:
    print(error)
"""
    changes = {"LATENTKV_EMULATOR_CAPABILITY": str(capability), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment = os.environ | changes | {"LATENTKV_CUDA_KERNEL": ""}
    assert answer in subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


@pytest.mark.parametrize(
    ("changes", "kernel", "reason"),
    [
        (dict(heads=17), "hopper_wide", "17 query rows"),
        (dict(heads=32, batch_invariant=True), "hopper_narrow", "32 query rows"),
        (dict(format="fp8", heads=32), "hopper_narrow", "32 query rows"),
        (dict(format="fp8", heads=11, q_len=3), "hopper_wide", "33 query rows"),
        (dict(format="mxfp4", heads=128), "hopper_wide", "CTA groups of 2"),
        (dict(format="fp8", heads=64, q_type="fp16"), "hopper_wide", "64 query rows"),
        (dict(format="mxfp4", heads=64, q_type="fp16"), "hopper_wide", "if their values don't fit fp16"),
        (dict(format="mxfp4", heads=64, q_type="fp16", batch_invariant=True), "hopper_narrow", "fp16 query"),
        (dict(heads=64, q_type="fp8"), "hopper_narrow", "fp8 query"),
        (dict(heads=64, latent_dim=256), "hopper_narrow", "512 latent values"),
        (dict(heads=64, lengths=(64,), addressing="indices"), "hopper_narrow", "too few tiles"),
        (dict(lengths=(70,)), "hopper_cluster", "in blocks of 8, each with a cluster of"),
        (dict(lengths=(70,), spare_entries=2000), "hopper_narrow", "requests that are too long"),
        (dict(lengths=(70,), batch_invariant=True), "hopper_narrow", "depends on the batch"),
        (dict(lengths=(70,) * 200), "hopper_narrow", "too few SMs"),
        (dict(format="nvfp4_ds_mla", heads=17), "hopper_wide_general", "blocks of 64"),
        (dict(format="nvfp4_ds_mla", window=100), "hopper_general", "blocks of 16"),
        (dict(format="mxfp4_block16", q_type="fp16"), "hopper_general", "blocks of 8"),
        (dict(window=100), "portable_general", "no window"),
        (dict(format="fp8_ds_v4", rope_dim=0, page_size=1), "portable_general", "aligned to 16"),
        (dict(format="fp8", q_len=(1, 40, 1)), "hopper_wide", "after a launch of hopper_narrow"),
    ],
)
def test_the_choice_between_the_hopper_kernels(device, monkeypatch, changes, kernel, reason):
    monkeypatch.delenv("LATENTKV_CUDA_KERNEL", raising=False)
    if not Case(Spec(), device).explain().kernel.startswith("hopper"):
        pytest.skip("needs Hopper or its emulator")
    choice = Case(Spec(lengths=(70, 5, 20000)).but(**changes), device).explain()
    assert choice.kernel == kernel
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("changes", "on_gfx950", "on_gfx942"),
    [
        (dict(heads=16), "mfma_narrow", "mfma_paired"),
        (dict(format="mxfp4", heads=17), "mfma_paired", "mfma_paired"),
        (dict(format="fp8", heads=16, q_type="fp16"), "mfma_paired", "mfma_paired"),
        (dict(format="fp8", heads=11, q_len=3), "mfma_wide", "mfma_wide"),
        (dict(heads=128), "mfma_wide", "mfma_wide"),
    ],
)
def test_the_choice_between_the_amd_kernels(device, changes, on_gfx950, on_gfx942):
    if backend_of(device) != "hip":
        pytest.skip("needs an AMD GPU or the executor")
    target = lkv.system_info()["hip"]["devices"][0]["target"]
    choice = Case(Spec(**changes), device).explain()
    assert choice.kernel == {"gfx950": on_gfx950, "gfx942": on_gfx942}[target]
    assert target in choice.reason
