"""Compares latentkv with vLLM's own attention in real engines on one GPU: results, capacity and time a decode step.

    python tests/engines/vllm_compare.py dense:CUSTOM:nvfp4_ds_mla:full dense:stock:fp8:full --time

A run is MODEL:BACKEND:CACHE:MODE, and a cache may name its index keys, as in auto+mxfp4. The engines start side by
side, a process each, and are then timed one at a time.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LAUNCHER = [sys.executable, HERE / "vllm_on_any_device.py", HERE / "vllm_engine.py"]
ENVIRONMENT = dict(OMP_NUM_THREADS="1", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_DEEP_GEMM_WARMUP="skip")
PASSES, FOUR_BIT, DEVICE = ("graphs", "eager"), "nvfp4_ds_mla", "cuda"


def start(folder, runs, timed=()):
    engines = {}
    for run in timed:
        (folder / f"{run}.timed").touch()
    for run in runs:
        with open(folder / f"{run}.log", "w") as log:
            engines[run] = subprocess.Popen(
                [*LAUNCHER, folder, run], stdout=log, stderr=log, env=os.environ | ENVIRONMENT
            )
    import vllm_models

    for model in dict.fromkeys(run.split(":")[0] for run in runs):
        vllm_models.save(model, folder / model, DEVICE)
        (folder / f"{model}.saved").touch()
    return engines


def is_waiting(folder, run, engine):
    return engine.poll() is not None or (folder / f"{run}.ready").exists()


def compare(folder, runs, timed=()):
    """Each run's result. One that failed has `failure`, and whatever it had found by then."""
    engines = start(folder, runs, timed)
    try:
        while not all(is_waiting(folder, run, engine) for run, engine in engines.items()):
            time.sleep(0.1)
        for run, engine in engines.items():
            (folder / f"{run}.turn").touch()
            engine.wait()
    finally:
        for engine in engines.values():
            engine.kill()
    return {run: result_of(folder, run, engine.returncode) for run, engine in engines.items()}


def result_of(folder, run, status):
    import vllm_models

    path, (model, _, cache, _) = folder / f"{run}.json", run.split(":")
    result = json.loads(path.read_text()) if path.exists() else {}
    if status != 0:
        result["failure"] = (folder / f"{run}.log").read_text()[-6000:]
    passes = {name: result[name] for name in PASSES if name in result}
    if model in vllm_models.IN_TRANSFORMERS and passes:
        exact = functools.partial(in_transformers, folder / model)
        result["errors"] = {name: distance(got, exact(got)) for name, got in passes.items()}
        if cache == FOUR_BIT:
            # The least noise moves some values to the next code. How much that matters shows in transformers itself.
            passes["transformers in bf16"] = exact(next(iter(passes.values())), cache, "bfloat16")
            result["rounded_errors"] = {name: distance(got, exact(got, cache)) for name, got in passes.items()}
    return result


def in_transformers(folder, requests, rounding=None, dtype="float32"):
    """The same requests, with its log probabilities."""
    how = (folder, rounding, dtype)
    return [each | dict(logprobs=_logprobs(how, tuple(each["prompt"]), tuple(each["tokens"]))) for each in requests]


@functools.cache
def _logprobs(how, prompt, tokens):
    import float32_model

    return float32_model.logprobs(_model(*how), list(prompt), list(tokens))[range(len(tokens)), list(tokens)].tolist()


@functools.cache
def _model(folder, rounding, dtype):
    import float32_model

    return float32_model.load(folder, rounding, dtype).to(DEVICE)


def distance(requests, others):
    """The mean difference of their log probabilities, over all tokens and in the worst request."""
    differences = []
    for request, other in zip(requests, others, strict=True):
        assert request["tokens"] == other["tokens"]
        differences.append([abs(a - b) for a, b in zip(request["logprobs"], other["logprobs"], strict=True)])
    mean = statistics.fmean(each for request in differences for each in request)
    return dict(mean=mean, worst=max(map(statistics.fmean, differences)))


def summary(run, result):
    lines = [f"{run}: {result.get('tokens_in_a_gib')} tokens in a GiB"]
    for key in ("errors", "rounded_errors"):
        for name, error in result.get(key, {}).items():
            lines.append(f"{key}, {name}: {error['mean']:.4f}, in the worst request {error['worst']:.4f}")
    if "prefilled" in result:
        lines.append(f"from the same tokens prefilled: {distance(result['graphs'], result['prefilled'])['mean']:.4f}")
    for i, errors in enumerate(result.get("layers", [])):
        lines.append(f"layer {i}: {statistics.fmean(errors):.4f}, in the worst request {max(errors):.4f}")
    for shape, times in result.get("times", {}).items():
        lines.append(f"{shape}: graph {times['graph_us']:.1f} us, wall {times['wall_ms']:.3f} ms")
    return "\n    ".join([*lines, result.get("failure", "")]).rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--time", action="store_true", help="time decode steps, which takes a mode with graphs")
    parser.add_argument("--json", type=Path, help="where to write all results, with each step's kernels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = compare(Path(folder), options.runs, options.runs if options.time else ())
    print(*(summary(run, result) for run, result in results.items()), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(results))
    sys.exit(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    main()
