"""aiter's calls, in the ways that programs use them."""

import math

import pytest
import torch

import latentkv as lkv
from adapter_tools import from_plus_infinity, graphed
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import Spec, named
from latentkv.compat import aiter
from latentkv.compat._common import native_fp8_is_fnuz
from latentkv.compat.aiter import dtypes
from latentkv.compat.aiter.mla import mla_decode_fwd
from latentkv.compat.aiter.utility.fp4_utils import dynamic_mxfp4_quant, e8m0_to_f32, mxfp4_to_f32
from latentkv.integrations.context_parallel import Shard

BASE = Spec(
    lengths=(70, 0, 131, 5),
    q_len=(1, 1, 1, 1),
    addressing="indices",
    page_size=1,
    spare_entries=0,
    cache_axes=4,
    scale_tensors=True,
)
FP8 = dict(format="fp8", q_type="fp8")
METADATA = ("work_meta_data", "work_indptr", "work_info_set", "reduce_indptr", "reduce_final_map", "reduce_partial_map")
FNUZ = dict(format="fp8_fnuz", q_type="fp8_fnuz")
each_precision = named({"bf16": {}, "fp8": FP8, "fp8_cache": dict(format="fp8"), "fnuz": FNUZ})


class Program:
    """A case in aiter's terms."""

    def __init__(self, device, **changes):
        self.case = case = Case(BASE.but(**changes), device)
        self.spec, given, cache = case.spec, case.arguments, case.pool.cache
        lengths = given["seq_lens"]
        # At page size 1 aiter ignores these, and the contest's reference passes whole lengths.
        last_page_lens = lengths if self.spec.page_size == 1 else (lengths - 1) % self.spec.page_size + 1
        self.q, self.kv = case.q, cache.data.view(cache.pages, cache.page_size, 1, -1)
        self.indices = (given["qo_indptr"], given["kv_indptr"], given["kv_indices"], last_page_lens)
        self.scales = dict(q_scale=given.get("q_scale"), kv_scale=cache.scale)
        self.longest = max(self.spec.q_lens)
        self.out = self.nans(*self.q.shape[:2], 512, dtype=dtypes.bf16)

    def nans(self, *shape, dtype=torch.float32):
        return torch.full(shape, math.nan, dtype=dtype, device=self.q.device)

    def metadata(self, **options):
        sizes = aiter.get_mla_metadata_info_v1(4, self.longest, 16, self.q.dtype, self.kv.dtype, is_sparse=False)
        buffers = [torch.empty(shape, dtype=dtype, device=self.q.device) for shape, dtype in sizes]
        pointers, work_indptr, work_info_set, *reduce = buffers
        qo_indptr, kv_indptr, _, last_page_lens = self.indices
        aiter.get_mla_metadata_v1(
            qo_indptr, kv_indptr, last_page_lens, 16, 1, True, pointers, work_info_set, work_indptr, *reduce, **options
        )
        return dict(zip(METADATA, buffers, strict=True))

    def decode(self, **changes):
        options = dict(page_size=self.spec.page_size, sm_scale=self.spec.sm_scale) | self.scales | changes
        return mla_decode_fwd(self.q, self.kv, self.out, *self.indices, self.longest, **options)

    def stage1(self, division, split_data, split_lse, *rest, **named):
        numbers = (self.longest, self.spec.page_size, 1, self.spec.sm_scale)
        aiter.mla_decode_stage1_asm_fwd(
            self.q, self.kv, *self.indices, *division, *numbers, split_data, split_lse, self.out, *rest, **named
        )

    def persistent_stages(self):
        """The arguments that the two stages begin with."""
        metadata = self.metadata()
        rows = len(metadata["reduce_partial_map"]) * self.longest
        partials = (self.nans(rows, 1, 16, 512), self.nans(rows, 1, 16, 1))
        buffers = list(metadata.values())
        return ((None, *buffers[:3]), *partials), (*partials, *buffers[3:], self.longest)

    def splits(self, count):
        return (torch.arange(5, dtype=dtypes.i32, device=self.q.device) * count, None, None, None)


@each_precision
def test_metadata_made_for_other_lengths_still_serves(device, changes):
    metadata = Program(device, lengths=(1, 1, 1, 1), **changes).metadata(dtype_q=dtypes.fp8, max_split_per_batch=32)
    program = Program(device, **changes)
    _, lse = graphed(device, lambda: program.decode(num_kv_splits=32, return_lse=True, **metadata))
    program.case.check(program.out, from_plus_infinity(lse))


@named(
    {
        "pages_of_2": dict(page_size=2),
        "pages_of_64": dict(page_size=64, lengths=(64, 0, 131, 1)),
        "ragged": dict(q_len=(4, 1, 2, 3)),
        "not_causal": dict(q_len=(4, 1, 2, 3), mask="none"),
        "12_heads": dict(heads=12),
    }
)
def test_decode(device, changes):
    program = Program(device, **changes)
    result, lse = graphed(device, lambda: program.decode(causal=program.spec.mask == "causal"))
    assert result is program.out
    assert lse is None
    program.case.check(program.out)


def test_defaults_and_spare_scales(device):
    program = Program(device, sm_scale=576**-0.5)
    spare = torch.full((1,), 3.0, device=device)  # engines pass scales for 16-bit tensors too
    logits, _ = program.decode(sm_scale=None, q_scale=spare, kv_scale=spare, return_logits=True)
    program.case.check(program.out)
    assert_same_bits(logits, program.out.float()[:, None])


def test_an_output_of_another_dtype(device):
    program = Program(device, **FP8)
    program.out = program.out.half()
    program.decode()
    program.case.check(program.out)


def test_context_parallel_ranks_merge_to_the_whole(device):
    program = Program(device, q_len=(3, 1, 2, 3), lengths=(70, 0, 131, 3))
    qo_indptr, global_indptr, slots, ones = program.indices
    outs, lses = [], []
    for rank in range(4):
        shares = [request[rank::4] for request in slots.split(program.spec.lengths)]
        local_indptr = torch.nn.functional.pad(Shard(rank, 4).lengths(global_indptr.diff()).cumsum(0), (1, 0)).int()
        program.indices = (qo_indptr, local_indptr, torch.cat(shares), ones)
        out, lse = program.decode(g_kv_indptr=global_indptr, cp_world_size=4, cp_rank=rank, return_lse=True)
        outs.append(out.clone())
        lses.append(from_plus_infinity(lse))
    program.case.check(*lkv.merge(outs, lses))


@each_precision
@pytest.mark.parametrize("form", ["old", "old_named", "old_mixed", "new", "new_mixed"])
def test_stage_1_then_reduce(device, changes, form):
    program = Program(device, q_len=(2, 1, 2, 2), **changes)
    first, second = program.persistent_stages()
    q_scale, kv_scale = program.scales.values()
    lse, early_lse = program.nans(7, 16), program.nans(7, 16)
    rest, names, reduce_rest, reduce_names = {
        "old": ((q_scale, kv_scale), {}, (program.out, lse), {}),
        "old_named": ((), program.scales, (), dict(final_output=program.out, final_lse=lse)),
        "old_mixed": ((q_scale,), dict(kv_scale=kv_scale), (program.out,), dict(final_lse=lse)),
        "new": ((early_lse, q_scale, kv_scale, None, 1, 0, None, 0, True), {}, (32, program.out, lse), {}),
        "new_mixed": (
            (early_lse, q_scale),
            dict(kv_scale=kv_scale),
            (),
            dict(num_kv_splits=32, final_output=program.out, final_lse=lse),
        ),
    }[form]

    def both_stages():
        program.stage1(*first, *rest, **names)
        aiter.mla_reduce_v1(*second, *reduce_rest, **reduce_names)

    graphed(device, both_stages)
    program.case.check(program.out, from_plus_infinity(lse))
    if form.startswith("new"):
        assert_same_bits(early_lse, lse)


@each_precision
@pytest.mark.parametrize("splits", [1, 5])
def test_the_caller_merges_the_splits(device, changes, splits):
    program = Program(device, lengths=(70, 1, 131, 5), **changes)
    data, lses, division = program.nans(4, splits, 16, 512), program.nans(4, splits, 16, 1), program.splits(splits)
    graphed(device, lambda: program.stage1(division, data, lses, **program.scales))
    program.case.check((lses.softmax(1) * data).sum(1).bfloat16(), lses.logsumexp(1)[..., 0])


def test_one_split_aliased_to_the_output(device):
    program = Program(device, **FP8)
    lses, division = program.nans(4, 1, 16, 1), program.splits(1)
    graphed(device, lambda: program.stage1(division, program.out.view(4, 1, 16, 512), lses, *program.scales.values()))
    program.case.check(program.out, lses.view(4, 16))


def test_the_count_of_valid_splits(device):
    program = Program(device)
    count = torch.full((4,), 3, dtype=dtypes.i32, device=device)
    partials = (program.nans(4, 3, 16, 512), program.nans(4, 3, 16, 1))
    program.stage1(program.splits(3), *partials, valid_split_count=count, use_valid_split_count_reduce=1)
    assert count.tolist() == [1] * 4


def test_the_reducer_refuses_partial_results_from_elsewhere():
    program = Program("cpu")
    first, second = program.persistent_stages()
    with pytest.raises(NotImplementedError, match="partial_output is a tensor"):
        aiter.mla_reduce_v1(*second, program.out)
    program.stage1(*first)
    with pytest.raises(NotImplementedError, match="final_output is a tensor"):
        aiter.mla_reduce_v1(*second, program.out.clone())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(logit_cap=30.0), NotImplementedError, "logit_cap is 30.0"),
        (dict(nhead_kv=2), NotImplementedError, "nhead_kv is 2"),
        (dict(page_size=2), ValueError, "kv_buffer has shape .* with page_size 2"),
        (dict(q_scale=None), ValueError, "q_scale is None"),
        (dict(kv_scale=None), ValueError, "kv_scale is None"),
        (dict(cp_world_size=2), ValueError, "g_kv_indptr is None"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        Program("cpu", **FP8).decode(**changes)


def test_other_refusals():
    program = Program("cpu", **FP8)
    for name, value in (("topk", 2048), ("mla_version", 1)):
        with pytest.raises(NotImplementedError, match=f"{name} is {value}"):
            program.metadata(**{name: value})
    with pytest.raises(ValueError, match=r"splitLse has shape \[3, 1, 16, 1\]"):
        program.stage1(program.splits(1), program.nans(4, 1, 16, 512), program.nans(3, 1, 16, 1), **program.scales)
    with pytest.raises(ValueError, match=r"splitData has shape \[4, 16, 512\]"):
        program.stage1(program.splits(1), program.nans(4, 16, 512), program.nans(4, 1, 16, 1), **program.scales)
    program.kv = program.kv.view(torch.uint8)
    with pytest.raises(TypeError, match="has dtype"):
        program.decode()
    for name, value in (("shuffle", True), ("scaling_mode", "floor")):
        with pytest.raises(NotImplementedError, match=f"{name} is {value!r}"):
            dynamic_mxfp4_quant(torch.zeros(2, 64), **{name: value})


@pytest.mark.parametrize(
    ("rocm", "targets", "fp8"),
    [
        ("7.1", ["gfx942"], torch.float8_e4m3fnuz),
        ("7.1", ["gfx950"], torch.float8_e4m3fn),
        ("7.1", [], torch.float8_e4m3fn),
        (None, ["gfx942"], torch.float8_e4m3fn),
    ],
)
def test_fp8_is_that_of_pytorchs_gpu(monkeypatch, request, rocm, targets, fp8):
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr("latentkv.system_info", lambda: {"hip": {"devices": [{"target": name} for name in targets]}})
    native_fp8_is_fnuz.cache_clear()
    request.addfinalizer(native_fp8_is_fnuz.cache_clear)
    assert dtypes.fp8 == fp8


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8])
def test_bytes_of_another_type_are_refused(dtype):
    for name in () if dtype == torch.float8_e4m3fnuz else ("kv", "q"):
        program = Program("cpu", **FP8)
        setattr(program, name, getattr(program, name).view(dtype))
        with pytest.raises(TypeError, match=f"^{name}"):
            program.decode()
    program = Program("cpu", **FP8)
    program.out = torch.empty_like(program.out, dtype=dtype)
    with pytest.raises(TypeError, match="the output has dtype"):
        program.decode()
    for function in (mxfp4_to_f32, e8m0_to_f32):
        with pytest.raises(TypeError, match=f"has dtype {dtype}"):
            function(torch.zeros(2, 16, dtype=torch.uint8).view(dtype))


def test_mxfp4_utilities(device):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    values = torch.cat([magnitudes, -magnitudes]).repeat(3, 4)
    scales = torch.tensor([[1, 2.0**-9], [8, 0.5], [2.0**20, 4]], device=device)
    x = (values * scales.repeat_interleave(32, 1)).bfloat16()
    codes, exponents = graphed(device, lambda: dynamic_mxfp4_quant(x))
    assert (codes.dtype, exponents.dtype) == (dtypes.fp4x2, dtypes.fp8_e8m0)
    assert codes.view(dtypes.u8)[0, :3].tolist() == [0x10, 0x32, 0x54]
    assert_same_bits(graphed(device, lambda: mxfp4_to_f32(codes)), values)
    assert_same_bits(mxfp4_to_f32(codes.view(dtypes.u8)[:, :5]), values[:, :10].contiguous())
    assert_same_bits(e8m0_to_f32(exponents), scales)
