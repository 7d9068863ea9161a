"""What SGLang makes of a server's command line, with latentkv loaded through its entry point."""

import os
from unittest import mock

import pytest

import sglang_model

sglang_model.require_sglang()

DRAFTS = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4"


@pytest.fixture
def resolve(tmp_path):
    def resolve(flags, config=None):
        config = config or sglang_model.config()
        folder = tmp_path / config.model_type  # SGLang reads a folder's config only once
        config.save_pretrained(folder)
        return sglang_model.resolved_arguments(folder, flags)

    with mock.patch.dict(os.environ):
        yield resolve


def view(server_args):
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return resolving_view(server_args)


@pytest.fixture
def hopper():
    """Gives the answers that the arguments depend on, and no more."""
    from sglang.srt.runtime_context import override_platform

    with (
        override_platform(is_cuda=True, is_hopper_with_cuda_12_3=True),
        mock.patch("sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=80 << 10),
    ):
        yield "--device cuda"


@pytest.mark.parametrize(
    ("flags", "prefill", "page_size"),
    [
        ("--attention-backend latentkv", "fa3", 64),
        ("--decode-attention-backend latentkv", "fa3", 64),
        ("--attention-backend latentkv --prefill-attention-backend latentkv --page-size 16", "latentkv", 16),
        ("--attention-backend triton --decode-attention-backend latentkv --page-size 1", "triton", 1),
    ],
)
def test_defaults_on_a_gpu_yield_to_the_users_choices(resolve, hopper, flags, prefill, page_size):
    args = view(resolve(f"{hopper} {flags}"))
    assert (args.prefill_attention_backend, args.page_size) == (prefill, page_size)
    assert args.speculative_attention_mode == "decode"


def test_a_4_bit_cache_passes_sglangs_checks_for_cuda(resolve, hopper):
    flags = f"{hopper} --kv-cache-dtype fp4_mx_block16 --attention-backend"
    args = view(resolve(f"{flags} latentkv"))
    assert (args.kv_cache_dtype, args.prefill_attention_backend) == ("fp4_mx_block16", "latentkv")
    with pytest.raises(AssertionError, match="KV4"):
        resolve(f"{flags} triton")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype is fp8_e5m2; with latentkv it must be auto or .*fp8_e4m3"),
        ("--kv-cache-dtype nvfp4", "--kv-cache-dtype is nvfp4"),
        ("--enable-unified-memory", "--enable-unified-memory is set; with latentkv it must be left out"),
        ("--enable-deterministic-inference", "--enable-deterministic-inference is set"),
        ("--enable-two-batch-overlap", "--enable-two-batch-overlap is set"),
        ("--enable-torch-compile", "--enable-torch-compile is set"),
        ("--speculative-algorithm NGRAM", "--speculative-algorithm is NGRAM; .* EAGLE or"),
        (f"{DRAFTS} --speculative-eagle-topk 2", "--speculative-eagle-topk is 2; .* no trees, it must be 1"),
        ("--decode-attention-backend torch_native", "is torch_native, so latentkv would not decode"),
        ("--prefill-attention-backend torch_native --enable-mixed-chunk", "--enable-mixed-chunk is set; unless"),
        ("--kv-cache-dtype fp4_mx_block16 --enable-hierarchical-cache", "--enable-hierarchical-cache is set"),
        ("--kv-cache-dtype fp4_mx_block16 --prefill-attention-backend triton", "is triton; .* must be latentkv"),
    ],
)
def test_a_feature_is_refused_by_name(resolve, flags, message):
    with pytest.raises(ValueError, match=message):
        resolve(f"--device cpu --attention-backend latentkv {flags}")


def test_full_prefill_graphs_are_refused_where_we_prefill(resolve, hopper):
    flags = f"{hopper} --attention-backend latentkv --cuda-graph-backend-prefill full"
    with pytest.raises(ValueError, match=r"--cuda-graph-backend-prefill is full; .* breakable or disabled"):
        resolve(f"{flags} --prefill-attention-backend latentkv")


@pytest.mark.parametrize("family", ["DeepseekV32", "GlmMoeDsa"])
def test_a_sparse_model_is_prefilled_by_us_and_eagerly(resolve, hopper, family):
    args = view(resolve(f"{hopper} --attention-backend latentkv", sglang_model.config(family)))
    assert (args.attention_backend, args.prefill_attention_backend, args.page_size) == ("latentkv", "latentkv", 64)
    assert (args.cuda_graph_config.prefill.backend, args.cuda_graph_config.decode.backend) == ("disabled", "full")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache-dtype fp4_mx_block16", "is fp4_mx_block16; with latentkv and a sparse model .* fp8_e4m3$"),
        ("--prefill-attention-backend dsa", "--prefill-attention-backend is dsa; .* must be latentkv"),
        ("--dsa-decode-backend fa3", "--dsa-decode-backend is fa3; .* must be left out"),
        ("--enable-fp4-indexer", "--enable-fp4-indexer is set"),
        ("--enable-hierarchical-cache", "--enable-hierarchical-cache is set"),
        ("--cuda-graph-backend-prefill breakable", "is breakable; .* must be disabled"),
    ],
)
def test_a_feature_is_refused_to_a_sparse_model_by_name(resolve, hopper, flags, message):
    with pytest.raises(ValueError, match=message):
        resolve(f"{hopper} --attention-backend latentkv {flags}", sglang_model.config("GlmMoeDsa"))


def test_other_sparse_models_are_refused_by_name(resolve, hopper):
    from transformers import DeepseekV4Config

    flags, v4 = f"{hopper} --attention-backend latentkv", DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"])
    v4.compress_ratios = v4.num_hidden_layers * [4]  # as the checkpoints have it
    with pytest.raises(ValueError, match=r"DeepseekV4ForCausalLM attends only through .* dsv4 .* Leave out"):
        resolve(flags, v4)
    with pytest.raises(ValueError, match="GlmMoeDsaForCausalLM has another kind of sparse attention"):
        resolve(flags, sglang_model.config("GlmMoeDsa", index_kpool=4))


def test_a_model_without_mla_is_refused_by_name(resolve):
    from transformers import LlamaConfig

    with pytest.raises(ValueError, match="LlamaForCausalLM is not an MLA model"):
        resolve("--device cpu --attention-backend latentkv", LlamaConfig(architectures=["LlamaForCausalLM"]))


@pytest.mark.parametrize("flags", ["", "--attention-backend torch_native --kv-cache-dtype fp8_e5m2"])
def test_arguments_that_dont_name_us_resolve_as_without_us(resolve, flags):
    from sglang.srt.arg_groups import resolution_hooks

    def outcome():
        server_args = resolve(f"--device cpu --random-seed 0 {flags}")
        return {name: getattr(view(server_args), name) for name in server_args.__struct_fields__}

    installed = outcome()
    assert resolution_hooks._HOOKS
    with mock.patch.dict(resolution_hooks._HOOKS, clear=True):
        assert outcome() == installed


def test_registering_patches_nothing():
    from sglang.srt.plugins.hook_registry import HookRegistry

    from latentkv.integrations.sglang import private, register

    with (
        mock.patch("sglang.srt.arg_groups.resolution_hooks.register_resolution_hook"),
        mock.patch("sglang.srt.arg_groups.choices.add_attention_backend_choices") as offer,
        mock.patch.object(HookRegistry, "register") as patch,
        mock.patch.object(private, "load") as load,
    ):
        register()
    offer.assert_called_once_with(["latentkv"])
    assert not patch.called
    assert not load.called


def test_a_release_with_other_steps_starts_without_our_name(monkeypatch, caplog):
    from sglang.srt.arg_groups import choices, resolution_hooks

    from latentkv.integrations.sglang import register

    monkeypatch.setattr(resolution_hooks, "_OVERRIDABLE_HOOKS", frozenset())
    with mock.patch.object(choices, "add_attention_backend_choices") as offer:
        register()
    assert not offer.called
    assert "works with SGLang 1.0.1" in caplog.text
