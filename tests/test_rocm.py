"""Tensors of a ROCm build of PyTorch, as far as they can be tested without one. A real one runs the "cuda" tests."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import latentkv as lkv
from harness import bounds, rocm
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.indexer import IndexCase
from harness.spec import EMULATED, Spec
from latentkv import _call, _frameworks, _native, _pytorch
from latentkv.bench import probe
from latentkv.bench.clock import Clock
from latentkv.cli import bench, main, options

on_the_stand_in = pytest.mark.skipif(EMULATED != "hip", reason="needs LATENTKV_EMULATE=gfx950 or gfx942")


@pytest.fixture
def places(monkeypatch):
    """Every tensor reaches the binding as one on hip:0, unless this gives its address another DLPack device."""
    exceptions = {}

    def export(tensor):
        return rocm.exported_as(tensor, *exceptions.get(tensor.data_ptr(), (rocm.DLPACK_ROCM, 0)))

    monkeypatch.setattr(_frameworks.TORCH, "export", export)
    monkeypatch.setattr(_call, "_SHORTCUTS", {})
    monkeypatch.setattr(_call, "_find_shortcut", lambda *_: None)  # which would leave the export to PyTorch
    return exceptions


@pytest.mark.parametrize(
    ("place", "name"), [((rocm.DLPACK_ROCM, 1), "hip:1"), ((rocm.DLPACK_ROCM_HOST, 0), "cpu"), ((2, 0), "cuda:0")]
)
def test_a_tensor_on_another_device_is_named(places, place, name):
    data, scale = torch.zeros(4, 576, dtype=torch.uint8), torch.ones(1)
    places[scale.data_ptr()] = place
    with pytest.raises(ValueError, match=f"cache.scale is on {name} but cache.data is on hip:0"):
        lkv.Cache(data, "fp8_fnuz", scale)


@on_the_stand_in
@pytest.mark.parametrize("own_workspace", [False, True])
def test_a_captured_decode_replays_with_other_lengths(places, own_workspace):
    case = Case(Spec("fp8_fnuz", (700, 65), scale_tensors=True), "cpu")
    workspace = case.workspace if own_workspace else None
    case.set_lengths((1, 1))
    with rocm.Stream().capture() as replay:
        case.launch(workspace=workspace)
    assert (case.out.buffer == 0xFF).all()
    for lengths in [(700, 65), (0, 33)]:
        case.set_lengths(lengths)
        case.poison_outputs()
        replay()
        case.check(*case.result())


@on_the_stand_in
def test_a_captured_selection_replays_with_other_lengths(places):
    case = IndexCase(Spec("fp8_index", (700, 65)), "cpu")
    chosen, counts = torch.zeros(2, 1, 50, dtype=torch.int32), torch.zeros(2, 1, dtype=torch.int32)
    case.set_lengths((1, 1))
    with rocm.Stream().capture() as replay:
        lkv.select(case.q, case.weights, case.pool.cache, 50, out=chosen, counts=counts, **case.arguments)
    assert not counts.any()
    for lengths in [(700, 65), (0, 33)]:
        case.set_lengths(lengths)
        replay()
        case.check_selection(case.scores(), chosen[:, 0], counts[:, 0])


def every_call(kv, q, slots):
    cache = lkv.quantize(kv, "fp8_fnuz")
    lkv.append(cache, kv[:1], slots[0, :1])
    dense = lkv.decode(q, cache, sm_scale=0.1, kv_indptr=slots[0, 1:], return_lse=True)
    sparse = lkv.sparse_decode(q, cache, slots, sm_scale=0.1, return_lse=True)
    return lkv.dequantize(cache), *lkv.merge(*zip(dense, sparse, strict=True))


@on_the_stand_in
def test_every_call_runs_on_the_current_stream(places):
    kv, q, slots = torch.randn(40, 576), torch.randn(1, 16, 576).bfloat16(), torch.tensor([[7, 2, 39]])
    made, empty_beside = [], _frameworks.TORCH.empty_beside

    def kept(*arguments):
        """A graph's memory pool keeps its tensors."""
        made.append(empty_beside(*arguments))
        made[-1].view(torch.uint8).zero_()
        return made[-1]

    with mock.patch.object(_frameworks.TORCH, "empty_beside", kept), rocm.Stream().capture() as replay:
        results = every_call(kv, q, slots)
    assert not any(tensor.view(torch.uint8).any() for tensor in made)
    kv.normal_()
    replay()
    assert_same_bits(results, every_call(kv, q, slots))


@on_the_stand_in
def test_a_compiled_call_runs_on_the_current_stream(places):
    case = Case(Spec("mxfp4"), "cpu")
    q, cache, arguments, out = case.q, case.pool.cache, case.arguments, case.out.tensor
    compiled = torch.compile(lambda: lkv.decode(q, cache, out=out, **arguments), fullgraph=True, backend="eager")
    with rocm.Stream().capture() as replay:
        compiled()
    assert (case.out.buffer == 0xFF).all()
    replay()
    case.check(out)


@on_the_stand_in
def test_pytorch_is_asked_once_for_a_graphs_memory_pool(places, request):
    case, stream, asked = Case(Spec(), "cpu"), rocm.Stream(), []
    request.addfinalizer(lambda: _native.set_graph_pool_query(_pytorch.graph_pool))
    _native.set_graph_pool_query(lambda *question: asked.append(question) or 7)
    with stream.capture() as replay:
        case.launch(workspace=None)
        case.launch(workspace=None)
    assert asked == [(0, stream.handle.value)]
    replay()
    case.check(*case.result())


@on_the_stand_in
def test_the_suite_sees_a_read_just_past_a_tensor(monkeypatch):
    cache, spans = lkv.Cache(torch.zeros(4, 576, dtype=torch.bfloat16)), bounds._spans
    monkeypatch.setattr(bounds, "_spans", lambda tensors: spans([cache.data.flatten()[:-1], *tensors[1:]]))
    with pytest.raises(RuntimeError, match="stray"):
        lkv.dequantize(cache)


@pytest.mark.parametrize(("device", "asked"), [("hip", "cuda"), ("hip:1", "cuda:1"), ("cuda:1", "cuda:1")])
def test_pytorch_is_asked_for_memory_by_its_own_name(monkeypatch, device, asked):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    places, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: places.append(device) or empty(shape, dtype=dtype))
    lkv.Cache.empty(1, 16, "bf16", device)
    lkv.Workspace(1 << 16, device)
    assert places == [asked, asked]


def test_another_build_of_pytorch_gives_no_memory_on_hip(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(RuntimeError, match=r"device is 'hip', but PyTorch .* is no ROCm build"):
        lkv.Workspace(0, "hip:0")


@pytest.mark.parametrize(("dlpack_type", "name"), [(rocm.DLPACK_ROCM, "hip:1"), (2, "cuda:1")])
def test_a_cupy_array_is_on_its_vendors_gpu(monkeypatch, dlpack_type, name):
    host = torch.zeros(1).numpy()

    class Array:
        dtype, shape, strides, ndim = host.dtype, host.shape, host.strides, 1
        data, device = SimpleNamespace(ptr=host.ctypes.data), SimpleNamespace(id=1)

        def __dlpack_device__(self):
            return dlpack_type, 1

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array))
    with pytest.raises(ValueError, match=f"cache.scale is on {name} but cache.data is on cpu"):
        lkv.Cache(torch.zeros(4, 576, dtype=torch.uint8), "fp8", Array())


@on_the_stand_in
def test_the_command_line_names_the_gpu_and_what_it_lacks(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "hip", None)
    assert options.gpus() == ["hip:0"]
    assert main(["info", "--format", "fp8_fnuz"]) == 0
    printed = capsys.readouterr().out
    assert "target: gfx9" in printed
    assert "fp8_fnuz: mfma_" in printed
    assert "hip:0: not explained" in printed
    assert main(["verify", "--device", "cuda"]) == 2
    assert "--device is hip:0, but PyTorch" in capsys.readouterr().err


@pytest.mark.parametrize(("rocm_version", "usable"), [("7.1", "hip:0"), (None, "cuda:0")])
def test_the_command_line_keeps_to_the_vendor_of_pytorch(monkeypatch, rocm_version, usable):
    monkeypatch.setattr(torch.version, "hip", rocm_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(options, "gpus", lambda: ["cuda:0", "hip:0"])
    assert [gpu for gpu in options.gpus() if options.why_unusable(gpu) is None] == [usable]
    assert bench._choose_device(SimpleNamespace(device=None), None) == usable
    assert f"{Clock(torch.device('cuda'), cold_bytes=0, seconds=0).kind}:0" == usable


@on_the_stand_in
def test_the_floor_is_read_by_amds_kernels_on_the_current_stream(monkeypatch):
    stream, timed = rocm.Stream(), []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream.handle.value))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=4))

    def time_us(calls):
        with stream.capture() as replay:
            timed.extend(call() for call in calls)
        replay()
        return len(timed)

    clock = SimpleNamespace(device=torch.device("cpu"), kind="hip", copies=lambda _: 2, time_us=time_us)
    floor = probe.Floor(clock)
    assert floor.time_us(100_000) == 2
    assert len(timed) == 2 * probe.library().lkv_probe_hip_read_variants()
