"""The vLLM back end's methods, against float64. tests/engines/ runs whole engines."""

import importlib.metadata
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

import latentkv as lkv
from adapter_tools import EXAMPLES, graphed
from harness import formats
from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import FP8_TYPES, Spec, named
from latentkv.integrations.context_parallel import Shard
from vllm_tools import need_vllm, speculating

need_vllm("0.32")

BASE = Spec(lengths=(70, 3, 131, 0), q_len=(1, 3, 2, 0), padding=2, q_layout="pair", page_size=16, scale_tensors=True)


def implementation(spec=BASE, **changes):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform

    from latentkv.integrations.vllm.backend import LatentKVBackend

    layer = dict(num_heads=spec.heads, head_size=576, scale=spec.sm_scale, num_kv_heads=1, attn_type="decoder")
    layer |= dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, qk_head_dim=192, v_head_dim=128)
    layer |= dict.fromkeys(["alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"])
    layer |= dict(q_lora_rank=None, kv_b_proj=None, kv_cache_dtype="fp8" if spec.format in FP8_TYPES else "auto")
    own_fp8 = formats.DTYPES[spec.format if spec.format in FP8_TYPES else "fp8"]  # an MI300's is fnuz
    with set_current_vllm_config(VllmConfig()), mock.patch.object(current_platform, "fp8_dtype", lambda: own_fp8):
        return LatentKVBackend.get_impl_cls()(**layer | changes)


def builder(drafts, trimmed=False):
    from latentkv.integrations.vllm.backend import LatentKVMetadataBuilder

    made = object.__new__(LatentKVMetadataBuilder)  # vLLM's constructor needs a loaded model
    made.vllm_config = speculating(drafts, trimmed)
    return made


def metadata(case, drafts, bound, host_lengths=None, **changes):
    given = case.arguments
    arguments = dict(block_table_tensor=given["block_table"], seq_lens_device=given["seq_lens"])
    return builder(drafts, trimmed=host_lengths is not None)._build_decode(
        **arguments | changes,
        query_start_loc_cpu=torch.tensor((0, *(host_lengths or case.spec.q_lens))).cumsum(0),
        query_start_loc_device=given["qo_indptr"],
        num_decode_tokens=sum(case.spec.q_lens) + case.spec.padding,
        max_query_len=bound,
        dcp_tot_seq_lens_device=given["seq_lens"],
    )


def forward(impl, case, rows, decode):
    layer = SimpleNamespace(_k_scale=case.pool.cache.scale)
    return graphed(case.device, lambda: impl.forward_mqa(case.q, rows, SimpleNamespace(decode=decode), layer))


# The queries' lengths, drafts a step, vLLM's bound, the lengths as the host knows them, and each call's max_q_len.
STEPS = {
    "drafts": ((1, 3, 2, 0), 2, 3, None, [3]),
    "a_graph_captured_on_single_tokens": ((1, 3, 2, 0), 2, 3, (1, 1, 1, 1), [3]),
    "beside_a_long_prefill": ((1, 1, 1, 0), 0, 128, None, [1]),
    "beside_short_prefills": ((1, 1, 9, 0), 0, 9, None, [1, 9]),
    "only_short_prefills": ((5, 1, 9, 0), 0, 128, None, [9]),
    "drafts_trimmed_on_the_device": ((3, 1, 9, 0), 2, 128, (2, 2, 9, 0), [3, 9]),
}


@pytest.mark.parametrize("step", STEPS)
@named({"bf16": {}, "fp8": dict(format="fp8"), "fnuz": dict(format="fp8_fnuz", raw_bytes=True)})
def test_ragged_queries_in_a_padded_batch(device, changes, step):
    q_len, *known, bounds = STEPS[step]
    case = Case(BASE.but(q_len=q_len, **changes), device)
    decode = metadata(case, *known)
    assert [group.max_query_len for group in decode.groups] == bounds
    out, lse = forward(implementation(case.spec), case, case.pool.cache.data, decode)
    assert lse is None
    case.check(out)


# The queries' lengths, spare tokens, drafts a step, vLLM's bound, the host's lengths, and which calls are ragged.
EQUAL_STEPS = {
    "single_tokens": ((1, 1, 1, 0), 1, 0, 1, None, [False]),
    "whole_drafts": ((3, 3, 3, 0), 3, 2, 3, None, [False]),
    "beside_a_short_prefill": ((1, 1, 9, 0), 0, 0, 9, None, [False, True]),
    "padded_with_tokens_alone": ((1, 1, 1, 0), 3, 0, 1, None, [True]),
    "equal_only_on_the_host": ((3, 1, 2, 0), 2, 2, 3, (2, 2, 2, 0), [True]),
}


@pytest.mark.parametrize("step", EQUAL_STEPS)
def test_equal_queries_need_no_qo_indptr(device, step):
    q_len, padding, *known, ragged = EQUAL_STEPS[step]
    case = Case(BASE.but(q_len=q_len, padding=padding), device)
    with mock.patch.object(lkv, "decode", wraps=lkv.decode) as decode:
        out, _ = forward(implementation(case.spec), case, case.pool.cache.data, metadata(case, *known))
    assert ["qo_indptr" in call.kwargs for call in decode.call_args_list[: len(ragged)]] == ragged
    case.check(out)


@pytest.mark.parametrize("step", [*STEPS, "whole_drafts"])
def test_context_parallel_ranks_merge_to_the_whole(device, step):
    q_len, padding, *known, _ = EQUAL_STEPS[step] if step in EQUAL_STEPS else (STEPS[step][0], 2, *STEPS[step][1:])
    case, impl, parts = Case(BASE.but(q_len=q_len, padding=padding, q_layout="packed"), device), implementation(), []
    rows = case.pool.cache.data.flatten(0, 1)
    for rank in range(4):
        impl.dcp_world_size, impl.dcp_rank, impl.need_to_return_lse_for_decode = 4, rank, True
        shares = torch.nn.utils.rnn.pad_sequence([rows[case.slots_of(i)[rank::4]] for i in range(4)], batch_first=True)
        lengths = Shard(rank, 4).lengths(case.arguments["seq_lens"])
        table = torch.arange(4, device=device)[:, None]
        decode = metadata(case, *known, block_table_tensor=table, seq_lens_device=lengths)
        parts.append(forward(impl, case, shares, decode))
    case.check(*lkv.merge(*zip(*parts, strict=True)))


@pytest.mark.parametrize("drafts", [0, 7])
def test_graphs_take_any_share_of_the_drafts(drafts):
    """Adaptive verification asks this, and refuses to start if a graph can't hold all of a request's drafts."""
    made = builder(drafts)
    assert made.get_varlen_cudagraph_max_query_len(made.vllm_config, None) == 1 + drafts


@named({"bf16": {}, "fp8": dict(format="fp8")})
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_memory_profile_makes_one_call_with_the_largest_workspace(device, changes, batch_invariant):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM's platform is the GPU")
    case = Case(BASE.but(**changes), device)
    impl = implementation(case.spec)
    impl._batch_invariant = batch_invariant
    impl._config.model_config = SimpleNamespace(dtype=torch.bfloat16, max_model_len=4100)
    impl._config.scheduler_config = SimpleNamespace(max_num_seqs=8, max_num_batched_tokens=512)
    with mock.patch.object(lkv, "decode", wraps=lkv.decode) as decode:
        impl.reserve_workspace()
        impl.reserve_workspace()
    (((q, cache), options),) = decode.call_args_list
    assert (q.shape[1:], cache.format) == ((BASE.heads, 576), case.pool.cache.format)
    assert options["block_table"].shape == (8, 257)
    assert options["batch_invariant"] == batch_invariant
    full = q.new_empty(512, *q.shape[1:])
    assert lkv.workspace_size(q, cache, **options) == lkv.workspace_size(full, cache, **options)
    assert batch_invariant or len(q) <= 4


@pytest.mark.parametrize("hint", [(), (False,)], ids=["0.32", "later"])
@pytest.mark.parametrize("format", FP8_TYPES)
def test_the_cache_write_skips_padding(device, format, hint):
    rows, scale = torch.randn(4, 576, device=device).bfloat16(), torch.tensor(0.25, device=device)
    cache, expected = (torch.zeros(2, 16, 576, dtype=torch.uint8, device=device) for _ in range(2))
    slots = torch.tensor([17, -1, 3], device=device)
    impl = implementation(BASE.but(format=format))
    arguments = (rows[:, :512], rows[:, None, 512:], cache, slots, "fp8", scale, *hint)
    graphed(device, lambda: impl.do_kv_cache_update(*arguments))
    expected.view(32, 576)[[17, 3]] = (rows[[0, 2]].float() / scale).to(formats.DTYPES[format]).view(torch.uint8)
    assert_same_bits(cache, expected)


def test_one_fp8_is_not_read_as_the_other():
    case = Case(BASE.but(format="fp8"), "cpu")
    with pytest.raises(TypeError, match="float8_e4m3fn; it must be uint8 or float8_e4m3fnuz"):
        forward(implementation(BASE.but(format="fp8_fnuz")), case, case.pool.cache.data, metadata(case, 2, 3))


@pytest.mark.parametrize(
    ("rocm", "taken"), [(False, [(8, 0), (9, 0), (9, 4), (9, 5), (12, 0)]), (True, [(9, 4), (9, 5)])]
)
def test_the_gpus_that_it_takes(rocm, taken):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from latentkv.integrations.vllm.backend import LatentKVBackend

    cards = [DeviceCapability(*numbers) for numbers in [(7, 5), (8, 0), (9, 0), (9, 4), (9, 5), (12, 0)]]
    with mock.patch.object(current_platform, "is_rocm", lambda: rocm):
        assert [tuple(card) for card in cards if LatentKVBackend.supports_compute_capability(card)] == taken


@pytest.mark.parametrize(
    ("name", "value"),
    [("sliding_window", 128), ("logits_soft_cap", 30.0), ("attn_type", "encoder"), ("kv_cache_dtype", "fp8_e5m2")],
)
def test_refusals(name, value):
    with pytest.raises(NotImplementedError, match=f"{name} is {value!r}"):
        implementation(**{name: value})


def test_four_bits_hold_only_deepseeks_widths():
    with pytest.raises(NotImplementedError, match=r"rows are 256 \+ 64 wide; .* holds only 512 \+ 64"):
        implementation(kv_cache_dtype="nvfp4_ds_mla", kv_lora_rank=256, head_size=320)


def test_the_extra_allows_the_releases_that_the_message_names():
    from latentkv.integrations.vllm.private import NEWEST, OLDEST

    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    (extra,) = project["optional-dependencies"]["vllm"]
    allowed = list(Requirement(extra).specifier.filter(f"0.{minor}" for minor in range(100)))
    assert (allowed[0], allowed[-1]) == (OLDEST, NEWEST)


@pytest.mark.parametrize(
    ("owner", "name", "change", "reason"),
    [
        ("MLAAttentionImpl", "forward_mqa", lambda self, q, cache, layer: None, r"forward_mqa takes \(self, q, cache"),
        ("MLACommonMetadataBuilder", "_build_decode", lambda self, table: None, r"_build_decode takes \(self, table"),
        ("AttentionBackend", "supports_batch_invariance", None, "it has no supports_batch_invariance"),
        (None, "QueryLenSupport", None, "cannot import name 'QueryLenSupport'"),
    ],
)
def test_other_hooks_are_named_with_the_releases_that_work(monkeypatch, owner, name, change, reason):
    from vllm.model_executor.layers.attention import mla_attention

    from latentkv.integrations.vllm import checked

    target = getattr(mla_attention, owner) if owner else mla_attention
    if change:
        monkeypatch.setattr(target, name, change)
    else:
        monkeypatch.delattr(target, name)
    if not owner:
        monkeypatch.delitem(sys.modules, "latentkv.integrations.vllm.backend")  # so that it is imported again
    installed = importlib.metadata.version("vllm").split("+")[0]
    with pytest.raises(ImportError, match=f"vLLM is {installed}.* works with vLLM 0.32 to 0.36.*{reason}"):
        checked.load()
