"""The scales of an fp8 cache: those that the weights give, and those that the caller does."""

import copy
import pickle

import pytest
import torch

from harness.spec import runs_gpu_code
from latentkv.integrations.transformers import enable
from transformers_tools import (
    PROMPT,
    STEPS,
    YARN,
    assert_fp8_loses_only_its_rounding,
    attention_layers,
    build,
    held_rows,
    rescale,
    text,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("format", ["fp8_fnuz"])
def test_fnuz_gets_its_scales_from_the_weights_too(device, format, kernel_calls):
    assert_fp8_loses_only_its_rounding(enable(build(device=device), format))
    assert set(kernel_calls) == {format}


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
