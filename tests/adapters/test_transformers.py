"""Small random models, switched to latentkv, beside the stock ones."""

import copy
import functools
import pickle
import warnings

import pytest
import torch

import latentkv as lkv
from adapter_tools import graphed, run_example
from harness.spec import FP8_TYPES, needs_the_cpu, runs_gpu_code
from latentkv.integrations.transformers import disable, enable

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
each_model = pytest.mark.parametrize("name", MODELS)
PROMPT, STEPS = 20, (1, 1, 3, 1)
BOUNDS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # a few roundings of each type


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "latentkv leaves")
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # it is the name that all releases take
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def counted(function):
        return lambda q, cache, *rest, **options: calls.append(cache.format) or function(q, cache, *rest, **options)

    for name in ("decode", "sparse_decode"):
        monkeypatch.setattr(lkv, name, counted(getattr(lkv, name)))
    return calls


def build(name="deepseek_v3", device="cpu", dtype=None, **changes):
    """By default in the most exact dtype that the device decodes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SMALL | (MODELS | OTHER_MODELS)[name] | changes))
    dtype = dtype or (torch.float16 if runs_gpu_code(device) else torch.float32)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def text(model, padded=True):
    """Tokens, and a mask with padding on the left of one row and in the middle of another."""
    tokens = torch.randint(1, 96, (3, PROMPT + sum(STEPS)), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :7] = mask[2, 15:PROMPT] = 0
    return tokens.to(model.device), mask.to(model.device)


def decoded_logits(model, padded=True, cache=None, **options):
    tokens, mask = text(model, padded)
    cache, end, logits = transformers.DynamicCache() if cache is None else cache, 0, []
    for step in tokens.split((PROMPT, *STEPS), 1):
        end += step.shape[1]
        logits.append(model(step, attention_mask=mask[:, :end], past_key_values=cache, **options).logits)
    return torch.cat(logits[1:], 1)


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


class IdealFp8Cache(transformers.DynamicCache):
    """Rounds to e4m3's four significant bits with no limit on the exponent, which no choice of scales can beat."""

    def update(self, latent, rope, *rest, **options):
        def rounded(rows):
            mantissa, exponent = torch.frexp(rows.float())
            return torch.ldexp((mantissa * 16).round() / 16, exponent).to(rows.dtype)

        return super().update(rounded(latent), rounded(rope), *rest, **options)


def assert_fp8_loses_only_its_rounding(model):
    """Takes a model that is enabled with fp8, and disables it."""
    ours, stock = decoded_logits(model), decoded_logits(disable(model))
    # A last bit in one layer changes codes in the next, so two equally good roundings don't give equal errors.
    assert error(ours, stock) < 1.2 * error(decoded_logits(model, cache=IdealFp8Cache()), stock)


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def assert_close(got, want):
    errors = (got.double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)
    assert errors.max() <= BOUNDS[got.dtype]


@each_model
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_logits_match_the_stock_model(device, name, dtype, padded, kernel_calls):
    if dtype == torch.float32 and runs_gpu_code(device):
        pytest.skip("fp32 is for the CPU")
    model = build(name, device, dtype)
    stock = decoded_logits(model, padded)
    assert_close(decoded_logits(enable(model), padded), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert torch.equal(decoded_logits(disable(model), padded), stock)
    assert len(kernel_calls) == 2 * len(STEPS)


@pytest.mark.parametrize("name", ["deepseek_v3", "minicpm3"])
@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz", "mxfp4", "mxfp4_rope16", "fp8_ds_mla"])
def test_a_quantized_cache_matches_the_stock_model_on_its_values(device, name, format, kernel_calls):
    model = build(name, device, num_hidden_layers=1)  # in a later layer, a last bit could round to another code
    scale = 0.03125 if format in FP8_TYPES else None
    if (name, format) == ("minicpm3", "fp8_ds_mla") and runs_gpu_code(device):
        with pytest.raises(NotImplementedError, match=r"256 \+ 32"):
            decoded_logits(enable(model, format))
        return

    class RoundingCache(transformers.DynamicCache):
        def update(self, latent, rope, layer_idx, **options):
            rows = torch.cat([latent, rope], -1)
            width = latent.shape[-1]
            rounded = lkv.dequantize(lkv.quantize(rows[:, 0], format, scale, latent_dim=width)).to(rows.dtype)[:, None]
            return super().update(rounded[..., :width], rounded[..., width:], layer_idx, **options)

    expected, cache = decoded_logits(model, cache=RoundingCache()), transformers.DynamicCache()
    assert_close(decoded_logits(enable(model, format, fp8_scale=scale), cache=cache), expected)
    assert set(kernel_calls) == {format}
    if name == "deepseek_v3":
        held = cache.layers[0].keys[0, 0, 0].nbytes + cache.layers[0].values[0, 0, 0].nbytes
        assert held == {"fp8": 576, "fp8_fnuz": 576, "mxfp4": 306, "mxfp4_rope16": 400, "fp8_ds_mla": 656}[format]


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


@each_model
@pytest.mark.parametrize("search", SEARCHES)
def test_generate_gives_the_stock_tokens(device, name, search, kernel_calls):
    model = build(name, device)
    stock = generate(model, **SEARCHES[search])
    assert torch.equal(generate(enable(model), **SEARCHES[search]), stock)
    assert kernel_calls


@pytest.mark.parametrize("format", ["fp8", "mxfp4_rope16"])
def test_a_quantized_cache_is_reordered_cropped_and_kept_static(device, format):
    model = enable(build(device=device, num_hidden_layers=1), format)
    static = transformers.StaticCache(model.config, max_cache_len=40)
    assert_close(decoded_logits(model, cache=static), decoded_logits(model))

    tokens, order = text(model)[0], torch.tensor([2, 0, 0], device=device)
    cache = model(tokens).past_key_values
    cache.reorder_cache(order)
    cache.crop(PROMPT - tokens.shape[1])
    step = model(tokens[order, PROMPT, None], past_key_values=cache).logits
    assert_close(step, model(tokens[order]).logits[:, PROMPT, None])


def test_a_masked_step_can_be_captured(device):
    model = enable(build(device=device), "mxfp4")
    tokens, mask = (tensor[:, : PROMPT + 1] for tensor in text(model))
    cache = model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    whole_mask = mask.bool()[:, None, None]

    def step():
        return model(tokens[:, -1:], attention_mask=whole_mask, past_key_values=copy.deepcopy(cache)).logits

    expected = step()
    assert_close(graphed(device, step), expected)


def test_eager_masks(device, kernel_calls):
    model = build(device=device, attn_implementation="eager")
    stock = decoded_logits(model)
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == 2 * len(STEPS)


def test_a_wrapped_projection(device, kernel_calls):
    model = enable(build(device=device))
    for layer in model.model.layers:
        mixing = torch.nn.Linear(512, 512, bias=False).to(device, model.dtype)
        layer.self_attn.kv_b_proj = torch.nn.Sequential(mixing, layer.self_attn.kv_b_proj)
    assert_close(decoded_logits(model), decoded_logits(disable(model)))
    assert kernel_calls


@pytest.mark.parametrize("reason", ["gradients", "output_attentions", "bias", r"\[batch, 1,"])
def test_a_step_left_to_the_stock_attention_says_why(reason, kernel_calls):
    model = build(attn_implementation="eager")
    tokens = text(model)[0]
    options = {
        "gradients": {},
        "output_attentions": dict(output_attentions=True),
        "bias": dict(attention_mask=torch.randn(3, 1, 1, tokens.shape[1])),
        r"\[batch, 1,": dict(attention_mask=torch.zeros(3, 4, 1, tokens.shape[1])),
    }[reason]

    def step():
        cache = model(tokens[:, :-1]).past_key_values
        with torch.set_grad_enabled(reason == "gradients"):
            return model(tokens[:, -1:], past_key_values=cache, **options).logits

    stock = step()
    enable(model)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(step(), stock)
    assert not kernel_calls


def test_switching_again_copying_and_running_without_a_cache(kernel_calls):
    model = build()
    tokens, names = text(model)[0], set(vars(model.model.layers[0].self_attn))
    stock = model(tokens, use_cache=False).logits
    twin = copy.deepcopy(enable(enable(model, "mxfp4"), "fp8"))
    assert torch.equal(model(tokens, use_cache=False).logits, stock)
    assert model.config._attn_implementation == "sdpa"

    attention = disable(disable(model)).model.layers[0].self_attn
    assert (set(vars(attention)), attention._forward_pre_hooks) == (names, {})
    assert attention.config is model.config
    decoded_logits(twin)
    assert set(kernel_calls) == {"fp8"}
    assert torch.equal(decoded_logits(disable(twin)), decoded_logits(model))


def test_refusals_leave_the_model_as_it_was():
    model = build(dtype=torch.bfloat16)
    stock = decoded_logits(model)
    for options, message in [
        (dict(format="int3"), "format is 'int3'"),
        (dict(format="fp16"), "format is 'fp16'; a 16-bit cache must have the model's dtype"),
        (dict(format="mxfp4", fp8_scale=2.0), "fp8_scale is 2.0"),
        (dict(format="fp8", fp8_scale=0), "fp8_scale is 0"),
        (dict(format="fp8", fp8_scale=float("nan")), "fp8_scale is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable(model, **options)
    assert torch.equal(decoded_logits(model), stock)

    cache = model(text(model)[0]).past_key_values
    with pytest.raises(ValueError, match="past_key_values holds rows of 512"):
        enable(model, "fp8")(text(model)[0][:, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="model is a Linear"):
        enable(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="attn_implementation is 'flex_attention'"):
        enable(build(attn_implementation="flex_attention"))
    model.model.layers[1].self_attn.indexer = None
    with pytest.raises(NotImplementedError, match="sparse attention"):
        enable(model)


@pytest.mark.parametrize("format", ["fp8_fnuz"])
def test_fnuz_gets_its_scales_from_the_weights_too(device, format, kernel_calls):
    assert_fp8_loses_only_its_rounding(enable(build(device=device), format))
    assert set(kernel_calls) == {format}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models(device, name, kernel_calls):
    model = build(name, device)
    stock = decoded_logits(model)
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert_fp8_loses_only_its_rounding(enable(model, "fp8"))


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


@pytest.mark.parametrize(("latent", "rope"), [(1, 1), (0.005, 1), (300, 1), (1, 1e-3), (0.005, 1e3), (300, 1e-3)])
@pytest.mark.parametrize("order", ["before", "after"])
def test_fp8_is_as_good_whatever_the_size_of_the_rows(device, latent, rope, order, kernel_calls):
    model = build(device=device)
    model = (
        enable(rescale(model, latent, rope), "fp8")
        if order == "before"
        else rescale(enable(model, "fp8"), latent, rope)
    )
    assert_fp8_loses_only_its_rounding(model)
    assert kernel_calls == ["fp8"] * 2 * len(STEPS)


@pytest.mark.parametrize("part", ["latent", "rope"])
def test_derived_scales_hold_the_largest_value_that_the_weights_can_give(device, part):
    rotary = YARN | dict(original_max_position_embeddings=16, attention_factor=3.0)
    model = build(device=device, num_hidden_layers=1, rope_parameters=rotary)
    block = model.model.layers[0]
    block.input_layernorm.weight *= 5
    weight = block.self_attn.kv_a_proj_with_mqa.weight
    # Every token is parallel to these rows. They are one latent channel, or a pair that the rotation mixes.
    weight.zero_()[[0] if part == "latent" else [512, 513]] = 0.125
    model.model.embed_tokens.weight.fill_(1)
    tokens = text(model)[0]
    stock = model(tokens).past_key_values.layers[0]
    ours = enable(model, "fp8")(tokens).past_key_values.layers[0]
    got = torch.cat(held_rows(ours), -1)
    torch.testing.assert_close(got, torch.cat([stock.keys, stock.values], -1).float(), rtol=2**-4, atol=0.01)


@pytest.mark.parametrize("factor", [1e3, 1e-4], ids=["clipped", "flushed"])
def test_a_row_outside_the_derived_scales_is_not_stored_in_silence(device, factor):
    model = enable(build(device=device, num_hidden_layers=1), "fp8")
    layer, tokens = attention_layers(model)[0], text(model)[0]
    cache = model(tokens[:, :-1]).past_key_values
    factors = torch.tensor([1, factor, 1]).to(device, model.dtype).view(3, 1, 1)
    layer.kv_a_layernorm.register_forward_hook(lambda module, inputs, output: output * factors)
    layer.kv_a_proj_with_mqa.register_forward_hook(lambda module, inputs, output: output * factors.clamp(max=1))
    if runs_gpu_code(device):
        logits = model(tokens[:, -1:], past_key_values=cache).logits
        assert logits.isnan().flatten(1).any(1).tolist() == [False, True, False]
    else:
        with pytest.raises(ValueError, match="give enable an fp8_scale"):
            model(tokens[:, -1:], past_key_values=cache)


def test_a_given_scale_saturates(device):
    model = enable(build(device=device), "fp8", fp8_scale=2**-10)
    held = model(text(model)[0]).past_key_values.layers[0]
    assert held_rows(held)[0].max() == 448 * 2**-10


@pytest.mark.parametrize("scales", [(None, 0.25), (0.25, None), (0.25, 0.01)], ids=str)
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))], ids=["copy", "pickle"]
)
def test_a_cache_keeps_the_fp8_scales_that_it_started_with(device, scales, copied):
    model = enable(build(device=device), "fp8", fp8_scale=scales[0])
    prompt, token = text(model)[0].split([PROMPT + sum(STEPS) - 1, 1], 1)
    cache = model(prompt).past_key_values
    expected = model(token, past_key_values=copied(cache)).logits
    enable(model, "fp8", fp8_scale=scales[1])
    assert torch.equal(model(token, past_key_values=copied(cache)).logits, expected)
    with pytest.raises(ValueError, match="past_key_values holds fp8 rows without their scales"):
        model(token, past_key_values=transformers.DynamicCache(cache))


def test_a_static_cache_that_was_reset_takes_the_present_format(device):
    model = build(device=device)
    static = transformers.StaticCache(model.config, max_cache_len=40)
    for format, scale in [(None, None), ("fp8", 1e-4), ("fp8", None), ("mxfp4", None), (None, None)]:
        enable(model, format, fp8_scale=scale)
        expected = decoded_logits(model, cache=transformers.StaticCache(model.config, max_cache_len=40))
        assert torch.equal(decoded_logits(model, cache=static), expected)
        static.reset()


def test_the_default_format_follows_the_models_dtype(device, kernel_calls):
    model = enable(build(device=device, dtype=torch.bfloat16)).half()
    assert_close(decoded_logits(model), decoded_logits(disable(model)))
    assert set(kernel_calls) == {"fp16"}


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


@pytest.mark.parametrize("format", [None, "fp16", "fp8", "mxfp4"])
@pytest.mark.parametrize("trainable", ["", "kv_b_proj", "lm_head"], ids=["all", "kv_b_proj", "lm_head"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_loss_has_the_stock_gradients(device, format, trainable, training):
    model = train_only(build(device=device), trainable).train(training)
    tokens = text(model)[0]

    def loss():
        return model(tokens, labels=tokens).loss

    stock = gradients(model, loss)
    assert_same_gradients(gradients(enable(model, format), loss), stock)


@pytest.mark.parametrize("format", [None, "fp8"])
@pytest.mark.parametrize("trainable", ["", "kv_b_proj", "embed_tokens"], ids=["all", "kv_b_proj", "embed_tokens"])
def test_gradients_flow_through_steps_and_a_reordered_cache(device, format, trainable, kernel_calls):
    model = train_only(build(device=device), trainable)
    tokens = text(model)[0]

    def loss():
        cache = model(tokens[:, :PROMPT]).past_key_values
        cache.reorder_cache(torch.tensor([2, 0, 1], device=device))
        cache.crop(-2)
        steps = [model(token, past_key_values=cache).logits for token in tokens[:, PROMPT:][:, :2].split(1, 1)]
        return steps[-1].float().square().mean()

    stock = gradients(model, loss)
    assert_same_gradients(gradients(enable(model, format), loss), stock)
    assert not kernel_calls


@pytest.mark.parametrize("format", [None, "fp8", "mxfp4"])
def test_a_step_after_a_prompt_without_gradients(device, format):
    model = enable(train_only(build(device=device), "kv_b_proj"), format)
    tokens = text(model)[0]
    cache = model(tokens[:, :-1]).past_key_values
    same_values = transformers.DynamicCache([held_rows(layer, model.dtype) for layer in cache.layers])

    def loss(cache):
        return model(tokens[:, -1:], past_key_values=cache).logits.float().square().mean()

    ours = gradients(model, lambda: loss(cache))
    assert_same_gradients(ours, gradients(disable(model), lambda: loss(same_values)))


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_trained_prefix_has_the_stock_gradient(device, format):
    model = build(device=device).requires_grad_(False)
    tokens = text(model)[0]
    prefix = torch.nn.ParameterList([model(tokens).past_key_values.layers[0].keys.clone()])

    def loss():
        cache = transformers.DynamicCache([(prefix[0], prefix[0][..., :64])] * 2)
        return model(tokens[:, :1], past_key_values=cache).logits.float().square().mean()

    stock = gradients(prefix, loss)
    enable(model, format)
    assert_same_gradients(gradients(prefix, loss), stock)


def test_forward_mode_derivatives():
    model = build(attn_implementation="eager")
    embeddings = model.model.embed_tokens(text(model)[0])

    def step(inputs):
        cache = model(inputs_embeds=inputs[:, :-1]).past_key_values
        return model(inputs_embeds=inputs[:, -1:], past_key_values=cache).logits

    def tangent():
        with torch.autograd.forward_ad.dual_level():
            dual = step(torch.autograd.forward_ad.make_dual(embeddings, embeddings.flip(0)))
            return torch.autograd.forward_ad.unpack_dual(dual).tangent

    stock = tangent()
    enable(model, "fp8")
    with pytest.warns(UserWarning, match="gradients"):
        assert_close(tangent(), stock)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_cache_filled_with_gradients_is_quantized_by_the_next_step_without(device, static, kernel_calls):
    model = enable(build(device=device, num_hidden_layers=1), "fp8")
    tokens = text(model)[0]

    def last_logits(grad_modes):
        cache = transformers.StaticCache(model.config, max_cache_len=40) if static else transformers.DynamicCache()
        for step, grad_mode in zip(tokens.split((PROMPT, 5, 1), 1), grad_modes, strict=True):
            with torch.set_grad_enabled(grad_mode):
                logits = model(step, past_key_values=cache).logits
        assert (cache.layers[0].keys.dtype, kernel_calls.pop()) == (torch.uint8, "fp8")
        return logits

    expected = last_logits([False, False, False])
    assert_close(last_logits([True, False, False]), expected)
    assert_close(last_logits([False, True, False]), expected)


def test_a_frozen_model_decodes_in_grad_mode(device, kernel_calls):
    model = enable(build(device=device, num_hidden_layers=1).requires_grad_(False), "fp8")
    expected = decoded_logits(model)
    with torch.enable_grad():
        assert_close(decoded_logits(model), expected)
    assert kernel_calls == ["fp8"] * 2 * len(STEPS)


def by_request(states):
    return states * torch.linspace(0.5, 1.5, len(states)).to(states).view(-1, *[1] * (states.ndim - 1))


class ClampedLinear(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.clamp(-1, 1))


def doubled_values(layer):
    stock = layer.expand_kv
    layer.expand_kv = lambda latent, rope: (stock(latent, rope)[0], 2 * stock(latent, rope)[1])


CHANGES = {
    "hook": lambda layer: layer.kv_b_proj.register_forward_hook(lambda module, inputs, output: by_request(output)),
    "pre_hook": lambda layer: layer.kv_b_proj.register_forward_pre_hook(lambda module, inputs: inputs[0].tanh()),
    "forward": lambda layer: setattr(layer.kv_b_proj, "forward", lambda x: x.tanh() @ layer.kv_b_proj.weight.T),
    "subclass": lambda layer: setattr(layer.kv_b_proj, "__class__", ClampedLinear),
    "bias": lambda layer: setattr(layer.kv_b_proj, "bias", torch.nn.Parameter(layer.kv_b_proj.weight[:, 0] * 10)),
    "activation": lambda layer: setattr(layer, "kv_b_proj", torch.nn.Sequential(layer.kv_b_proj, torch.nn.ReLU())),
    "expand_kv": doubled_values,
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_expansion_that_is_not_one_linear_map(device, change, kernel_calls):
    model = build(device=device)
    plain = decoded_logits(model)
    for layer in attention_layers(model):
        CHANGES[change](layer)
    stock = decoded_logits(model)
    assert error(stock, plain) > 0.05
    with pytest.warns(UserWarning, match="expand_kv" if change == "expand_kv" else "kv_b_proj"):
        assert_close(decoded_logits(enable(model)), stock)
    assert not kernel_calls
    assert torch.equal(decoded_logits(disable(model)), stock)


def test_hooks_that_come_and_go_after_enable(kernel_calls):
    model, stock_model = enable(build()), build()
    projections = [layer.kv_b_proj for either in (model, stock_model) for layer in attention_layers(either)]

    def hook(module, inputs, output):
        return output.tanh() if module in projections else None

    with torch.nn.modules.module.register_module_forward_hook(hook), pytest.warns(UserWarning, match="kv_b_proj"):
        assert_close(decoded_logits(model), decoded_logits(stock_model))
    assert not kernel_calls
    assert_close(decoded_logits(model), decoded_logits(stock_model))
    assert kernel_calls


def test_a_replaced_attention_function_is_still_called(monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]
    sharper = functools.wraps(sdpa)(lambda layer, query, *rest, **options: sdpa(layer, 2 * query, *rest, **options))
    monkeypatch.setattr(functions, "_local_mapping", {"sdpa": sharper})
    model = build()
    stock = decoded_logits(model)
    with pytest.warns(UserWarning, match="attention function"):
        assert_close(decoded_logits(enable(model)), stock)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_an_adapter_is_absorbed(device, use_dora, kernel_calls):
    peft = pytest.importorskip("peft")
    targets = ["kv_b_proj", "kv_a_proj_with_mqa"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_dropout=0.1, use_dora=use_dora)
    model = peft.get_peft_model(build(device=device), config).eval()
    stock = decoded_logits(model)
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert_fp8_loses_only_its_rounding(enable(model, "fp8"))


def test_an_adapter_for_each_request(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build(device=device), config).eval()
    names = ["default", "__base__", "default"]
    stock = decoded_logits(model, adapter_names=names)
    with pytest.warns(UserWarning, match="kv_b_proj"):
        assert_close(decoded_logits(enable(model), adapter_names=names), stock)


def test_offloaded_weights(kernel_calls):
    accelerate = pytest.importorskip("accelerate")
    model = build()
    stock = decoded_logits(model)
    rescale(model, 0.005)
    accelerate.cpu_offload(model.model.layers[1], "cpu")
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert_fp8_loses_only_its_rounding(enable(model, "fp8"))


class CoarseLayer(transformers.cache_utils.QuantizedLayer):
    """transformers' quantized cache layer, with no need for its back ends' packages."""

    def _quantize(self, tensor, axis):
        return (tensor * 64).round()

    def _dequantize(self, codes):
        return codes / 64


def test_a_cache_that_quantizes_for_itself(device, kernel_calls):
    model = build(device=device, num_hidden_layers=1)
    stock = decoded_logits(model, cache=transformers.Cache([CoarseLayer()]))
    assert_close(decoded_logits(enable(model), cache=transformers.Cache([CoarseLayer()])), stock)
    assert kernel_calls

    class ScalingCache(transformers.DynamicCache):
        def update(self, keys, values, *rest, **options):
            return super().update(keys * 2, values, *rest, **options)

    for format in ("fp8", "mxfp4", "mxfp4_rope16", "fp8_ds_mla"):
        for cache in (transformers.Cache([CoarseLayer()]), ScalingCache()):
            with pytest.raises(NotImplementedError, match=f"past_key_values is a {type(cache).__name__} of"):
                decoded_logits(enable(model, format), cache=cache)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", [None, "bf16", "fp8"])
def test_float32_weights_under_autocast(device, name, dtype, format, kernel_calls):
    model = build(name, device, torch.float32)
    with torch.autocast(device, dtype):
        stock = decoded_logits(model)
        ours = decoded_logits(enable(model, format))
        assert (ours.dtype, len(kernel_calls)) == (stock.dtype, 2 * len(STEPS))
        if format == "fp8":
            assert_fp8_loses_only_its_rounding(model)
        else:
            assert error(ours, stock) < BOUNDS[torch.bfloat16 if format == "bf16" else dtype]


def test_continuous_batching_is_refused_in_the_callers_thread():
    model = enable(build(), "mxfp4")
    with pytest.raises(NotImplementedError, match=r"generate_batch.*disable\(model\)"):
        model.generate_batch([[1, 2, 3]], max_new_tokens=2)
    with pytest.raises(NotImplementedError, match="continuous batching"):
        generate(model, cache_implementation="paged")
    with pytest.raises(NotImplementedError, match="cache is a object"):
        attention_layers(model)[0](torch.zeros(1, 1, 64), cache=object())
    assert "init_continuous_batching" not in vars(disable(model))


def test_later_changes_to_the_config_are_followed():
    model = enable(build())
    model.config.rope_interleave = False
    assert_close(decoded_logits(model), decoded_logits(build(rope_interleave=False)))
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(NotImplementedError, match="attn_implementation is 'flex_attention'"):
        attention_layers(model)[0](torch.zeros(1, 1, 64))


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_step_compiles_to_one_graph(device, format):
    model = enable(build(device=device, num_hidden_layers=1), format)
    tokens = text(model)[0]
    cache = model(tokens[:, :-1], past_key_values=transformers.StaticCache(model.config, 40)).past_key_values
    expected = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_close(compiled(tokens[:, -1:], past_key_values=cache).logits, expected)


@needs_the_cpu
def test_an_untested_release_is_tried_first(monkeypatch):
    model = build()
    stock, random_state = decoded_logits(model), torch.get_rng_state()
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    assert_close(decoded_logits(enable(model)), stock)
    assert torch.equal(torch.get_rng_state(), random_state)

    disable(model)
    attention = type(attention_layers(model)[0])
    forward = attention.forward

    def with_another_hook(self, *arguments, **options):
        self.expand_kv(None, None, layout="new")
        return forward(self, *arguments, **options)

    expand_kv = attention.expand_kv
    monkeypatch.setattr(attention, "forward", with_another_hook)
    monkeypatch.setattr(
        attention, "expand_kv", lambda self, *rows, layout=None: None if layout else expand_kv(self, *rows)
    )
    with pytest.raises(ImportError, match=r"transformers is 5\.99\.0.*it must be 5\.17 to 5\.27\.1"):
        enable(model)
    assert torch.equal(decoded_logits(model), stock)


def test_the_timing_example(capsys):
    run_example("transformers_decode.py", "--context", 32, "--heads", 2, "--steps", 1)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["stock", "bf16", "fp8", "mxfp4"]
    assert float(rows[1][-1].rstrip("%")) < 100 * BOUNDS[torch.bfloat16]


def test_the_quality_example(tmp_path, capsys):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, range(96))))

    run_example("format_quality.py", tmp_path, tmp_path / "text", "--prompt", 24, "--steps", 8)
    divergence = {line[:14].strip(): float(line[14:24]) for line in capsys.readouterr().out.splitlines()[1:]}
    assert 0 <= divergence["stock bf16"] < divergence["fp8"] < divergence["mxfp4"]
    assert divergence["fp8_ds_mla"] < divergence["mxfp4_rope16"]
