"""What only DeepSeek V4 has: two kinds of rows in a layer, a compressor, and masks that are always additive."""

import copy
import pickle

import pytest
import torch

from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    PROMPT,
    assert_close,
    assert_fp8_loses_only_its_rounding,
    build,
    decoded_logits,
    error,
    needs_sparse_support,
    new_cache,
    one_layer,
    text,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = [pytest.mark.usefixtures("inference"), needs_sparse_support]

V4 = "deepseek_v4"


def static_cache(model):
    return transformers.StaticCache(model.config, max_cache_len=40)


def step_masks(model, cache, bias):
    """The model's own masks for one more token, with `bias` on the second request's newest token."""
    embeddings = torch.zeros(3, 1, model.config.hidden_size, dtype=model.dtype, device=model.device)
    masks = transformers.masking_utils.create_masks_for_generate(model.config, embeddings, None, cache)
    masks["sliding_attention"] = masks["sliding_attention"].clone()
    masks["sliding_attention"][1, ..., -1] += bias
    return masks


@pytest.mark.parametrize(("window", "compressed"), [(1e-3, 1), (1, 1e-3)])
def test_each_kind_of_row_has_its_own_fp8_scale(device, window, compressed):
    model = one_layer(V4, device)
    layer = model.model.layers[0].self_attn
    enable(model, "fp8")
    layer.kv_norm.weight *= window
    layer.compressor.kv_norm.weight *= compressed
    held = model(text(model)[0]).past_key_values.layers[0]
    assert 2**9 <= max(held.latentkv.part_scales) / min(held.latentkv.part_scales) <= 2**10
    assert_fp8_loses_only_its_rounding(model)


def test_derived_scales_hold_the_largest_value_that_the_weights_can_give(device):
    model = one_layer(V4, device)
    layer, tokens = model.model.layers[0].self_attn, text(model)[0]
    for owner in (layer, layer.compressor):
        owner.kv_proj.weight[1:] = 0  # so the norm puts a row's whole length into one value
    stock = decoded_logits(model)
    assert model(tokens).past_key_values.layers[0].keys.abs().max() > 22
    assert error(decoded_logits(enable(model, "fp8")), stock) < 2**-4


def test_a_cache_keeps_its_fp8_scales_through_a_pickle(device):
    model = enable(one_layer(V4, device), "fp8")
    tokens = text(model)[0]
    cache = model(tokens[:, :-1]).past_key_values
    twin = pickle.loads(pickle.dumps(cache))
    expected = model(tokens[:, -1:], past_key_values=cache).logits
    assert torch.equal(enable(model, "fp8", fp8_scale=1.0)(tokens[:, -1:], past_key_values=twin).logits, expected)


def test_the_default_cache_is_the_stock_one(device):
    model = build(V4, device)
    tokens = text(model)[0]
    expected = model(tokens).logits[:, -2:]
    cache = model(tokens[:, :-2]).past_key_values
    ours = enable(model)(tokens[:, -2:-1], past_key_values=cache).logits
    stock = disable(model)(tokens[:, -1:], past_key_values=cache).logits
    assert_close(torch.cat([ours, stock], 1), expected)


def test_a_static_cache_that_was_reset_takes_the_present_format(device):
    model = one_layer(V4, device)
    static = static_cache(model)
    for format in (None, "fp8", "mxfp4", None):
        enable(model, format)
        assert torch.equal(decoded_logits(model, cache=static), decoded_logits(model, cache=static_cache(model)))
        static.reset()


@pytest.mark.parametrize("make_cache", [new_cache, static_cache])
def test_a_cache_filled_with_gradients_is_quantized_and_can_be_cropped(device, make_cache):
    model = enable(one_layer(V4, device), "fp8")
    tokens = text(model)[0]

    def last_logits(grad_modes):
        cache = make_cache(model)
        cache.activate_past_recording()
        for step, grad_mode in zip(tokens.split((PROMPT, 3, 3), 1), grad_modes, strict=True):
            with torch.set_grad_enabled(grad_mode):
                model(step, past_key_values=cache)
        cache.crop(-4)
        assert cache.layers[0].compressed_states["compressor"].dtype == torch.uint8
        return model(tokens[:, -4:], past_key_values=cache).logits

    expected = last_logits([False, False, False])
    assert_close(last_logits([True, False, False]), expected)
    assert_close(last_logits([False, True, False]), expected)


def test_a_cache_in_another_format_or_with_its_own_update_is_refused():
    model = enable(one_layer(V4), "mxfp4")
    tokens = text(model)[0]
    cache = model(tokens).past_key_values
    with pytest.raises(ValueError, match=r"past_key_values holds rows of 272 torch\.uint8, in mxfp4"):
        enable(model, "fp8")(tokens[:, :1], past_key_values=cache)

    class ScalingCache(transformers.DynamicCache):
        def update_compressed_states(self, rows, *rest, **options):
            return super().update_compressed_states(2 * rows, *rest, **options)

    with pytest.raises(NotImplementedError, match="past_key_values is a ScalingCache of"):
        model(tokens, past_key_values=ScalingCache(config=model.config))
    ours = decoded_logits(enable(model), cache=ScalingCache(config=model.config))
    assert_close(ours, decoded_logits(disable(model), cache=ScalingCache(config=model.config)))


def test_a_hook_on_the_compressor_gets_its_values(device, kernel_calls):
    model = one_layer(V4, device)
    plain = decoded_logits(model)
    compressor = model.model.layers[0].self_attn.compressor
    compressor.register_forward_hook(lambda module, inputs, output: (output[0].tanh(), output[1]))
    stock = decoded_logits(model)
    assert error(stock, plain) > 0.05
    with pytest.warns(UserWarning, match="compressor"):
        assert torch.equal(decoded_logits(enable(model)), stock)
    assert not kernel_calls


@pytest.mark.parametrize("reason", ["bias", "output_attentions"])
def test_a_step_left_to_the_stock_attention_says_why(reason, kernel_calls):
    model = one_layer(V4)
    tokens = text(model)[0]

    def step():
        cache = model(tokens[:, :-1]).past_key_values
        options = dict(attention_mask=step_masks(model, cache, 2.0)) if reason == "bias" else {reason: True}
        return model(tokens[:, -1:], past_key_values=cache, **options).logits

    stock = step()
    enable(model)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(step(), stock)
    assert not kernel_calls


def test_a_step_compiles_to_one_graph_where_a_bias_gives_nan(device):
    model = enable(one_layer(V4, device), "fp8")
    model.set_experts_implementation("batched_mm")
    tokens = text(model)[0]
    cache = model(tokens[:, :-1], past_key_values=static_cache(model)).past_key_values
    expected = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    logits = compiled(tokens[:, -1:], attention_mask=step_masks(model, cache, 2.0), past_key_values=cache).logits
    assert_close(logits[[0, 2]], expected[[0, 2]])
    assert logits[1].isnan().all()
