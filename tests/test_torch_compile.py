"""The ordinary calls under torch.compile, and the custom operators behind them."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode

import latentkv as lkv
from harness.spec import needs_the_cpu

FORMATS = ("bf16", "fp8", "fp8_fnuz", "mxfp4", "mxfp4_rope16", "fp8_ds_mla")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # A graph cached on disk by an earlier run would hide a change to the operators.
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def inputs(device, format, batch=2):
    """A cache, then a step's query, new rows, their slots, a block table and lengths."""
    generator = torch.Generator().manual_seed(batch)
    kv, q, rows = (
        torch.randn(shape, generator=generator).bfloat16().to(device)
        for shape in ((2 * batch, 8, 576), (batch, 1, 4, 576), (batch, 576))
    )
    table = torch.arange(2 * batch, dtype=torch.int32, device=device).view(batch, 2)
    return lkv.quantize(kv, format), q, rows, table[:, 1].long() * 8 + 2, table, torch.full_like(table[:, 0], 11)


def step(cache, q, rows, slots, table, lengths):
    lkv.append(cache, (rows[:, :512], rows[:, 512:]), slots)
    out, lse = lkv.decode(q * 2, cache, sm_scale=0.1, block_table=table, seq_lens=lengths, return_lse=True)
    return out + 1, lse, lkv.sparse_decode((q[..., :512], q[..., 512:]), cache, slots.view(-1, 1, 1), sm_scale=0.1)


def assert_step_matches(compiled, device, format, batch=2):
    given, reference = inputs(device, format, batch), inputs(device, format, batch)
    torch.testing.assert_close(compiled(*given), step(*reference), rtol=0, atol=0)
    assert torch.equal(lkv.dequantize(given[0]), lkv.dequantize(reference[0]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_is_one_graph(device, format):
    assert_step_matches(torch.compile(step, fullgraph=True, backend="aot_eager"), device, format)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_sparse_models_step_is_one_graph(device, backend):
    def sparse_step(recent, compressed, keys, q, rows, slots, table, lengths):
        for cache in (recent, compressed, keys):
            lkv.append(cache, rows[:, : cache.latent_dim], slots)
        pages = {"block_table": table, "seq_lens": lengths}
        query = (q[..., :128], q[..., 0].float(), keys)
        chosen, counts = lkv.select(*query, 12, **pages)
        both = lkv.sparse_decode(q, recent, slots.view(-1, 1, 1), extra=(compressed, chosen, counts), sm_scale=0.1)
        windowed = lkv.decode(q, recent, window=3, sm_scale=0.1, **pages)
        return both, windowed, lkv.gather(compressed, slots), lkv.index_scores(*query, **pages)[..., :11]

    def operands():
        cache, q, *rest = inputs(device, "bf16")
        widths = {"fp8_ds_v41": 512, "nvfp4_ds_v41": 512, "mxfp4_index": 128}
        return *(lkv.quantize(cache.data[..., :width], format) for format, width in widths.items()), q[..., :512], *rest

    compiled = torch.compile(sparse_step, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(*operands()), sparse_step(*operands()), rtol=0, atol=0)


def test_inductor(device):
    assert_step_matches(torch.compile(step, fullgraph=True), device, "mxfp4")


def test_one_graph_serves_every_batch(device):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_step_matches(compiled, device, "fp8", batch=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_step_matches(compiled, device, "fp8", batch=5)


def test_a_cache_made_in_the_graph_with_given_outputs_and_scales_by_value(device):
    cache, q, _, _, table, lengths = inputs(device, "fp8")
    q = q.to(torch.float8_e4m3fn)
    options = {"sm_scale": 0.1, "q_scale": 0.5, "block_table": table, "seq_lens": lengths}
    workspace = lkv.Workspace(lkv.workspace_size(q, cache, **options), device)

    def attend(out):
        return lkv.decode(q, lkv.Cache(cache.data, scale=0.01), out=out, workspace=workspace, **options)

    out = torch.zeros(2, 1, 4, 512, dtype=torch.bfloat16, device=device)
    torch.compile(attend, fullgraph=True, backend="aot_eager")(out)
    assert torch.equal(out, attend(None))


def test_the_table_of_modules_is_not_traced():
    """Dynamo would copy it, and fail if an import changed it meanwhile."""
    cache, *others = inputs("cpu", "bf16")
    traced = torch._dynamo.explain(lambda: step(lkv.Cache(cache.data), *others))()
    assert traced.graph_count == 1
    assert not [guard.name for guard in traced.out_guards if ".modules" in guard.name]


def test_inputs_that_require_grad(device):
    cache, q, rows, *rest = inputs(device, "mxfp4")
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(cache, q, rows.requires_grad_(), *rest)
    torch.testing.assert_close(results, step(*inputs(device, "mxfp4")), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        results[0].sum().backward()


def test_bad_input_is_still_named(device):
    cache, q, rows, slots, table, lengths = inputs(device, "bf16")
    with pytest.raises(ValueError, match=r"seq_lens has shape \[1\]"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(cache, q, rows, slots, table, lengths[:1])


@pytest.mark.parametrize("format", ["bf16", "mxfp4_rope16"])
def test_opcheck(device, format):
    calls, given = [], inputs(device, format)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "latentkv":
                calls.append((operator, arguments))
            return operator(*arguments, **(options or {}))

    with Recorder():
        step(*given)
    assert len(calls) == 3
    for operator, arguments in calls:
        operator(*arguments)  # opcheck compares the outputs before and after, so they must hold no stray NaN
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@needs_the_cpu
def test_pytorch_may_be_imported_second_and_the_first_call_be_compiled():
    program = """
import latentkv as lkv
import torch
@torch.compile(fullgraph=True, backend="eager")
def attend(q, kv, indptr):
    return lkv.decode(q, lkv.Cache(kv), sm_scale=0.1, kv_indptr=indptr)
assert attend(torch.ones(1, 2, 576), torch.full((3, 576), 2.0), torch.tensor([0, 1])).eq(2).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(strict):
    class Attend(torch.nn.Module):
        def forward(self, q, data, table, lengths):
            return lkv.decode(q, lkv.Cache(data), sm_scale=0.1, block_table=table, seq_lens=lengths)

    cache, q, _, _, table, lengths = inputs("cpu", "bf16")
    program = torch.export.export(Attend(), (q, cache.data, table, lengths), strict=strict).module()
    others = (-q, cache.data, table, lengths - 3)
    assert torch.equal(program(*others), Attend()(*others))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pytorch_decode.py"), run_name="__main__")
    assert "matches" in capsys.readouterr().out
