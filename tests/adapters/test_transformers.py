"""Small random dense models, switched to latentkv, decode as the stock ones do."""

import copy

import pytest
import torch

from adapter_tools import graphed
from harness.spec import FP8_TYPES, runs_gpu_code
from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    BOUNDS,
    MODELS,
    OTHER_MODELS,
    PROMPT,
    SEARCHES,
    STEPS,
    RoundingCache,
    assert_close,
    assert_fp8_loses_only_its_rounding,
    build,
    decoded_logits,
    each_model,
    error,
    generate,
    text,
    through_format,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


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

    rounding = RoundingCache(model, through_format(format, scale, model.config.kv_lora_rank))
    expected, cache = decoded_logits(model, cache=rounding), transformers.DynamicCache()
    assert_close(decoded_logits(enable(model, format, fp8_scale=scale), cache=cache), expected)
    assert set(kernel_calls) == {format}
    if name == "deepseek_v3":
        held = cache.layers[0].keys[0, 0, 0].nbytes + cache.layers[0].values[0, 0, 0].nbytes
        assert held == {"fp8": 576, "fp8_fnuz": 576, "mxfp4": 306, "mxfp4_rope16": 400, "fp8_ds_mla": 656}[format]


@pytest.mark.parametrize("format", ["nvfp4_ds_mla", "mxfp4_block16"])
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_the_engines_4_bit_formats(device, format, padded, kernel_calls):
    model = build(device=device, num_hidden_layers=1)
    expected = decoded_logits(model, padded, RoundingCache(model, through_format(format)))
    assert_close(decoded_logits(enable(model, format), padded), expected)
    assert set(kernel_calls) == {format}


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


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models(device, name, kernel_calls):
    model = build(name, device)
    stock = decoded_logits(model)
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert_fp8_loses_only_its_rounding(enable(model, "fp8"))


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


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_step_compiles_to_one_graph(device, format):
    model = enable(build(device=device, num_hidden_layers=1), format)
    tokens = text(model)[0]
    cache = model(tokens[:, :-1], past_key_values=transformers.StaticCache(model.config, 40)).past_key_values
    expected = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_close(compiled(tokens[:, -1:], past_key_values=cache).logits, expected)
