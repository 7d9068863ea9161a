"""The small random model of the SGLang tests, and the set-up that they share."""

import argparse
import importlib.metadata
import importlib.util

import pytest
import torch

import sglang_on_any_device

LAYERS, HEADS = 2, 4


def require_sglang():
    if not importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is not installed", allow_module_level=True)
    if "latentkv" not in importlib.metadata.entry_points(group="sglang.srt.plugins").names:
        pytest.skip("the package runs from PYTHONPATH, with no entry point", allow_module_level=True)
    sglang_on_any_device.prepare()


def config(**changes):
    from transformers import DeepseekV3Config

    # On the CPU, SGLang takes only YaRN for this model.
    yarn = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)
    settings = dict(
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        moe_layer_freq=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=64,
        initializer_range=0.08,
        max_position_embeddings=1024,
        rope_parameters=yarn | dict(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
    )
    return DeepseekV3Config(**settings | changes)


def save(folder):
    from transformers import DeepseekV3ForCausalLM

    torch.manual_seed(0)
    DeepseekV3ForCausalLM(config()).bfloat16().save_pretrained(folder)


def resolved_arguments(folder, flags):
    """As `sglang serve` resolves them, before it loads any weights."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    server_args = ServerArgs.from_cli_args(parser.parse_args(["--model-path", str(folder), *flags.split()]))
    server_args.resolve_once()
    return server_args
