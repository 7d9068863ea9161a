"""Real SGLang engines that attend through latentkv, against transformers in float32. `make test-sglang` runs these."""

import functools
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import float32_model
import sglang_model
from sglang_on_any_device import DEVICE

sglang_model.require_sglang()

BOUNDS = {"bf16": 0.05, "fp8": 0.25}  # of a log probability's error, as for vLLM
DRAFT_STEPS = 3
CHAIN = dict(speculative_num_steps=DRAFT_STEPS, speculative_eagle_topk=1, speculative_num_draft_tokens=DRAFT_STEPS + 1)
ONE_WORKER = pytest.mark.xdist_group("quantized")  # for the tests that share a session
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sglang_model.save(tmp_path_factory.mktemp("model"))


def session(model, folder, **options):
    # A scheduler that fails kills its caller, so the engine has a process of its own.
    command = [sys.executable, Path(__file__).with_name("sglang_session.py"), model, json.dumps(options), folder]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert ended.returncode == 0, ended.stdout
    assert "Using latentkv for MLA decode" in ended.stdout
    result = SimpleNamespace(**json.loads((folder / "result").read_text()), calls=[])
    with (folder / "calls").open("rb") as file:
        while file.peek(1):
            result.calls.append(pickle.load(file))
    assert not [call["mode"] for call in result.calls if call.get("misplanned")]
    if DEVICE == "cuda":
        steps = {call["mode"] for call in result.calls} - {"EXTEND", "MIXED"}
        assert {call["mode"] for call in result.calls if call["replayed"]} == steps, "a kind of step had no graph"
    assert result.requests["short_hit"]["cached"] >= 256
    assert result.requests["long_hit"]["cached"] >= 128
    return result


def caches_by_mode(result):
    """The format and page size that latentkv read in each kind of step. None stands for another back end."""
    modes = {call["mode"] for call in result.calls}
    return {mode: {call["cache"] for call in result.calls if call["mode"] == mode} for mode in modes}


def assert_follows_only_the_right_scale(exact_model, result, bound):
    float32_model.assert_follows(exact_model, result.requests.values(), bound)
    for layer in exact_model.model.layers:
        layer.self_attn.scaling /= 1.3  # what leaving out this model's YaRN factor would do
    with pytest.raises(AssertionError, match="is off by"):
        float32_model.assert_follows(exact_model, result.requests.values(), bound)


@pytest.fixture(scope="module")
def fp8_session(model, tmp_path_factory):
    prefill = "torch_native" if DEVICE == "cpu" else "triton"  # neither needs SGLang's kernel packages
    options = dict(kv_cache_dtype="fp8_e4m3", page_size=1, prefill_attention_backend=prefill)
    return session(model, tmp_path_factory.mktemp("fp8"), **options)


@pytest.fixture(scope="module")
def fp4_session(model, tmp_path_factory):
    options = dict(kv_cache_dtype="fp4_mx_block16", page_size=64, enable_mixed_chunk=True)
    return session(model, tmp_path_factory.mktemp("fp4"), **options)


@ONE_WORKER
def test_decodes_over_the_fp8_rows_of_sglangs_own_prefill(model, fp8_session):
    assert caches_by_mode(fp8_session) == dict(EXTEND={None}, DECODE={("fp8", 1)})
    assert_follows_only_the_right_scale(float32_model.load(model), fp8_session, BOUNDS["fp8"])


def test_speculation(model, tmp_path):
    """The draft is the model itself, but SGLang hides each request's first token from it, so some drafts are wrong.

    A fault in the draft's attention would only cost speed. `session` finds it by checking each token's slots.
    """
    # SGLang would look for an MTP layer in a draft that calls itself DeepSeek V3.
    draft_model = shutil.copytree(model, tmp_path / "draft")
    sglang_model.config(architectures=["DeepseekV2ForCausalLM"]).save_pretrained(draft_model)
    result = session(
        model,
        tmp_path,
        page_size=16,
        prefill_attention_backend="latentkv",
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=str(draft_model),
        speculative_draft_kv_cache_dtype="fp8_e4m3",
        **CHAIN,
    )
    target, draft = ("bf16", 16), ("fp8", 16)
    expected = dict(EXTEND={target, draft}, TARGET_VERIFY={target}, DECODE={draft}, DRAFT_EXTEND_V2={draft})
    assert caches_by_mode(result) == expected
    assert_follows_only_the_right_scale(float32_model.load(model), result, BOUNDS["bf16"])
    tokens = sum(len(request["tokens"]) - 1 for request in result.requests.values())
    verifications = sum(request["verifications"] for request in result.requests.values())
    print(f"{tokens} tokens took {verifications} verifications")
    assert 1 < tokens / verifications < DRAFT_STEPS + 1, "the session must both accept and reject drafts"


def rounded_to_fp4(rows):
    """SGLang's rule: a block of 16 takes the least power of two that brings it within 6, and ties go away from 0."""
    blocks = rows.unflatten(-1, (-1, 16))
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    codes = torch.bucketize(blocks.abs() / scale, (E2M1[1:] + E2M1[:-1]) / 2, right=True)
    return (E2M1[codes] * blocks.sign() * scale).flatten(-2)


def expand_rounded_rows(expand_kv, appended, latent, rope):
    """Rounds the engine's copy of each row, once that is seen to be the same row.

    The two differ by bf16's noise, which would put a few values in every row on the other side of a 4-bit tie.
    """
    # transformers keeps the rope pairs' first members together, and SGLang keeps each pair together.
    exact = torch.cat([latent, rope.unflatten(-1, (2, -1)).mT.flatten(-2)], -1)[0, 0]
    distance, nearest = torch.cdist(exact, appended).min(-1)
    assert (distance / exact.norm(dim=-1)).max() < 0.02, "a row is off by more than bf16's noise"
    latent, rope = rounded_to_fp4(appended[nearest])[None, None].split([512, 64], -1)
    return expand_kv(latent, rope.unflatten(-1, (-1, 2)).mT.flatten(-2))


@ONE_WORKER
def test_a_4_bit_cache_read_packed(model, fp4_session):
    assert caches_by_mode(fp4_session) == {mode: {("mxfp4_block16", 64)} for mode in ("EXTEND", "DECODE")}
    assert any(call["q_lens"][0] > call["q_lens"][-1] == 1 for call in fp4_session.calls), "no decode joined a prefill"
    exact_model = float32_model.load(model)
    for index, layer in enumerate(exact_model.model.layers):
        appended = torch.cat([torch.from_numpy(call["rows"]) for call in fp4_session.calls if call["layer"] == index])
        layer.self_attn.expand_kv = functools.partial(expand_rounded_rows, layer.self_attn.expand_kv, appended)
    assert_follows_only_the_right_scale(exact_model, fp4_session, BOUNDS["bf16"])


@ONE_WORKER
def test_a_4_bit_cache_holds_more_tokens_in_the_same_memory(fp8_session, fp4_session):
    print(f"The engine counts {fp8_session.capacity} tokens in fp8, and {fp4_session.capacity} in 4 bits")
    assert fp4_session.capacity >= 1.4 * fp8_session.capacity


def take_the_engines_choices(exact_model, result, cache):
    """Keys in fp8 reorder a few scores around the k-th, so the reference attends what the engine chose.

    Returns a list that fills with the share of each choice that the reference would have made too.
    """
    tokens, shares = [], []
    exact_model.register_forward_pre_hook(lambda model, inputs: tokens.__setitem__(slice(None), inputs[0][0].tolist()))

    def replace(choices, indexer, inputs, exact):
        for position, best in enumerate(exact[0]):
            chosen = choices[tuple(tokens[: position + 1])]
            assert len(chosen) == min(position + 1, sglang_model.TOPK)
            if position >= sglang_model.TOPK:
                shares.append(len(set(chosen) & set(best.tolist())) / len(chosen))
                best.copy_(torch.tensor(chosen))

    for index, layer in enumerate(exact_model.model.layers):
        if layer.self_attn.indexer is not None:
            calls = [call for call in result.calls if (call["layer"], call["cache"]) == (index, cache)]
            choices = {prefix: chosen for call in calls for prefix, chosen in call["choices"].items()}
            layer.self_attn.indexer.register_forward_hook(functools.partial(replace, choices))
    return shares


def assert_sparse_model_follows(model, result, cache, bound):
    exact_model = float32_model.load(model)
    shares = take_the_engines_choices(exact_model, result, cache)
    float32_model.assert_follows(exact_model, result.requests.values(), bound)
    print(f"Of a choice, {sum(shares) / len(shares):.3f} is the reference's on average, and at least {min(shares):.3f}")
    assert sum(shares) / len(shares) >= 0.95
    assert min(shares) >= 0.8
    assert_follows_only_the_right_scale(exact_model, result, bound)


def test_glm_5_drafts_with_its_mtp_layer(tmp_path):
    model = sglang_model.save(tmp_path / "model", "GlmMoeDsa")
    caches = dict(kv_cache_dtype="fp8_e4m3", speculative_draft_kv_cache_dtype="bf16")
    result = session(model, tmp_path, speculative_algorithm="EAGLE", **caches, **CHAIN)
    target, draft = ("fp8_ds_mla", 64), ("bf16", 64)
    expected = dict(EXTEND={target, draft}, TARGET_VERIFY={target}, DECODE={draft}, DRAFT_EXTEND_V2={draft})
    assert caches_by_mode(result) == expected
    assert_sparse_model_follows(model, result, target, BOUNDS["fp8"])


@pytest.mark.skipif(DEVICE == "cpu", reason="on the CPU, GLM-5's session and test_sglang_graphs.py stand for it")
def test_deepseek_v32(tmp_path):
    model = sglang_model.save(tmp_path / "model", "DeepseekV32")
    result = session(model, tmp_path, kv_cache_dtype="bf16")
    assert caches_by_mode(result) == {mode: {("bf16", 64)} for mode in ("EXTEND", "DECODE")}
    assert_sparse_model_follows(model, result, ("bf16", 64), BOUNDS["bf16"])
