"""NumPy, JAX and CuPy arrays give the bits that PyTorch's do, and results in their own framework."""

import os
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch

import latentkv as lkv
from harness.spec import needs_the_cpu, skip_what_nvidia_lacks

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with the other tests

RANDOM = np.random.default_rng(0)
KV = RANDOM.standard_normal((6, 8, 576), np.float32).astype(np.float16)
Q = RANDOM.standard_normal((2, 2, 5, 576), np.float32).astype(np.float16)
ADDRESS = {"block_table": np.array([[4, 1, 3], [0, 5, -1]], np.int32), "seq_lens": np.array([21, 9], np.int32)}


class Framework(NamedTuple):
    name: str
    device: str
    put: Any
    get: Any

    def address(self):
        return {name: self.put(array) for name, array in ADDRESS.items()}


def pytorch(device):
    def put(array):
        dtype = getattr(torch, array.dtype.name)
        return torch.from_numpy(array.copy().view(np.uint8)).view(dtype).to(device)

    def get(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        return tensor.cpu().view(torch.uint8).numpy().view(getattr(ml_dtypes, dtype, dtype))

    return Framework("torch", device, put, get)


@pytest.fixture(params=["numpy-cpu", "jax-cpu", "jax-cuda", "cupy-cuda"])
def framework(request):
    name, device = request.param.split("-")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    module = pytest.importorskip(name)
    if name == "jax":
        try:
            place = module.devices("cpu" if device == "cpu" else "gpu")[0]
        except RuntimeError:
            pytest.skip("JAX has no GPU back end")
        return Framework(name, device, lambda array: module.device_put(array, place), np.asarray)
    return Framework(name, device, module.array, np.asarray if name == "numpy" else module.asnumpy)


def attend(framework, format, dtype):
    cache = lkv.quantize(framework.put(KV.astype(dtype)), format)
    q = framework.put(Q.astype(dtype))
    out, lse = lkv.decode(q, cache, sm_scale=0.1, return_lse=True, **framework.address())
    slots = framework.put(np.array([[[3, -1, 40]] * 2] * 2, np.int32))
    sparse = lkv.sparse_decode((q[..., :512], q[..., 512:]), cache, slots, sm_scale=0.1, return_lse=True)
    results = [
        cache.data.view(framework.put(np.zeros(1, np.uint8)).dtype),
        lkv.dequantize(cache),
        out,
        lse,
        *lkv.merge([out, sparse[0]], [lse, sparse[1]]),
    ]
    assert {type(result) for result in results} == {type(q)}
    return [framework.get(result) for result in results]


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("fp16", np.float16), ("mxfp4", np.float16)]
    + [(format, ml_dtypes.bfloat16) for format in ("bf16", "fp8", "fp8_fnuz", "mxfp4_rope16", "fp8_ds_mla")],
)
def test_same_bits_as_pytorch(framework, format, dtype):
    skip_what_nvidia_lacks(framework.device, format)
    expected = attend(pytorch(framework.device), format, dtype)
    for got, wanted in zip(attend(framework, format, dtype), expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert got.tobytes() == wanted.tobytes()


def test_writes_in_place_unless_immutable(framework):
    cache = lkv.Cache(framework.put(np.zeros_like(KV)))
    rows, slots = framework.put(KV[0, :1]), framework.put(np.array([9], np.int32))
    q, out = framework.put(Q), framework.put(np.ones((2, 2, 5, 512), np.float16))
    if framework.name == "jax":
        with pytest.raises(ValueError, match=r"cache\.data is an immutable"):
            lkv.append(cache, rows, slots)
        with pytest.raises(ValueError, match="out is an immutable"):
            lkv.decode(q, cache, sm_scale=0.1, out=out, **framework.address())
        return
    assert lkv.decode(q, cache, sm_scale=0.1, out=out, **framework.address()) is out
    assert not framework.get(out).any()
    lkv.append(cache, rows, slots)
    assert np.array_equal(framework.get(cache.data)[1, 1], KV[0, 0])


def test_a_wrong_dtype_is_named(framework):
    address = framework.address() | {"seq_lens": framework.put(np.array([1, 1], np.int16))}
    with pytest.raises(TypeError, match="seq_lens has dtype int16; it must be int32 or int64"):
        lkv.decode(framework.put(Q), lkv.Cache(framework.put(KV)), sm_scale=0.1, **address)


def test_an_empty_batch(framework):
    no_requests = framework.put(np.zeros(1, np.int32))
    out = lkv.decode(framework.put(Q[:0]), lkv.Cache(framework.put(KV)), sm_scale=0.1, kv_indptr=no_requests)
    assert out.shape == (0, 2, 5, 512)


def test_frameworks_mix_and_the_result_follows_q(framework):
    other = pytorch(framework.device)
    expected = lkv.decode(other.put(Q), lkv.Cache(other.put(KV)), sm_scale=0.1, **other.address())
    q = framework.put(Q)
    out = lkv.decode(q, lkv.Cache(other.put(KV)), sm_scale=0.1, **framework.address())
    assert type(out) is type(q)
    assert np.array_equal(framework.get(out), other.get(expected))


@needs_the_cpu
def test_numpy_read_only_and_reversed_views():
    expected = lkv.decode(Q, lkv.Cache(KV), sm_scale=0.1, **ADDRESS)
    q, kv = Q[::-1, :, ::-1].copy()[::-1, :, ::-1], KV[::-1, ::-1].copy()[::-1, ::-1]
    q.flags.writeable = kv.flags.writeable = False
    assert np.array_equal(lkv.decode(q, lkv.Cache(kv), sm_scale=np.float32(0.1), **ADDRESS), expected)
    with pytest.raises(ValueError, match=r"cache\.data is an immutable"):
        lkv.append(lkv.Cache(kv), KV[0], np.arange(8))


def test_numpy_layouts_that_no_tensor_has():
    with pytest.raises(TypeError, match=r"cache\.data has dtype unknown"):
        lkv.Cache(KV.astype(KV.dtype.newbyteorder()))
    with pytest.raises(ValueError, match=r"strides of \(1153, 2\) bytes"):
        lkv.Cache(np.lib.stride_tricks.as_strided(KV, (4, 576), (1153, 2)))


def test_what_is_no_array_is_named():
    with pytest.raises(TypeError, match="seq_lens is of type list"):
        lkv.decode(Q, lkv.Cache(KV), sm_scale=0.1, **ADDRESS | {"seq_lens": [1, 2]})
    with pytest.raises(TypeError, match="cache is of type ndarray"):
        lkv.decode(Q, KV, sm_scale=0.1, **ADDRESS)


def test_jax_tracers_are_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda q: lkv.decode(q, lkv.Cache(KV), sm_scale=0.1, **ADDRESS))(Q)


def test_pytorch_narrow_dtypes_and_gradients(device):
    tensors = pytorch(device)
    cache = lkv.quantize(tensors.put(KV).requires_grad_(), "mxfp4")
    typed = lkv.Cache(cache.data.view(torch.float4_e2m1fn_x2), scale=cache.scale.view(torch.float8_e8m0fnu))
    out = lkv.decode(torch.nn.Parameter(tensors.put(Q)), typed, sm_scale=0.1, **tensors.address())
    assert typed.format == "mxfp4"
    assert torch.equal(out, lkv.decode(tensors.put(Q), cache, sm_scale=0.1, **tensors.address()))


def test_cupy_calls_run_on_its_current_stream(cuda):
    cupy = pytest.importorskip("cupy")
    q, cache = cupy.array(Q), lkv.Cache(cupy.array(KV))
    address = {name: cupy.array(array) for name, array in ADDRESS.items()}
    expected = lkv.decode(q, cache, sm_scale=0.1, **address).get()
    out = cupy.zeros_like(cupy.array(expected))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        lkv.decode(q, cache, sm_scale=0.1, out=out, **address)
        graph = stream.end_capture()
        cupy.cuda.Device().synchronize()
        assert not out.get().any()
        graph.launch()
        assert np.array_equal(out.get(), expected)
