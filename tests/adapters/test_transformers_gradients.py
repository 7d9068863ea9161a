"""A switched model has the stock gradients in every format."""

import pytest
import torch

from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    PROMPT,
    STEPS,
    assert_close,
    assert_same_gradients,
    build,
    decoded_logits,
    gradients,
    held_rows,
    text,
    train_only,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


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
