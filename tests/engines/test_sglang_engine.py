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
ONE_WORKER = pytest.mark.xdist_group("quantized")  # for the tests that share a session
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sglang_model.save(folder)
    return folder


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
    assert (result.requests["short_hit"]["cached"], result.requests["long_hit"]["cached"]) == (256, 128)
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
    prefill = dict(prefill_attention_backend="torch_native") if DEVICE == "cpu" else {}
    return session(model, tmp_path_factory.mktemp("fp8"), kv_cache_dtype="fp8_e4m3", page_size=1, **prefill)


@pytest.fixture(scope="module")
def fp4_session(model, tmp_path_factory):
    if DEVICE == "cuda" and not torch.version.hip:
        pytest.skip("fp4_mx_block16 is refused on NVIDIA GPUs")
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
        speculative_num_steps=DRAFT_STEPS,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=DRAFT_STEPS + 1,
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
