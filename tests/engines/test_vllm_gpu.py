"""Each model and cache in a real vLLM engine on Hopper, under graphs and eagerly, beside vLLM's own attention."""

import importlib.metadata
import statistics

import pytest
import torch

import vllm_compare
from vllm_compare import FOUR_BIT

if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
    pytest.skip("no Hopper GPU", allow_module_level=True)
pytest.importorskip("vllm", minversion="0.36")
if "latentkv" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
    pytest.skip("the package runs from PYTHONPATH, with no entry point", allow_module_level=True)


def compare(folder, *runs):
    results = vllm_compare.compare(folder, runs)
    for run, result in results.items():
        print(vllm_compare.summary(run, result))
        assert "failure" not in result
    return results.values()


@pytest.mark.parametrize(("model", "mode"), [("dense", "full"), ("v32", "piecewise"), ("glm", "piecewise")])
def test_against_transformers(tmp_path, model, mode):
    caches = [f"{backend}:{cache}" for cache in ("auto", "fp8") for backend in ("CUSTOM", "stock")]
    runs = [f"{model}:{each}:{mode}" for each in (*caches, f"CUSTOM:{FOUR_BIT}")]
    bf16, stock_bf16, fp8, stock_fp8, four_bit = compare(tmp_path, *runs)
    for name in vllm_compare.PASSES:
        for ours, stock in ((bf16, stock_bf16), (fp8, stock_fp8)):
            assert ours["errors"][name]["mean"] <= 1.2 * stock["errors"][name]["mean"]
        rounded = four_bit["rounded_errors"]
        assert rounded[name]["mean"] <= 1.2 * rounded["transformers in bf16"]["mean"]
    assert four_bit["tokens_in_a_gib"] >= 1.4 * stock_fp8["tokens_in_a_gib"]


@pytest.mark.parametrize(
    "run",
    ["v4:CUSTOM:auto", "v4:CUSTOM:auto+mxfp4", "v41:CUSTOM:auto", f"v41:CUSTOM:{FOUR_BIT}", f"kimi:CUSTOM:{FOUR_BIT}"],
)
def test_each_layer_against_float32(tmp_path, run):
    (result,) = compare(tmp_path, f"{run}:piecewise")
    assert max(map(statistics.fmean, result["layers"])) < 0.01
    assert vllm_compare.distance(result["graphs"], result["eager"])["mean"] < 0.03


@pytest.mark.parametrize("run", ["v32:CUSTOM:fp8:mtp", "v4:CUSTOM:auto:mtp", f"v41:CUSTOM:{FOUR_BIT}:ngram"])
def test_drafts_get_what_a_prefill_gives_them(tmp_path, run):
    (result,) = compare(tmp_path, run)
    assert vllm_compare.distance(result["graphs"], result["prefilled"])["mean"] < 0.1
