"""Adapted and hooked layers: what latentkv absorbs, and what it leaves to the stock attention."""

import functools

import pytest
import torch

from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    STEPS,
    assert_close,
    assert_fp8_loses_only_its_rounding,
    attention_layers,
    build,
    decoded_logits,
    error,
    rescale,
    text,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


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
