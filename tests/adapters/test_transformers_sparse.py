"""What DeepSeek V3.2, GLM-5 and DeepSeek V4 have in common: a query attends a few rows, which the model chooses."""

import copy

import pytest
import torch

import latentkv as lkv
from harness.spec import FP8_TYPES, needs_the_cpu, runs_gpu_code
from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    BOUNDS,
    PROMPT,
    SEARCHES,
    SPARSE_MODELS,
    STEPS,
    RoundingCache,
    assert_close,
    assert_fp8_loses_only_its_rounding,
    assert_same_gradients,
    build,
    decoded_logits,
    error,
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
# The lengths of the lists that a step attends. V4's layers have a window each, and two of them compressed rows too.
FIRST_STEP_LISTS = {"deepseek_v32": [6, 6], "glm_moe_dsa": [6, 6], "deepseek_v4": [5, 2, 5, 3, 5]}


def one_indexer(name, device, dtype=None):
    """GLM-5's and V4's only indexer is in their first layer, where no rounding can change its choice."""
    has_room = name != "deepseek_v32" or (dtype in (None, torch.float32) and not runs_gpu_code(device))
    return build(name, device, dtype) if has_room else one_layer(name, device, dtype)


@each_model
@pytest.mark.parametrize(("dtype", "padded"), [(torch.float32, False), *((dtype, True) for dtype in BOUNDS)], ids=str)
def test_logits_match_the_stock_model(device, name, dtype, padded, kernel_calls):
    if dtype == torch.float32 and runs_gpu_code(device):
        pytest.skip("fp32 is for the CPU")
    model = one_indexer(name, device, dtype)
    stock = decoded_logits(model, padded)
    assert_close(decoded_logits(enable(model), padded), stock)
    calls = len(STEPS) * model.config.num_hidden_layers
    assert len(kernel_calls) == calls
    assert torch.equal(decoded_logits(disable(model), padded), stock)
    assert len(kernel_calls) == calls


@each_model
def test_a_step_reads_only_the_chosen_rows(name, monkeypatch):
    model, lists, sparse_decode = build(name, dtype=torch.float16), [], lkv.sparse_decode
    assert error(decoded_logits(model), decoded_logits(build(name, dtype=torch.float16, index_topk=64))) > 0.05

    def recorded(q, cache, indices, **options):
        lists.append(indices.shape[-1])
        if options.get("extra") is not None:
            lists.append(options["extra"][1].shape[-1])
        return sparse_decode(q, cache, indices, **options)

    monkeypatch.setattr(lkv, "sparse_decode", recorded)
    decoded_logits(enable(model))
    assert lists[: len(FIRST_STEP_LISTS[name])] == FIRST_STEP_LISTS[name]


@each_model
def test_a_context_shorter_than_the_top_k_and_the_window(device, name, kernel_calls):
    model = one_indexer(name, device)
    tokens, mask = (tensor[:, 5:10] for tensor in text(model))  # one request starts with two tokens of padding

    def logits():
        cache = new_cache(model)
        steps = ((tokens[:, start:end], mask[:, :end]) for start, end in [(0, 3), (3, 4), (4, 5)])
        return torch.cat([model(step, attention_mask=seen, past_key_values=cache).logits for step, seen in steps], 1)

    stock = logits()
    enable(model)
    assert_close(logits()[mask.bool()], stock[mask.bool()])
    assert kernel_calls


@each_model
@pytest.mark.parametrize("search", ["beams", "static", "speculative"])
def test_generate_gives_the_stock_tokens(device, name, search, kernel_calls):
    model = one_indexer(name, device)
    stock = generate(model, **SEARCHES[search])
    assert torch.equal(generate(enable(model), **SEARCHES[search]), stock)
    assert kernel_calls


MLA_BYTES = {"fp8": 576, "mxfp4": 306, "fp8_ds_mla": 656, "nvfp4_ds_mla": 352, "mxfp4_block16": 324}
V4_BYTES = {"fp8": 512, "fp8_fnuz": 512, "mxfp4": 272, "fp8_ds_mla": 528, "mxfp4_block16": 288}
V4_BYTES |= {"fp8_ds_v4": 592, "fp8_ds_v41": 528, "nvfp4_ds_v41": 288}  # rows are padded to a multiple of 16


@pytest.mark.parametrize(
    ("name", "format"),
    [("glm_moe_dsa", "fp8_ds_mla"), ("glm_moe_dsa", "nvfp4_ds_mla")]
    + [("deepseek_v32", format) for format in MLA_BYTES]
    + [("deepseek_v4", format) for format in V4_BYTES],
)
def test_a_quantized_cache_matches_the_stock_model_on_its_values(device, name, format, kernel_calls):
    model, scale = one_layer(name, device), 0.03125 if format in FP8_TYPES else None
    expected, cache = decoded_logits(model, cache=RoundingCache(model, through_format(format, scale))), new_cache(model)
    assert_close(decoded_logits(enable(model, format, fp8_scale=scale), cache=cache), expected)
    assert set(kernel_calls) == {format}
    held = cache.layers[0]
    row_bytes = held.keys[0, 0, 0].nbytes + held.values[0, 0, 0].nbytes
    assert row_bytes == (V4_BYTES if name == "deepseek_v4" else MLA_BYTES)[format]
    if name == "deepseek_v4":
        assert held.compressed_states["compressor"][0, 0].nbytes == row_bytes


@each_model
def test_fp8_gets_its_scales_from_the_weights(device, name):
    assert_fp8_loses_only_its_rounding(enable(one_layer(name, device), "fp8"))


@each_model
@pytest.mark.parametrize("search", ["beams", "static", "speculative"])
def test_a_quantized_cache_is_reordered_cropped_and_kept_static(device, name, search):
    model = one_layer(name, device)
    options = SEARCHES[search] | dict(output_logits=True, return_dict_in_generate=True)
    rounding = RoundingCache(model, through_format("mxfp4"))
    expected = generate(model, **options | dict(cache_implementation=None, past_key_values=rounding))
    ours = generate(enable(model, "mxfp4"), **options)
    assert torch.equal(ours.sequences, expected.sequences)
    assert_close(torch.stack(ours.logits).to(model.dtype), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_eager_masks(device, name, kernel_calls):
    model = one_indexer(name, device)
    model.set_attn_implementation("eager")
    stock = decoded_logits(model)
    assert_close(decoded_logits(enable(model)), stock)
    assert len(kernel_calls) == model.config.num_hidden_layers * len(STEPS)


@each_model
def test_a_prompt_is_the_stock_one_in_every_position(name, kernel_calls):
    model = build(name)
    tokens, mask = text(model)
    stock = model(tokens, attention_mask=mask).logits
    assert torch.equal(enable(model)(tokens, attention_mask=mask).logits, stock)
    assert torch.equal(enable(model, "mxfp4")(tokens, attention_mask=mask, use_cache=False).logits, stock)
    assert not kernel_calls


@each_model
def test_a_prompt_and_a_step_have_the_stock_gradients(device, name, kernel_calls):
    model = build(name, device)
    tokens = text(model)[0]

    def loss():
        cache = model(tokens[:, :PROMPT]).past_key_values
        return model(tokens[:, PROMPT, None], past_key_values=cache).logits.float().square().mean()

    # A top-k has no gradient, so an indexer gets none.
    stock = {name: gradient for name, gradient in gradients(model, loss).items() if gradient is not None}
    assert_same_gradients(gradients(enable(model, "mxfp4"), loss), stock)
    assert not kernel_calls


@each_model
def test_float32_weights_under_autocast(device, name, kernel_calls):
    model = one_layer(name, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        stock = decoded_logits(model)
        ours = decoded_logits(enable(model))
    assert_close(ours, stock)
    assert set(kernel_calls) == {"bf16"}


def test_a_step_compiles_to_one_graph(device):
    model = enable(one_layer("deepseek_v32", device), "fp8")
    tokens = text(model)[0]
    cache = model(tokens[:, :-1], past_key_values=transformers.StaticCache(model.config, 40)).past_key_values
    expected = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_close(compiled(tokens[:, -1:], past_key_values=cache).logits, expected)


@needs_the_cpu
@each_model
def test_an_untested_release_is_tried_on_the_same_kind_of_model(name, monkeypatch):
    model = build(name)
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    assert hasattr(enable(model).model.layers[0].self_attn, "latentkv")

    attention = type(disable(model).model.layers[0].self_attn)
    forward = attention.forward

    def with_another_cache(self, *arguments, cache, **options):
        return forward(self, *arguments, cache=getattr(cache, "_cache", cache), **options)

    monkeypatch.setattr(attention, "forward", with_another_cache)
    with pytest.raises(ImportError, match=r"transformers is 5\.99\.0"):
        enable(model)
    assert hasattr(enable(build()).model.layers[0].self_attn, "latentkv")
