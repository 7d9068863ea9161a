"""The vLLM back end: its methods against float64, and a whole engine beside the stock one."""

import functools
import importlib.metadata
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import latentkv as lkv
from adapter_tools import EXAMPLES, graphed
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import Spec, named
from latentkv.integrations.context_parallel import Shard

pytest.importorskip("vllm", minversion="0.32")

BASE = Spec(lengths=(70, 3, 131, 0), q_len=(1, 3, 2, 0), padding=2, q_layout="pair", page_size=16, scale_tensors=True)


def implementation(spec=BASE, **changes):
    from vllm.config import VllmConfig, set_current_vllm_config

    from latentkv.integrations.vllm.backend import LatentKVBackend

    layer = dict(num_heads=spec.heads, head_size=576, scale=spec.sm_scale, num_kv_heads=1, attn_type="decoder")
    layer |= dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, qk_head_dim=192, v_head_dim=128)
    layer |= dict.fromkeys(["alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"])
    layer |= dict(q_lora_rank=None, kv_b_proj=None, kv_cache_dtype="fp8" if spec.format == "fp8" else "auto")
    with set_current_vllm_config(VllmConfig()):
        return LatentKVBackend.get_impl_cls()(**layer | changes)


def forward(impl, case, rows, block_table, seq_lens):
    from latentkv.integrations.vllm.backend import LatentKVDecodeMetadata

    given = case.arguments
    decode = LatentKVDecodeMetadata(block_table, seq_lens, given["seq_lens"], given["qo_indptr"], max_query_len=3)
    metadata, layer = SimpleNamespace(decode=decode), SimpleNamespace(_k_scale=case.pool.cache.scale)
    return graphed(case.device, lambda: impl.forward_mqa(case.q, rows, metadata, layer))


@named({"bf16": {}, "fp8": dict(format="fp8")})
def test_ragged_queries_in_a_padded_batch(device, changes):
    case = Case(BASE.but(**changes), device)
    given = case.arguments
    out, lse = forward(implementation(case.spec), case, case.pool.cache.data, given["block_table"], given["seq_lens"])
    assert lse is None
    case.check(out)


def test_context_parallel_ranks_merge_to_the_whole(device):
    case, impl, parts = Case(BASE.but(q_layout="packed"), device), implementation(), []
    rows = case.pool.cache.data.flatten(0, 1)
    for rank in range(4):
        impl.dcp_world_size, impl.dcp_rank, impl.need_to_return_lse_for_decode = 4, rank, True
        shares = torch.nn.utils.rnn.pad_sequence([rows[case.slots_of(i)[rank::4]] for i in range(4)], batch_first=True)
        lengths = Shard(rank, 4).lengths(case.arguments["seq_lens"])
        parts.append(forward(impl, case, shares, torch.arange(4, device=device)[:, None], lengths))
    case.check(*lkv.merge(*zip(*parts, strict=True)))


def test_the_cache_write_skips_padding(device):
    rows, scale = torch.randn(4, 576, device=device).bfloat16(), torch.tensor(0.25, device=device)
    cache, expected = (torch.zeros(2, 16, 576, dtype=torch.uint8, device=device) for _ in range(2))
    slots = torch.tensor([17, -1, 3], device=device)
    impl = implementation(BASE.but(format="fp8"))
    graphed(device, lambda: impl.do_kv_cache_update(rows[:, :512], rows[:, None, 512:], cache, slots, "fp8", scale))
    expected.view(32, 576)[[17, 3]] = (rows[[0, 2]].float() / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_same_bits(cache, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("sliding_window", 128), ("logits_soft_cap", 30.0), ("attn_type", "encoder"), ("kv_cache_dtype", "fp8_e5m2")],
)
def test_refusals(name, value):
    with pytest.raises(NotImplementedError, match=f"{name} is {value!r}"):
        implementation(**{name: value})


@functools.cache
def generated(*arguments):
    """Whether the engine took latentkv, and the example's result."""
    if "latentkv" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        pytest.skip("the package runs from PYTHONPATH, with no entry point")
    command = [sys.executable, EXAMPLES / "vllm_generate.py", *arguments]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    result = next(json.loads(line) for line in lines if line.startswith('{"tokens"'))
    return any("Using latentkv" in line for line in lines), result


@pytest.mark.parametrize(("option", "bound"), [("", 0.05), ("--speculate", 0.05), ("--kv-cache-dtype=fp8", 0.25)])
def test_an_engine_gives_the_stock_tokens(option, bound):
    """Up to a near tie, which a random model has many of, and after which the two have different contexts."""
    stock_took_ours, stock = generated("--backend", "auto")
    took_ours, ours = generated(*option.split())
    assert (stock_took_ours, took_ours) == (False, True)

    agreed = 0
    for request in zip(ours["tokens"], stock["tokens"], ours["logprobs"], stock["logprobs"], strict=True):
        for token, stock_token, logprobs, stock_logprobs in zip(*request, strict=True):
            for chosen in (str(token), str(stock_token)):
                assert logprobs[chosen] == pytest.approx(stock_logprobs[chosen], abs=bound)
            if token != stock_token:
                break
            agreed += 1
    print(f"{agreed} tokens agree")
    assert agreed >= sum(map(len, stock["tokens"])) / 2
