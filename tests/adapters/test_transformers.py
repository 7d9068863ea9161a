"""Small random models, switched to latentkv, beside the stock ones."""

import copy
import warnings

import pytest
import torch

import latentkv as lkv
from adapter_tools import graphed, run_example
from harness.spec import runs_cuda_code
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
each_model = pytest.mark.parametrize("name", MODELS)
PROMPT, STEPS = 20, (1, 1, 3, 1)
BOUNDS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # a few roundings of each type


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "latentkv leaves")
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
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SMALL | MODELS.get(name, {}) | changes))
    dtype = dtype or (torch.float16 if runs_cuda_code(device) else torch.float32)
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


def assert_close(got, want):
    errors = (got.double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)
    assert errors.max() <= BOUNDS[got.dtype]


@each_model
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_logits_match_the_stock_model(device, name, dtype, padded, kernel_calls):
    if dtype == torch.float32 and runs_cuda_code(device):
        pytest.skip("fp32 is for the CPU")
    model = build(name, device, dtype)
    stock = decoded_logits(model, padded)
    assert_close(decoded_logits(enable(model), padded), stock)
    assert len(kernel_calls) == 2 * len(STEPS)
    assert torch.equal(decoded_logits(disable(model), padded), stock)
    assert len(kernel_calls) == 2 * len(STEPS)


@pytest.mark.parametrize("name", ["deepseek_v3", "minicpm3"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "mxfp4_rope16", "fp8_ds_mla"])
def test_a_quantized_cache_matches_the_stock_model_on_its_values(device, name, format, kernel_calls):
    model = build(name, device, num_hidden_layers=1)  # in a later layer, a last bit could round to another code
    scale = 0.03125 if format == "fp8" else None
    if (name, format) == ("minicpm3", "fp8_ds_mla") and runs_cuda_code(device):
        with pytest.raises(NotImplementedError, match=r"256 \+ 32"):
            decoded_logits(enable(model, format))
        return

    class RoundingCache(transformers.DynamicCache):
        def update(self, latent, rope, layer_idx):
            rows = torch.cat([latent, rope], -1)
            width = latent.shape[-1]
            rounded = lkv.dequantize(lkv.quantize(rows[:, 0], format, scale, latent_dim=width)).to(rows.dtype)[:, None]
            return super().update(rounded[..., :width], rounded[..., width:], layer_idx)

    expected, cache = decoded_logits(model, cache=RoundingCache()), transformers.DynamicCache()
    assert_close(decoded_logits(enable(model, format, fp8_scale=scale), cache=cache), expected)
    assert set(kernel_calls) == {format}
    if name == "deepseek_v3":
        held = cache.layers[0].keys[0, 0, 0].nbytes + cache.layers[0].values[0, 0, 0].nbytes
        assert held == {"fp8": 576, "mxfp4": 306, "mxfp4_rope16": 400, "fp8_ds_mla": 656}[format]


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
