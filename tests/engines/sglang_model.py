"""The small random model of the SGLang tests, and the set-up that they share."""

import argparse
import importlib.metadata
import importlib.util

import pytest
import torch

import sglang_on_any_device

LAYERS, HEADS, TOPK = 2, 4, 48


def require_sglang():
    if not importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is not installed", allow_module_level=True)
    if "latentkv" not in importlib.metadata.entry_points(group="sglang.srt.plugins").names:
        pytest.skip("the package runs from PYTHONPATH, with no entry point", allow_module_level=True)
    sglang_on_any_device.prepare()


def config(family="DeepseekV3", **changes):
    import transformers

    # On the CPU, SGLang takes only YaRN for this model.
    yarn = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)
    settings = dict(
        architectures=[f"{family}ForCausalLM"],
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
    if family == "DeepseekV32":
        settings |= dict(index_topk=TOPK)
    if family == "GlmMoeDsa":  # as in GLM-5.2, a layer and the steps of a draft share an earlier choice
        settings |= dict(index_topk=TOPK, indexer_types=["full", "shared"], index_share_for_mtp_iteration=True)
        settings |= dict(rope_interleave=True, indexer_rope_interleave=True, num_nextn_predict_layers=1)
    return getattr(transformers, f"{family}Config")(**settings | changes)


def save(folder, family="DeepseekV3"):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config(family)).bfloat16()
    weights = model.state_dict()
    if family == "GlmMoeDsa":  # transformers has no MTP layer
        width = model.config.hidden_size
        mtp = {name: weight.clone() for name, weight in model.model.layers[0].state_dict().items()}
        mtp |= {f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")}
        mtp["eh_proj.weight"] = torch.eye(width, 2 * width)
        weights |= {f"model.layers.{LAYERS}.{name}": weight.bfloat16() for name, weight in mtp.items()}
    model.save_pretrained(folder, state_dict=weights)
    return folder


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
