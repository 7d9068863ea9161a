"""Promise 6 for shapes, dtypes, strides and devices: a refusal names the argument, its value and what is allowed."""

import contextlib
import math

import pytest
import torch

import latentkv as lkv
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.memory import Pool
from harness.sparse import SparseCase
from harness.spec import GPU, Spec, runs_gpu_code


@contextlib.contextmanager
def refused(error, *words):
    with pytest.raises(error) as caught:
        yield
    missing = [word for word in words if word not in str(caught.value)]
    assert not missing, f"{missing} not in: {caught.value}"


def table_of(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


class Arguments(dict):
    __getattr__ = dict.__getitem__


def arguments_of(case):
    return Arguments(case.arguments, q=case.q, cache=case.pool.cache, out=case.out.tensor, lse=case.lse.tensor)


def assert_decode_refused(case, changes, error, *words):
    before = case.pool.snapshot()
    with refused(error, *words):
        case.launch(**changes)
    assert (case.out.buffer == 0xFF).all()
    assert (case.lse.buffer == 0xFF).all()
    assert_same_bits(case.pool.snapshot(), before, "cache")
    case.verify()


# Spec fields; what to change in the call; the error; words of its message.
DECODE = {
    "q_float64": ({}, lambda a: dict(q=a.q.double()), TypeError, "q", "float64", "bfloat16"),
    "q_integer": ({}, lambda a: dict(q=a.q.int()), TypeError, "q", "int32", "bfloat16"),
    "q_other_16_bit_type": ({}, lambda a: dict(q=a.q.half(), out=None), TypeError, "q", "float16", "bfloat16"),
    "q_not_a_tensor": ({}, lambda a: dict(q="query"), TypeError, "q", "str"),
    "q_without_memory": ({}, lambda a: dict(q=a.q.to("meta"), out=None), ValueError, "q is on meta", "CPU"),
    "q_too_narrow": ({}, lambda a: dict(q=a.q[..., :512]), ValueError, "q", "512", "576"),
    "q_two_axes": ({}, lambda a: dict(q=a.q[0, 0]), ValueError, "q", "[16, 576]", "heads"),
    "q_five_axes": ({}, lambda a: dict(q=a.q[None]), ValueError, "q", "5"),
    "q_last_axis_strided": ({}, lambda a: dict(q=every_other(a.q)), ValueError, "q", "contiguous"),
    "pair_swapped": ({}, lambda a: dict(q=(a.q[..., 512:], a.q[..., :512])), ValueError, "q", "64", "512"),
    "pair_of_two_types": ({}, lambda a: dict(q=(a.q[..., :512], a.q[..., 512:].half())), TypeError, "rope", "float16"),
    "pair_of_two_shapes": (
        {},
        lambda a: dict(q=(a.q[..., :512], a.q[:2, ..., 512:])),
        ValueError,
        "rope",
        "[2, 1, 16, 64]",
    ),
    "q_in_three_parts": ({}, lambda a: dict(q=a.q.split(192, -1)), ValueError, "q", "3"),
    "fp8_q_without_scale": (dict(q_type="fp8"), lambda a: dict(q_scale=None), ValueError, "q_scale"),
    "q_scale_nan": (dict(q_type="fp8"), lambda a: dict(q_scale=math.nan), ValueError, "q_scale", "nan", "finite"),
    "q_scale_for_each_head": (
        dict(q_type="fp8"),
        lambda a: dict(q_scale=a.lse.new_ones(16)),
        ValueError,
        "q_scale",
        "16",
    ),
    "sm_scale_nan": ({}, lambda a: dict(sm_scale=math.nan), ValueError, "sm_scale", "nan", "finite"),
    "sm_scale_infinite": ({}, lambda a: dict(sm_scale=-math.inf), ValueError, "sm_scale", "inf", "finite"),
    "sm_scale_past_float32": ({}, lambda a: dict(sm_scale=1e60), ValueError, "sm_scale"),
    "sm_scale_none": ({}, lambda a: dict(sm_scale=None), TypeError, "sm_scale is None", "float"),
    "sm_scale_tensor": ({}, lambda a: dict(sm_scale=a.lse.new_ones(())), TypeError, "sm_scale is an array", "float"),
    "cache_is_a_tensor": ({}, lambda a: dict(cache=a.cache.data), TypeError, "cache", "Cache"),
    "no_addressing": ({}, lambda a: dict(block_table=None), ValueError, "block_table", "kv_indptr"),
    "two_addressings": ({}, lambda a: dict(kv_indptr=a.seq_lens.new_zeros(4)), ValueError, "block_table", "kv_indptr"),
    "kv_indices_with_a_table": ({}, lambda a: dict(kv_indices=a.seq_lens), ValueError, "kv_indices"),
    "table_without_lengths": ({}, lambda a: dict(seq_lens=None), ValueError, "seq_lens"),
    "table_of_floats": (
        {},
        lambda a: dict(block_table=a.block_table.float()),
        TypeError,
        "block_table",
        "float32",
        "int32",
    ),
    "table_sparse": ({}, lambda a: dict(block_table=a.block_table.to_sparse()), TypeError, "block_table", "sparse_coo"),
    "table_one_axis": ({}, lambda a: dict(block_table=a.block_table[0]), ValueError, "block_table", "[5]"),
    "table_too_few_rows": (
        {},
        lambda a: dict(block_table=a.block_table[:2]),
        ValueError,
        "block_table",
        "[2, 5]",
        "[3, 5]",
    ),
    "table_transposed": (
        {},
        lambda a: dict(block_table=every_other(a.block_table)),
        ValueError,
        "block_table",
        "contiguous",
    ),
    "lengths_int16": ({}, lambda a: dict(seq_lens=a.seq_lens.short()), TypeError, "seq_lens", "int16", "int64"),
    "lengths_too_few": ({}, lambda a: dict(seq_lens=a.seq_lens[:2]), ValueError, "seq_lens", "[2]", "[3]"),
    "lengths_as_a_list": ({}, lambda a: dict(seq_lens=[70, 5, 131]), TypeError, "seq_lens", "list"),
    "indptr_too_short": (
        dict(addressing="indptr"),
        lambda a: dict(kv_indptr=a.kv_indptr[:3]),
        ValueError,
        "kv_indptr",
        "[4]",
    ),
    "kv_indices_two_axes": (
        dict(addressing="indices"),
        lambda a: dict(kv_indices=a.kv_indices[None]),
        ValueError,
        "kv_indices",
    ),
    "qo_indptr_with_batched_q": ({}, lambda a: dict(qo_indptr=a.seq_lens.new_zeros(4)), ValueError, "q", "qo_indptr"),
    "qo_indptr_empty": (
        dict(q_len=(1, 1, 1)),
        lambda a: dict(qo_indptr=a.qo_indptr[:0]),
        ValueError,
        "qo_indptr",
        "[0]",
    ),
    "max_q_len_negative": (dict(q_len=(1, 1, 1)), lambda a: dict(max_q_len=-2), ValueError, "max_q_len", "-2"),
    "max_q_len_float": (dict(q_len=(1, 1, 1)), lambda a: dict(max_q_len=2.5), TypeError, "max_q_len", "2.5", "integer"),
    "visible_for_each_request": (dict(q_len=2), lambda a: dict(visible=a.seq_lens), ValueError, "visible", "[3]"),
    "sink_bf16": ({}, lambda a: dict(sink=a.q.new_zeros(16)), TypeError, "sink", "bfloat16", "float32"),
    "sink_too_short": ({}, lambda a: dict(sink=a.lse.new_zeros(8)), ValueError, "sink", "[8]", "[16]"),
    "out_float32": ({}, lambda a: dict(out=a.out.float()), TypeError, "out", "float32", "bfloat16"),
    "out_as_wide_as_q": ({}, lambda a: dict(out=a.q.clone()), ValueError, "out", "576", "512"),
    "out_is_part_of_q": ({}, lambda a: dict(out=a.q[..., :512]), ValueError, "out", "overlaps", "q"),
    "out_in_the_cache": (
        {},
        lambda a: dict(out=a.cache.data[:3, None, :16, :512]),
        ValueError,
        "out",
        "overlaps",
        "cache",
    ),
    "out_broadcast": ({}, lambda a: dict(out=a.out[:1].expand(3, -1, -1, -1)), ValueError, "out", "overlaps"),
    "lse_bf16": ({}, lambda a: dict(lse=a.lse.bfloat16()), TypeError, "lse", "bfloat16", "float32"),
    "lse_heads_first": ({}, lambda a: dict(lse=a.lse.mT), ValueError, "lse", "[3, 16, 1]", "[3, 1, 16]"),
    "workspace_is_a_number": ({}, lambda a: dict(workspace=1 << 20), TypeError, "workspace", "Workspace"),
}


@table_of(DECODE)
def test_decode(device, case):
    fields, changes, *refusal = case
    call = Case(Spec(**fields), device)
    assert_decode_refused(call, changes(arguments_of(call)), *refusal)


def test_sm_scale_has_no_default(device):
    case = Case(Spec(), device)
    del case.arguments["sm_scale"]
    with refused(TypeError, "sm_scale"):
        case.call()


@pytest.mark.parametrize("name", ["q", "block_table", "seq_lens", "out", "lse"])
def test_a_tensor_on_another_device_is_not_moved(cuda, name):
    case = Case(Spec(), cuda)
    assert_decode_refused(case, {name: arguments_of(case)[name].cpu()}, ValueError, name, "cpu", GPU)


def test_a_workspace_on_another_device(cuda):
    case = Case(Spec(), cuda)
    assert_decode_refused(
        case, {"workspace": lkv.Workspace(case.workspace_size(), "cpu")}, ValueError, "workspace", "cpu"
    )


@pytest.mark.small
@pytest.mark.parametrize("share", [0, 0.5, 0.999999])
def test_a_short_workspace(device, share):
    case = Case(Spec(), device)
    if not (needed := case.workspace_size()):
        pytest.skip("the CPU needs none")
    short = lkv.Workspace(int(needed * share), device)
    assert_decode_refused(case, {"workspace": short}, ValueError, f"workspace has {short.nbytes} bytes", str(needed))


def misaligned(tensor, how):
    if how == "address":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return torch.nn.functional.pad(tensor, (0, 4))[..., :-4]


@pytest.mark.small
@pytest.mark.parametrize("how", ["address", "stride"])
@pytest.mark.parametrize("name", ["q", "out", "cache"])
def test_only_a_gpu_needs_alignment(device, name, how):
    case = Case(Spec(), device)
    tensor = misaligned(case.pool.cache.data if name == "cache" else arguments_of(case)[name], how)

    def call():
        return case.call(**{name: lkv.Cache(tensor) if name == "cache" else tensor})

    if not runs_gpu_code(device):
        case.check(call())
        return
    with refused(ValueError, name, "16"):
        call()


@pytest.mark.parametrize("format", ["fp8", "fp32"])
def test_no_kernel_takes_fp32_on_a_gpu(device, format):
    if not runs_gpu_code(device):
        pytest.skip("the CPU does")
    case = Case(Spec("fp8"), device)
    cache = lkv.Cache(case.pool.cache.data.float()) if format == "fp32" else case.pool.cache
    with refused(NotImplementedError, "float32", "CPU"):
        case.call(q=case.q.float(), cache=cache)


@pytest.mark.parametrize("name", ["scale", "q_scale"])
def test_a_scale_tensor_that_is_not_finite(device, name):
    case = Case(Spec("fp8", q_type="fp8", scale_tensors=True), device)
    (case.pool.cache.scale if name == "scale" else case.arguments[name]).fill_(math.inf)
    with refused(ValueError, name, "inf", "finite"):
        case.call(validate=True)


def test_a_scale_of_zero_is_not_taken_for_one(device):
    """The C ABI's default is a zero field."""
    with refused(ValueError, "scale", "0"):
        lkv.Cache(Pool(Spec("fp8"), 1, device).cache.data, scale=0.0)


@pytest.mark.extended
@table_of(
    {
        "floats": (lambda indices: indices.float(), TypeError, "indices", "float32"),
        "too_few_rows": (lambda indices: indices[:2], ValueError, "indices", "[2, 1, 40]", "[3, 1, 40]"),
        "one_axis": (lambda indices: indices[0, 0], ValueError, "indices", "[40]"),
    }
)
def test_sparse_decode(device, case):
    call = SparseCase(Spec(), device, 40)
    assert_decode_refused(call, {"indices": case[0](call.arguments["indices"])}, *case[1:])


BF16, BYTE, E4M3 = torch.bfloat16, torch.uint8, torch.float8_e4m3fn
# `new(dtype, *shape)` makes a tensor.
CACHES = {
    "unknown_format": (lambda new: lkv.Cache(new(BYTE, 2, 8, 576), "int8"), ValueError, "format", "int8", "mxfp4"),
    "bytes_without_format": (lambda new: lkv.Cache(new(BYTE, 2, 8, 576)), ValueError, "format", "uint8", "fp8"),
    "wrong_dtype": (lambda new: lkv.Cache(new(BF16, 2, 8, 576), "fp8", 1.0), TypeError, "data", "bfloat16", "e4m3"),
    "e5m2": (lambda new: lkv.Cache(new(torch.float8_e5m2, 2, 8, 576), "fp8", 1.0), TypeError, "data", "e5m2"),
    "fnuz": (lambda new: lkv.Cache(new(torch.float8_e4m3fnuz, 2, 8, 576), "fp8", 1.0), TypeError, "data", "fnuz"),
    "fn_as_fnuz": (lambda new: lkv.Cache(new(E4M3, 2, 8, 576), "fp8_fnuz", 1.0), TypeError, "e4m3fn;", "e4m3fnuz"),
    "no_memory": (lambda new: lkv.Cache(new(BF16, 2, 8, 576).to("meta")), ValueError, "cache.data is on meta"),
    "one_axis": (lambda new: lkv.Cache(new(BF16, 576)), ValueError, "data", "[576]", "page_size"),
    "two_kv_heads": (lambda new: lkv.Cache(new(BF16, 2, 8, 2, 576)), ValueError, "data", "[2, 8, 2, 576]"),
    "empty_pages": (lambda new: lkv.Cache(new(BF16, 2, 0, 576)), ValueError, "data", "page_size"),
    "short_rows": (lambda new: lkv.Cache(new(BF16, 2, 8, 320)), ValueError, "data", "320", "latent_dim"),
    "odd_rope": (lambda new: lkv.Cache(new(BF16, 2, 8, 584)), ValueError, "data", "584", "32"),
    "odd_latent": (lambda new: lkv.Cache(new(BF16, 2, 8, 576), latent_dim=500), ValueError, "latent_dim", "500", "32"),
    "no_latent": (lambda new: lkv.Cache(new(BF16, 2, 8, 576), latent_dim=0), ValueError, "latent_dim", "0"),
    "latent_past_32_bits": (
        lambda new: lkv.Cache(new(BF16, 2, 8, 576), latent_dim=2**32 + 512),
        ValueError,
        "latent_dim",
    ),
    "strided_rows": (lambda new: lkv.Cache(new(BF16, 2, 8, 1152)[..., ::2]), ValueError, "data", "contiguous"),
    "fp8_scale_infinite": (lambda new: lkv.Cache(new(E4M3, 2, 8, 576), scale=math.inf), ValueError, "scale", "inf"),
    "fp8_scale_per_token": (
        lambda new: lkv.Cache(new(E4M3, 2, 8, 576), scale=new(torch.float32, 16)),
        ValueError,
        "scale",
        "[16]",
    ),
    "fp8_scale_bf16": (lambda new: lkv.Cache(new(E4M3, 2, 8, 576), scale=new(BF16, 1)), TypeError, "scale", "float32"),
    "mxfp4_without_scales": (lambda new: lkv.Cache(new(BYTE, 2, 8, 288), "mxfp4"), ValueError, "scale"),
    "mxfp4_one_scale": (lambda new: lkv.Cache(new(BYTE, 2, 8, 288), "mxfp4", 0.5), ValueError, "scale", "0.5"),
    "mxfp4_short_scale_rows": (
        lambda new: lkv.Cache(new(BYTE, 2, 8, 288), "mxfp4", new(BYTE, 16, 17)),
        ValueError,
        "scale",
        "17",
        "18",
    ),
    "mxfp4_too_few_scale_rows": (
        lambda new: lkv.Cache(new(BYTE, 2, 8, 288), "mxfp4", new(BYTE, 15, 18)),
        ValueError,
        "scale",
        "15",
        "16",
    ),
    "rope16_without_rope": (
        lambda new: lkv.Cache(new(BYTE, 2, 8, 256), "mxfp4_rope16", new(BYTE, 16, 16)),
        ValueError,
        "rope",
    ),
    "rope_too_few_pages": (
        lambda new: lkv.Cache(new(BF16, 2, 8, 512), rope=new(BF16, 1, 8, 64)),
        ValueError,
        "rope",
        "[1, 8, 64]",
    ),
    "rope_twice": (
        lambda new: lkv.Cache(new(BF16, 2, 8, 576), rope=new(BF16, 2, 8, 64)),
        ValueError,
        "rope",
        "576",
        "512",
    ),
    "empty_negative_pages": (lambda new: lkv.Cache.empty(-1, 8, "bf16"), ValueError, "pages", "-1"),
    "empty_unknown_format": (lambda new: lkv.Cache.empty(1, 8, "fp4"), ValueError, "format", "fp4", "mxfp4"),
    "quantize_integers": (lambda new: lkv.quantize(new(torch.int32, 4, 576), "fp8"), TypeError, "kv", "int32"),
    "quantize_one_axis": (lambda new: lkv.quantize(new(BF16, 576), "fp8"), ValueError, "kv", "576"),
    "quantize_two_kv_heads": (lambda new: lkv.quantize(new(BF16, 4, 8, 2, 576), "fp8"), ValueError, "kv", "KV head"),
    "quantize_empty_pages": (lambda new: lkv.quantize(new(BF16, 4, 0, 576), "fp8"), ValueError, "kv", "[4, 0, 576]"),
    "quantize_odd_width": (lambda new: lkv.quantize(new(BF16, 4, 577), "mxfp4"), ValueError, "kv", "577"),
    "quantize_bf16_with_a_scale": (lambda new: lkv.quantize(new(BF16, 4, 576), "bf16", 2.0), ValueError, "scale"),
    "quantize_scale_nan": (lambda new: lkv.quantize(new(BF16, 4, 576), "fp8", math.nan), ValueError, "scale", "nan"),
    "negative_workspace": (lambda new: lkv.Workspace(-1, "cpu"), ValueError, "-1"),
    "workspace_on_no_device": (lambda new: lkv.Workspace(1024, "tpu"), ValueError, "device", "tpu"),
}
MERGES = {
    "nothing": (lambda out, lse: ([], []), ValueError, "outs", "0"),
    "fewer_lses": (lambda out, lse: ([out, out], [lse]), ValueError, "outs", "lses"),
    "two_shapes": (lambda out, lse: ([out, out[:1]], [lse, lse]), ValueError, "outs[1]", "[1, 16, 512]"),
    "two_dtypes": (lambda out, lse: ([out, out.half()], [lse, lse]), TypeError, "outs[1]", "float16"),
    "lse_bf16": (lambda out, lse: ([out, out], [lse, lse.bfloat16()]), TypeError, "lses[1]", "float32"),
    "lse_transposed": (lambda out, lse: ([out], [lse.T]), ValueError, "lses[0]", "[16, 2]", "[2, 16]"),
}
APPENDS = {
    "narrow_rows": (lambda kv, slots: (kv[:, :512], slots), ValueError, "kv", "512", "576"),
    "integer_rows": (lambda kv, slots: (kv.int(), slots), TypeError, "kv", "int32"),
    "pair_of_two_lengths": (lambda kv, slots: ((kv[:, :512], kv[:2, 512:]), slots), ValueError, "rope", "[2, 64]"),
    "too_few_slots": (lambda kv, slots: (kv, slots[:2]), ValueError, "slots", "[2]", "[3]"),
    "float_slots": (lambda kv, slots: (kv, slots.float()), TypeError, "slots", "float32"),
    "no_slots": (lambda kv, slots: (kv, None), TypeError, "slots"),
}


@table_of(CACHES)
def test_making_a_cache_or_workspace(device, case):
    with refused(*case[1:]):
        case[0](lambda dtype, *shape: torch.ones(shape, device=device).to(dtype))


@table_of(MERGES)
def test_merge(device, case):
    with refused(*case[1:]):
        lkv.merge(*case[0](torch.ones(2, 16, 512, dtype=BF16, device=device), torch.ones(2, 16, device=device)))


@table_of(APPENDS)
def test_append(device, case):
    pool = Pool(Spec("mxfp4"), 1, device)
    with refused(*case[1:]):
        lkv.append(pool.cache, *case[0](torch.ones(3, 576, dtype=BF16, device=device), torch.arange(3, device=device)))
    assert (pool.snapshot() == 0xFF).all()
