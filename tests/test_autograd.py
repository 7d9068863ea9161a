"""Under autograd and PyTorch's tracers, a call is right or raises. It is never dropped, and loses no gradient."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import latentkv as lkv

NO_BACKWARD = "has no backward pass"


def draw(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).bfloat16().to(device) for shape in ((2, 4, 576), (6, 576))]


def attend(q, cache, **options):
    return lkv.decode(q, cache, sm_scale=0.1, kv_indptr=torch.arange(3, device=q.device) * 3, **options)


def every_call(q, kv, format="fp8"):
    cache = lkv.quantize(kv, format)
    lkv.append(cache, -kv[:2], torch.arange(2, device=q.device))
    workspace = lkv.Workspace(32 << 20, q.device)
    first = attend(q, cache, return_lse=True, workspace=workspace)
    second = lkv.sparse_decode(q, cache, torch.arange(2, device=q.device)[:, None], sm_scale=0.1, return_lse=True)
    return lkv.merge(*zip(first, second, strict=True))


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "fake": lambda function, inputs: make_fx(function, tracing_mode="fake")(*inputs),
}


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_every_call(device, tracer, format):
    traced = TRACERS[tracer](lambda q, kv: every_call(q, kv, format), draw(device))
    torch.testing.assert_close(traced(*draw(device, 1)), every_call(*draw(device, 1), format), rtol=0, atol=0)


def test_dequantize_is_traced(device):
    cache = lkv.quantize(draw(device)[1], "mxfp4")
    traced = make_fx(lambda: lkv.dequantize(cache))()
    lkv.append(cache, draw(device, 1)[1], torch.arange(6, device=device))
    assert torch.equal(traced(), lkv.dequantize(cache))


def test_fake_tensors_give_shapes_and_are_never_read():
    with FakeTensorMode():
        q, kv = torch.empty(2, 4, 576), torch.empty(6, 576)
        assert attend(q, lkv.Cache(kv)).shape == (2, 4, 512)
    with pytest.raises(TypeError, match="FakeTensor"):
        lkv.dequantize(lkv.Cache(kv))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(
            lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace"),
        ),
        lambda function, inputs: torch.func.functionalize(function),
        lambda function, inputs: lambda q, kv: torch.vmap(function, (0, None))(q[None], kv)[0],
    ],
    ids=["jit", "functionalize", "vmap"],
)
def test_other_transforms_are_right_or_raise(transform):
    def function(q, kv):
        return attend(q, lkv.Cache(kv))

    try:
        result = transform(function, tuple(draw("cpu")))(*draw("cpu", 1))
    except (RuntimeError, TypeError):
        return
    assert torch.equal(result, function(*draw("cpu", 1)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wanted", ["q", "kv", "sink"])
def test_a_gradient_of_decode_raises(device, wanted, compiled):
    inputs = dict(zip(("q", "kv", "sink"), (*draw(device), torch.zeros(4, device=device)), strict=True))

    def function(q, kv, sink):
        return attend(q, lkv.Cache(kv), sink=sink, return_lse=True)

    expected = function(**inputs)
    inputs[wanted].requires_grad_()
    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    for which in range(2):
        result = function(**inputs)[which]
        assert torch.equal(result, expected[which])
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            torch.autograd.grad(result.sum() + inputs[wanted].sum(), inputs[wanted])
    with torch.no_grad():
        assert not function(**inputs)[0].requires_grad


@pytest.mark.parametrize("read", [lambda q, cache: attend(q, cache), lambda q, cache: lkv.dequantize(cache)])
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_a_gradient_through_a_cache_raises(device, format, read):
    q, kv = draw(device)
    appended = lkv.quantize(kv, format)
    lkv.append(appended, kv.requires_grad_(), torch.arange(6, device=device))
    lkv.append(appended, kv[:1].detach(), torch.arange(1, device=device))
    for cache in (appended, lkv.quantize(kv, format)):
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            torch.autograd.grad(read(q, cache).sum() + kv.sum(), kv)


def test_a_gradient_of_merge_raises(device):
    outs, lses = torch.ones(2, 3, 32, device=device, requires_grad=True), torch.zeros(2, 3, device=device)
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        lkv.merge(outs, lses)[0].sum().backward()


def test_a_forward_derivative_raises(device):
    q, kv = draw(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attend(forward_ad.make_dual(q, q), lkv.Cache(kv))


@pytest.mark.parametrize("written", ["data", "rope", "out", "lse", "merged"])
def test_autograd_sees_a_write_to_what_it_saved(device, written):
    q, kv = draw(device)
    tensors = dict(data=kv[:, :512].clone(), rope=kv[:, 512:].clone(), out=q[..., :512].clone(), lse=q[..., 0].float())
    tensors["merged"] = tensors["out"].clone()
    loss = (torch.ones((), device=device, requires_grad=True) * tensors[written]).sum()
    cache = lkv.Cache(tensors["data"], rope=tensors["rope"])
    lkv.append(cache, -kv, torch.arange(6, device=device))
    attend(q, cache, out=tensors["out"], lse=tensors["lse"])
    lkv.merge([tensors["out"]], [tensors["lse"]], out=tensors["merged"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overwriting_a_result_does_not_keep_its_gradient(device):
    q, kv = draw(device)
    out = q[..., :512].clone().requires_grad_() * 2
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        attend(q, lkv.Cache(kv), out=out).sum().backward()


def test_inference_mode(device):
    expected = every_call(*draw(device))
    with torch.inference_mode():
        torch.testing.assert_close(every_call(*draw(device)), expected, rtol=0, atol=0)


def test_the_negative_bit_is_refused(device):
    q, kv = draw(device)
    cache = lkv.Cache(kv)
    for name, call in {
        "q": lambda: attend(q._neg_view(), cache),
        "out": lambda: attend(q, cache, out=q[..., :512].clone()._neg_view()),
        "cache.data": lambda: lkv.Cache(kv._neg_view()),
        "kv": lambda: lkv.append(cache, kv.clone()._neg_view(), torch.arange(6, device=device)),
        "one of outs": lambda: lkv.merge([kv._neg_view()], [kv[:, 0].float()]),
    }.items():
        with pytest.raises(TypeError, match=f"{name} has PyTorch's negative bit"):
            call()
