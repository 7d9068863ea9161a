"""Switching on and off, and what is refused."""

import copy

import pytest
import torch

import latentkv as lkv
from harness.spec import backend_of, needs_the_cpu
from latentkv.integrations.transformers import disable, enable
from transformers_tools import (
    SERVES_SPARSE,
    SPARSE_MODELS,
    assert_close,
    attention_layers,
    build,
    decoded_logits,
    generate,
    needs_sparse_support,
    text,
    transformers,
)

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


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


@pytest.mark.parametrize(
    ("name", "misfit", "fitting"),
    [
        ("deepseek_v3", "fp8_ds_v4", "nvfp4_ds_mla"),
        ("deepseek_v3", "fp8_index", "mxfp4_rope16"),
        ("minicpm3", "nvfp4_ds_mla", "mxfp4_rope16"),
        pytest.param("glm_moe_dsa", "nvfp4_ds_v41", "fp8_ds_mla", marks=needs_sparse_support),
        pytest.param("deepseek_v4", "nvfp4_ds_mla", "fp8_ds_v4", marks=needs_sparse_support),
        pytest.param("deepseek_v4", "mxfp4_rope16", "nvfp4_ds_v41", marks=needs_sparse_support),
    ],
)
def test_a_format_that_does_not_fit_is_refused_with_those_that_do(name, misfit, fitting):
    model = build(name)
    with pytest.raises(ValueError, match=f"format is '{misfit}', which can't hold the model's rows") as refusal:
        enable(model, misfit)
    offered = str(refusal.value).rpartition("it must be one of ")[2].split(", ")
    assert misfit not in offered
    assert fitting in offered
    for format in offered:
        enable(model, format)


def test_a_format_that_the_device_lacks_is_refused_at_once(device, monkeypatch):
    explain = lkv.explain

    def as_on_nvidia(q, cache, *rest, **options):
        if cache.format == "fp8_fnuz":
            raise NotImplementedError("only the CPU and AMD GPUs take it")
        return explain(q, cache, *rest, **options)

    if backend_of(device) != "cuda":
        monkeypatch.setattr(lkv, "explain", as_on_nvidia)
    model = build(device=device)
    with pytest.raises(NotImplementedError, match=r"format is 'fp8_fnuz'.*AMD.*it must be one of (?!.*fnuz).*mxfp4"):
        enable(model, "fp8_fnuz")
    assert not any(hasattr(module, "latentkv") for module in model.modules())


@pytest.mark.parametrize("name", SPARSE_MODELS)
def test_a_sparse_model_is_refused_under_an_older_release(name, monkeypatch):
    model = build(name)
    if SERVES_SPARSE:
        monkeypatch.setattr("transformers.__version__", "5.25.1")
    with pytest.raises(NotImplementedError, match=rf"model is a {type(model).__name__}.*it must be 5\.26 or later"):
        enable(model)
    assert not any(hasattr(module, "latentkv") for module in model.modules())


def test_another_kind_of_sparse_model_is_refused():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.HYV4Config(num_hidden_layers=1))
    with pytest.raises(NotImplementedError, match="model is a HYV4ForCausalLM, with sparse attention of a kind"):
        enable(model)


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
