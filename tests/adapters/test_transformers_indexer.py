"""With `index_format`, a sparse model's index keys are quantized and latentkv scores them."""

import copy
import sys
from unittest import mock

import pytest
import torch

from harness.spec import INDEX_FORMATS, needs_the_cpu
from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    SEARCHES,
    SPARSE_MODELS,
    assert_close,
    assert_same_gradients,
    build,
    decoded_logits,
    generate,
    gradients,
    needs_sparse_support,
    new_cache,
    one_layer,
    text,
    through_format,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = [pytest.mark.usefixtures("inference"), needs_sparse_support]

each_model = pytest.mark.parametrize("name", SPARSE_MODELS)
each_kind_of_indexer = pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])


class KeyRoundingCache(transformers.DynamicCache):
    """Gives a stock model the values of quantized index keys."""

    def __init__(self, model, format):
        super().__init__(config=model.config)
        self.rounded = through_format(format, latent_dim=128)

    def update_compressed_states(self, states, *rest, **options):
        if options.get("name", "indexer") == "indexer":
            states = self.rounded(states.detach()).to(states.dtype)
        return super().update_compressed_states(states, *rest, **options)


def bf16_model(name, device="cpu"):
    """Its index queries and the rounded keys are exact in bf16, so the scores differ only by the order of sums."""
    return (one_layer if name == "deepseek_v32" else build)(name, device, torch.bfloat16)


def indexer_of(model):
    return next(module for module in model.modules() if type(module).__name__.endswith("Indexer"))


def choices_and_logits(model, cache):
    """What each token chose, the prompt's included. A hook would leave V4's steps to the stock attention."""
    model_code, choices = sys.modules[type(model).__module__], []
    select = model_code.select_topk_indices

    def recorded(*arguments):
        choices.append(select(*arguments))
        return choices[-1]

    with mock.patch.object(model_code, "select_topk_indices", recorded):
        logits = decoded_logits(model, cache=cache)
    return torch.cat(choices, 1).sort().values, logits


@each_model
@pytest.mark.parametrize("format", INDEX_FORMATS)
def test_the_choice_is_the_stock_one_on_the_rounded_keys(device, name, format):
    model = bf16_model(name, device)
    unrounded, stock = choices_and_logits(model, new_cache(model))
    expected, expected_logits = choices_and_logits(model, KeyRoundingCache(model, format))
    assert format == "fp8_index" or not torch.equal(expected, unrounded)

    cache = new_cache(model)
    chosen, logits = choices_and_logits(enable(model, index_format=format), cache)
    assert torch.equal(chosen, expected)
    assert_close(logits, expected_logits)
    assert cache.layers[0].compressed_states["indexer"][0, 0].nbytes == {"fp8_index": 132, "mxfp4_index": 68}[format]
    assert torch.equal(decoded_logits(disable(model)), stock)


@each_kind_of_indexer
@pytest.mark.parametrize("search", ["beams", "static", "speculative"])
def test_the_keys_are_reordered_cropped_and_kept_static(device, name, search):
    model = one_layer(name, device)
    options = SEARCHES[search] | dict(output_logits=True, return_dict_in_generate=True)
    rounding = KeyRoundingCache(model, "mxfp4_index")
    expected = generate(model, **options | dict(cache_implementation=None, past_key_values=rounding))
    ours = generate(enable(model, index_format="mxfp4_index"), **options)
    assert torch.equal(ours.sequences, expected.sequences)
    assert_close(torch.stack(ours.logits).to(model.dtype), torch.stack(expected.logits))


@each_kind_of_indexer
def test_a_copy_scores_with_its_own_weights_and_no_cache_means_no_rounding(device, name):
    model = one_layer(name, device)
    tokens, attributes = text(model)[0], [set(vars(module)) for module in model.modules()]
    uncached = model(tokens, use_cache=False).logits
    enable(enable(model, index_format="fp8_index"), "mxfp4", index_format="mxfp4_index")
    assert torch.equal(model(tokens, use_cache=False).logits, uncached)

    expected, twin = decoded_logits(model), copy.deepcopy(model)
    for weight in indexer_of(model).parameters():
        weight.zero_()
    assert torch.equal(decoded_logits(twin), expected)
    assert [set(vars(module)) for module in disable(twin).modules()] == attributes


@each_kind_of_indexer
def test_gradients_are_the_stock_ones_under_the_same_choice(device, name):
    model = one_layer(name, device, torch.bfloat16)
    tokens = text(model)[0]

    def found(cache):
        every = gradients(model, lambda: model(tokens, past_key_values=cache).logits.float().square().mean())
        return {name: gradient for name, gradient in every.items() if gradient is not None}

    stock = found(KeyRoundingCache(model, "mxfp4_index"))
    enable(model, index_format="mxfp4_index")
    assert_same_gradients(found(new_cache(model)), stock)


@each_kind_of_indexer
def test_keys_in_another_format_are_refused_until_the_cache_is_reset(device, name):
    model = one_layer(name, device)
    token = text(model)[0][:, :1]
    cache = transformers.StaticCache(model.config, max_cache_len=40)
    decoded_logits(model, cache=cache)
    for format in (*INDEX_FORMATS, None):
        with pytest.raises(ValueError, match=f"past_key_values holds index keys in .* index_format, {format}"):
            enable(model, index_format=format)(token, past_key_values=cache)
        cache.reset()
        assert_close(decoded_logits(model, cache=cache), decoded_logits(model))


def test_a_step_compiles_to_one_graph(device):
    model = enable(one_layer("deepseek_v32", device), "fp8", index_format="fp8_index")
    tokens = text(model)[0]
    cache = model(tokens[:, :-1], past_key_values=transformers.StaticCache(model.config, 40)).past_key_values
    expected = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_close(compiled(tokens[:, -1:], past_key_values=cache).logits, expected)


@each_kind_of_indexer
def test_refusals(name, monkeypatch):
    model = one_layer(name)
    with pytest.raises(ValueError, match="index_format is 'fp8'; it must be None or one of fp8_index, mxfp4_index"):
        enable(model, index_format="fp8")
    with pytest.raises(ValueError, match="has no indexer"):
        enable(build(), index_format="fp8_index")
    with pytest.raises(ValueError, match="keys of 128 values, and the model's have 64"):
        enable(build(name, index_head_dim=64), index_format="fp8_index")
    with pytest.raises(NotImplementedError, match="past_key_values is a KeyRoundingCache"):
        decoded_logits(enable(model, index_format="fp8_index"), cache=KeyRoundingCache(model, "fp8_index"))

    kind = type(indexer_of(disable(model)))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", torch.no_grad()(lambda *arguments, **options: forward(*arguments, **options)))
    with pytest.raises(NotImplementedError, match=f"forward of the model's {kind.__name__} has been replaced"):
        enable(model, index_format="fp8_index")
    assert not any(hasattr(module, "latentkv") for module in model.modules())


@needs_the_cpu
def test_a_later_release_is_refused(monkeypatch):
    model = one_layer("deepseek_v32")
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    with pytest.raises(NotImplementedError, match=r"index_format is 'fp8_index', and transformers is 5\.99\.0"):
        enable(model, index_format="fp8_index")
