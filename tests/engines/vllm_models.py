"""Small models with random weights. Each has the attention of one rank of eight, and little else."""

import json
import zlib

import torch

VOCABULARY, LONGEST = 1024, 132 * 1024

_COMMON = dict(vocab_size=VOCABULARY, hidden_size=2048, max_position_embeddings=LONGEST, num_attention_heads=16)
_MLA = dict(_COMMON, intermediate_size=512, num_key_value_heads=16, q_lora_rank=1536, kv_lora_rank=512)
_MLA |= dict(qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128, first_k_dense_replace=8)
_V4 = dict(_COMMON, hidden_size=1024, head_dim=512, qk_rope_head_dim=64, o_groups=2, index_topk=512)
_V4 |= dict(n_routed_experts=16, num_experts_per_tok=6, moe_intermediate_size=256, topk_method="noaux_tc")
_V41 = dict(_V4, num_hidden_layers=6, compress_ratios=[0, 2, 2, 1, 1, 1], sliding_window=128, num_key_value_heads=1)
_V41 |= dict(kv_source_layer_ids=[1, 3], index_source_layer_ids=[1, 3, 5], index_n_heads=32, index_head_dim=128)
_V41 |= dict(candidate_source_layer_id=3, candidate_topk_blocks=2048, candidate_block_size=8)
_V41 |= dict(q_lora_rank=1280, o_lora_rank=1024, hidden_act="silu", rms_norm_eps=1e-6, swiglu_limit=10.0)
_V41 |= dict(rope_theta=10000, compress_rope_theta=160000, rope_parameters=dict(rope_type="default", rope_theta=10000))
_V41 |= dict(n_shared_experts=1, scoring_func="sqrtsoftplus", norm_topk_prob=True, routed_scaling_factor=1.5)
_V41 |= dict(hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6)
_KIMI_LAYERS = dict(kda_layers=[], full_attn_layers=[1, 2], num_heads=1, head_dim=128)
_V4_LAYERS = ["sliding", "compressed_sparse", "heavily_compressed", "compressed_sparse"]

# These are checked against transformers in float32.
IN_TRANSFORMERS = {
    "dense": dict(_MLA, model_type="deepseek_v3", num_hidden_layers=4),
    "v32": dict(_MLA, model_type="deepseek_v32", num_hidden_layers=2, index_n_heads=64, index_topk=2048)
    | dict(num_nextn_predict_layers=1),
    "glm": dict(_MLA, model_type="glm_moe_dsa", num_hidden_layers=3, index_n_heads=32, index_topk=512)
    | dict(num_attention_heads=8, num_key_value_heads=8, qk_nope_head_dim=192, v_head_dim=256)
    | dict(indexer_types=["full", "shared", "full"], indexer_rope_interleave=True),
}
# These exist only in the engine, where vllm_float32_layers.py checks each attention layer.
IN_ENGINE = {
    "v4": dict(_V4, model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"], num_hidden_layers=4)
    | dict(layer_types=[f"{kind}_attention" for kind in _V4_LAYERS], mlp_layer_types=4 * ["moe"])
    | dict(num_nextn_predict_layers=1),
    "v41": dict(model_type="deepseek_v41", architectures=["DeepseekV41ForCausalLM"], text_config=_V41),
    "kimi": dict(_MLA, model_type="kimi_linear", architectures=["KimiLinearForCausalLM"], num_hidden_layers=2)
    | dict(q_lora_rank=None, mla_use_nope=True, linear_attn_config=dict(_KIMI_LAYERS, short_conv_kernel_size=4)),
}


def save(name, folder, device):
    folder.mkdir()
    if name in IN_ENGINE:
        (folder / "config.json").write_text(json.dumps(IN_ENGINE[name] | dict(dtype="bfloat16")))
        return
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**IN_TRANSFORMERS[name])).requires_grad_(False)
    for layer in model.model.layers:  # so that attention is sharp, and decides the result
        layer.self_attn.q_b_proj.weight *= 5
        layer.mlp.down_proj.weight *= 0.1
    model.bfloat16().save_pretrained(folder)


def register_random_weights():
    """`load_format="random"`. vLLM's dummy weights are so small that every score is 0, which would hide a fault."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("random")
    class RandomWeights(DummyModelLoader):
        def load_weights(self, model, model_config):
            for name, weight in model.named_parameters():
                if weight.is_floating_point() and not weight.is_meta:  # as a vision tower that is left out is
                    weight.data.copy_(_random_weight(name, weight))


def _random_weight(name, like):
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    if name.endswith("attn_sink"):  # near the log of the other terms' sum. Back ends pad the heads differently
        return 7 + torch.randn(128, generator=generator, device=like.device)[: len(like)]
    noise = torch.randn(like.shape, generator=generator, device=like.device)
    if name.endswith(("kv_norm.weight", "kv_a_layernorm.weight", "attn.compressor.norm.weight")):  # sharp attention
        return 2 + 0.2 * noise
    if like.ndim == 1:
        return 0.1 * noise + ("norm" in name)
    if name.endswith(("ape", "embed_tokens.weight")):
        return noise
    return noise * like.shape[-1] ** -0.5 * (0.1 if "w2" in name or "down_proj" in name else 1)
