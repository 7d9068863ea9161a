"""Real vLLM engines that attend through latentkv, against transformers in float32. `make test-vllm` runs these."""

import importlib.metadata
import importlib.util
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

import float32_model

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "vllm_generate.py"
NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)
LAYERS, FOUR_BIT = 2, "nvfp4_ds_mla"
BOUNDS = {"auto": 0.05, "fp8": 0.25, FOUR_BIT: 0.25}  # of a log probability's error

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed", allow_module_level=True)
if "latentkv" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
    pytest.skip("the package runs from PYTHONPATH, with no entry point", allow_module_level=True)


def run(*arguments):
    command = [sys.executable, HERE / "vllm_on_any_device.py", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    runpy.run_path(str(EXAMPLE))["save_small_model"](folder)
    return folder


def session(model, folder, cache, **options):
    ended = run(HERE / "vllm_session.py", model, json.dumps(dict(kv_cache_dtype=cache, **options)), folder / "result")
    assert ended.returncode == 0, ended.stdout
    result = json.loads((folder / "result").read_text())
    requests = result["requests"]
    assert len(requests) == 7
    assert (requests["short_hit"]["cached"], requests["long_hit"]["cached"]) == (256, 128)
    exact_model = float32_model.load(model, cache if cache == FOUR_BIT else None)
    float32_model.assert_follows(exact_model, requests.values(), BOUNDS[cache])
    return result


def test_chunked_prefills_and_cached_prefixes(model, tmp_path):
    calls = session(model, tmp_path, "auto")["calls"]
    # A prefill beside them, vLLM's or ours, doesn't move decodes to the kernel for longer queries.
    assert calls["long"] == LAYERS * [[[1, 1], None]]
    assert calls["short"] == LAYERS * [[[1, 1, 1], None], [[37], 37]]


def test_speculation_over_an_fp8_cache(model, tmp_path):
    calls = session(model, tmp_path, "fp8", speculative_config=NGRAM)["calls"]
    assert any(4 in lengths for lengths, _ in calls["later"])
    assert all(max(lengths) <= bound for step in calls.values() for lengths, bound in step if bound)


def test_a_four_bit_cache(model, tmp_path):
    if Version(importlib.metadata.version("vllm")) < Version("0.36"):
        pytest.skip("the 4-bit cache needs vLLM 0.36")
    assert session(model, tmp_path, FOUR_BIT)["bytes_a_token"] == pytest.approx(LAYERS * 352, rel=0.01)


def test_the_example(model):
    ended = run(EXAMPLE)
    assert ended.returncode == 0, ended.stdout
    assert "Using latentkv" in ended.stdout
    requests = [json.loads(line) for line in ended.stdout.splitlines() if line.startswith('{"prompt"')]
    assert len(requests) == 4
    float32_model.assert_follows(float32_model.load(model), requests, BOUNDS["auto"])


def test_a_release_with_other_hooks_is_refused_at_start_up(tmp_path):
    script = tmp_path / "later_release.py"
    script.write_text(f"""
import runpy, sys, vllm
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import MLAAttentionImpl

vllm.__version__ = "0.99.0"
MLAAttentionImpl.do_kv_cache_update = lambda self, rows, kv_cache: None
load_general_plugins()
print("Other back ends are left alone:", "latentkv.integrations.vllm.checked" not in sys.modules)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
""")
    ended = run(script)
    assert ended.returncode != 0
    assert "Other back ends are left alone: True" in ended.stdout
    assert "vLLM is 0.99.0" in ended.stdout.split("Traceback")[-1]
    assert "works with vLLM 0.32 to 0.36" in ended.stdout
