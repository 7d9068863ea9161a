"""Small random transformers models, and what the tests of them share."""

import copy
import warnings

import pytest
import torch
from packaging.version import Version

import latentkv as lkv
from harness.spec import runs_gpu_code
from latentkv.integrations.transformers import disable

transformers = pytest.importorskip("transformers", minversion="5.17")

SMALL = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    qk_nope_head_dim=32,
    initializer_range=0.08,  # enough for attention to be far from flat
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=40.0, mscale=1.0, mscale_all_dim=1.0)
DEEPSEEK = dict(first_k_dense_replace=2, v_head_dim=16, max_position_embeddings=640)
MODELS = {
    "deepseek_v2": DEEPSEEK | dict(q_lora_rank=None),
    "deepseek_v3": DEEPSEEK | dict(q_lora_rank=32, rope_parameters=YARN | dict(original_max_position_embeddings=16)),
    "minicpm3": dict(q_lora_rank=32, v_head_dim=16, scale_emb=1),
}
EXPERTS = dict(v_head_dim=16, q_lora_rank=32, n_routed_experts=2)
OTHER_MODELS = {
    "youtu": dict(v_head_dim=16, q_lora_rank=32),
    "glm4_moe_lite": EXPERTS | dict(mlp_layer_types=["dense"] * 2),
    # Its layers multiply the latent by sqrt(hidden_size / 512) after the norm, and come in pairs.
    "longcat_flash": EXPERTS
    | dict(num_layers=1, hidden_size=2048, ffn_hidden_size=8, expert_ffn_hidden_size=8, moe_topk=2, zero_expert_num=1)
    | dict(initializer_range=0.02),
}
# Each query sees far fewer than the 26 tokens of `text`. Several index heads make a tie between two scores unlikely.
INDEXER = dict(q_lora_rank=32, index_n_heads=16, index_head_dim=128)
SELECTING, ALL_GROUPS, WINDOW_ONLY = "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"
SPARSE_MODELS = {
    "deepseek_v32": MODELS["deepseek_v3"] | INDEXER | dict(index_topk=6),
    "glm_moe_dsa": DEEPSEEK | INDEXER | dict(index_topk=6, indexer_types=["full", "shared"]),
    "deepseek_v4": INDEXER
    | dict(num_hidden_layers=3, layer_types=[SELECTING, ALL_GROUPS, WINDOW_ONLY], mlp_layer_types=["moe"] * 3)
    | dict(sliding_window=5, index_topk=2, compress_rates={SELECTING: 4, ALL_GROUPS: 7})
    | dict(num_key_value_heads=1, o_groups=2, o_lora_rank=16, n_routed_experts=2, num_experts_per_tok=2)
    | dict(hc_mult=2, hc_sinkhorn_iters=2),
}
SERVES_SPARSE = Version(transformers.__version__) >= Version("5.26")
needs_sparse_support = pytest.mark.skipif(not SERVES_SPARSE, reason="sparse models need transformers 5.26")
each_model = pytest.mark.parametrize("name", MODELS)
PROMPT, STEPS = 20, (1, 1, 3, 1)
BOUNDS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # a few roundings of each type


def build(name="deepseek_v3", device="cpu", dtype=None, **changes):
    """By default in the most exact dtype that the device decodes."""
    torch.manual_seed(0)
    settings = SMALL | (MODELS | OTHER_MODELS | SPARSE_MODELS)[name] | changes
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    dtype = dtype or (torch.float16 if runs_gpu_code(device) else torch.float32)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith((".sinks", ".position_bias")):  # they start at 0, which would hide a mix-up
            weight.data.normal_(1, 1)
    return model.to(device).eval()


def one_layer(name, device="cpu", dtype=None):
    """In a later layer, a last bit could round to another code, or make the indexer choose another row."""
    lists = {key: value[:1] for key, value in SPARSE_MODELS[name].items() if key.endswith("_types")}
    return build(name, device, dtype, num_hidden_layers=1, **lists)


def new_cache(model):
    """A sparse model's cache needs the config, for the kinds of its layers."""
    return transformers.DynamicCache(config=model.config if model.config.model_type in SPARSE_MODELS else None)


def text(model, padded=True):
    """Tokens, and a mask with padding on the left of one row and in the middle of another."""
    tokens = torch.randint(1, 96, (3, PROMPT + sum(STEPS)), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :7] = mask[2, 15:PROMPT] = 0
    return tokens.to(model.device), mask.to(model.device)


def decoded_logits(model, padded=True, cache=None, **options):
    tokens, mask = text(model, padded)
    cache, end, logits = new_cache(model) if cache is None else cache, 0, []
    for step in tokens.split((PROMPT, *STEPS), 1):
        end += step.shape[1]
        logits.append(model(step, attention_mask=mask[:, :end], past_key_values=cache, **options).logits)
    return torch.cat(logits[1:], 1)


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


class RoundingCache(transformers.DynamicCache):
    """Gives a stock model the values of a quantized cache. `rounded` takes rows of `[batch, tokens, width]`."""

    def __init__(self, model, rounded):
        super().__init__(config=model.config)
        self.rounded, self.is_v4 = rounded, model.config.model_type == "deepseek_v4"

    def update(self, keys, values, *rest, **options):
        parts = [keys] if self.is_v4 else [keys, values]
        rows = self.rounded(torch.cat(parts, -1)[:, 0]).to(keys.dtype)[:, None]
        parts = rows.split([part.shape[-1] for part in parts], -1)
        return super().update(parts[0], parts[-1], *rest, **options)

    def update_compressed_states(self, rows, *rest, **options):
        if options.get("name") == "compressor":
            rows = self.rounded(rows).to(rows.dtype)
        return super().update_compressed_states(rows, *rest, **options)


def through_format(format, scale=None, latent_dim=512):
    return lambda rows: lkv.dequantize(lkv.quantize(rows.contiguous(), format, scale, latent_dim=latent_dim))


def through_ideal_fp8(rows):
    """Rounds to e4m3's four significant bits with no limit on the exponent, which no choice of scales can beat."""
    mantissa, exponent = torch.frexp(rows.float())
    return torch.ldexp((mantissa * 16).round() / 16, exponent)


def assert_fp8_loses_only_its_rounding(model):
    """Takes a model that is enabled with fp8, and disables it."""
    ours, stock = decoded_logits(model), decoded_logits(disable(model))
    # A last bit in one layer changes codes in the next, so two equally good roundings don't give equal errors.
    assert error(ours, stock) < 1.2 * error(decoded_logits(model, cache=RoundingCache(model, through_ideal_fp8)), stock)


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def assert_close(got, want):
    errors = (got.double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)
    assert errors.max() <= BOUNDS[got.dtype]


def generate(model, **options):
    tokens, mask = (tensor[:2, :PROMPT] for tensor in text(model))
    if "prompt_lookup_num_tokens" in options:
        tokens, mask = tokens[:1, :8].repeat(1, 3), None
    return model.generate(tokens, attention_mask=mask, max_new_tokens=6, do_sample=False, **options)


SEARCHES = {
    "greedy": {},
    "beams": dict(num_beams=3, num_return_sequences=2),
    "static": dict(cache_implementation="static", disable_compile=True),
    "speculative": dict(prompt_lookup_num_tokens=3),
}


def held_rows(cache_layer, dtype=torch.float32):
    return cache_layer.latentkv.unpack(cache_layer.keys, cache_layer.values, dtype)


def rescale(model, latent=1.0, rope=1.0):
    """Changes the size of the cached values, and makes up for it in what reads them. The logits stay the same."""
    for layer in attention_layers(model):
        layer.kv_a_layernorm.weight.data *= latent
        layer.kv_b_proj.weight.data /= latent
        layer.kv_a_proj_with_mqa.weight.data[layer.kv_lora_rank :] *= rope
        layer.q_b_proj.weight.data.unflatten(0, (layer.num_heads, -1))[:, layer.qk_nope_head_dim :] /= rope
    return model


def gradients(model, loss):
    model.zero_grad()
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "latentkv leaves")
        loss().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_gradients(got, want):
    assert want
    for name, gradient in want.items():
        assert error(got[name], gradient) <= BOUNDS[gradient.dtype], name


def train_only(model, part):
    for name, weight in model.named_parameters():
        weight.requires_grad_(part in name)
    return model
