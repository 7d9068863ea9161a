"""One engine of vllm_compare.py: python vllm_engine.py FOLDER MODEL:BACKEND:CACHE:MODE"""

import collections
import contextlib
import json
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

import torch

import vllm_float32_layers
import vllm_models
import vllm_timing

PROMPTS, NEW_TOKENS, STEP_TOKENS = (1, 5, 37, 128, 150, 700, 1500, 3000), 40, 2048
FOLLOWERS = ((9, 9), (9, 300), (4, 200))  # tenths of the longest prompt, and new tokens after them
PAST_THE_CANDIDATES = 20000  # V4.1's later indexers choose among 16,384 keys
SIZES = dict(cudagraph_capture_sizes=[1, 2, 4, 8, 16, 32, 64])
NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)
MTP = dict(method="mtp", num_speculative_tokens=2, draft_load_config=dict(load_format="random"))
FULL = dict(SIZES, mode=0, cudagraph_mode="FULL_DECODE_ONLY")
MODES = {
    "eager": dict(enforce_eager=True),
    "full": dict(compilation_config=FULL),
    "piecewise": dict(compilation_config=dict(FULL, cudagraph_mode="FULL_AND_PIECEWISE")),  # a sparse model's default
    "compiled": dict(),  # a dense model's default
    "ngram": dict(compilation_config=FULL, speculative_config=NGRAM),
    "mtp": dict(compilation_config=FULL, speculative_config=MTP),
}
# Bytes of cache for each token that the timed shapes hold.
TOKEN_BYTES = dict(dense=4 * 1152, kimi=2 * 1152, v32=2 * 1284, glm=3 * 1284, v4=2048, v41=2048)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(vllm_models.VOCABULARY), k=length)


def start(folder, model, backend, cache, mode, timed):
    from vllm import LLM

    if mode == "piecewise":
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    vllm_models.register_random_weights()
    cache, _, keys = cache.partition("+")
    shapes = vllm_timing.shapes_of(model) if timed else [(8, PAST_THE_CANDIDATES)]
    tokens = max(batch * (context + vllm_timing.ROOM) for batch, context in shapes)
    is_smaller = cache != "auto" and model not in ("v4", "v41")
    return LLM(
        str(folder / model),
        attention_backend=None if backend == "stock" else backend,
        kv_cache_dtype=cache,
        attention_config=dict(indexer_kv_dtype=keys or "auto"),
        load_format="random" if model in vllm_models.IN_ENGINE else "auto",
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=max(context for _, context in shapes) + vllm_timing.ROOM,
        max_num_seqs=max(batch for batch, _ in shapes),
        max_num_batched_tokens=STEP_TOKENS,
        kv_cache_memory_bytes=int(tokens * TOKEN_BYTES[model] * (0.63 if is_smaller else 1)),
        gpu_memory_utilization=0.02,  # only checked against what is free
        enable_prefix_caching=model != "kimi",  # whose model would need a recurrent layer for it
        distributed_executor_backend="uni",
        kernel_config=dict.fromkeys(
            ["enable_flashinfer_autotune", "enable_cutedsl_warmup", "enable_jit_warmup"], False
        ),
        **MODES[mode],
    )


def generate(llm, prompts, drafted, **options):
    """The requests end one by one, so that the batch passes through sizes that the graphs pad."""
    from vllm import SamplingParams

    # Noise alone picks the tokens, and so every engine gets the same. Log probabilities are taken before it is added.
    # Drafts are accepted only where the text repeats itself, as a greedy one soon does.
    options |= dict(temperature=0 if drafted else 1e9, ignore_eos=True, detokenize=False, logprobs=0)
    with mock.patch.object(SamplingParams, "_verify_args"):  # which allows a temperature of 2 at most
        plans = [SamplingParams(max_tokens=NEW_TOKENS + 4 * i, seed=i, **options) for i in range(len(prompts))]
        requests = llm.generate([dict(prompt_token_ids=each) for each in prompts], plans, use_tqdm=False)
    records = []
    for request in requests:
        (output,) = request.outputs
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        tokens = dict(prompt=request.prompt_token_ids, tokens=list(output.token_ids))
        records.append(tokens | dict(logprobs=logprobs, cached=request.num_cached_tokens))
    return records


def session(llm, prompts, drafted):
    """Fresh prompts, some of them chunked, and then three that follow a cached prefix."""
    assert llm.reset_prefix_cache()
    longest = prompt(PROMPTS[-1])
    later = [longest[: len(longest) * part // 10] + prompt(new, 1) for part, new in FOLLOWERS]
    return generate(llm, prompts, drafted) + generate(llm, later, drafted)


def prefill(llm, records):
    """The same records, with the log probabilities that their tokens get as part of a prompt."""
    from vllm import SamplingParams

    texts = [dict(prompt_token_ids=record["prompt"] + record["tokens"]) for record in records]
    requests = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False), use_tqdm=False)
    prefilled = []
    for record, request in zip(records, requests, strict=True):
        steps = zip(record["tokens"], request.prompt_logprobs[len(record["prompt"]) :], strict=True)
        prefilled.append(record | dict(logprobs=[step[token].logprob for token, step in steps]))
    return prefilled


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def without_graphs(llm):
    manager = runner_of(llm).cudagraph_manager
    return mock.patch.object(manager, "_graphs_captured", False) if manager else contextlib.nullcontext()


@torch.inference_mode()
def audit(llm, model, prompts):
    """Each attention layer's relative errors against float32, on its own inputs, for a sample of tokens."""
    runner, batches, seen = runner_of(llm), [], collections.defaultdict(lambda: collections.defaultdict(list))
    layers = [module for module in runner.model.modules() if hasattr(module, "wo_a") or hasattr(module, "W_UK_T")]
    prepare = runner.prepare_inputs

    def note_batch(*args, **kwargs):
        batches.append(prepare(*args, **kwargs))
        return batches[-1]

    def note_layer(layer, args, kwargs, out):
        x, starts = kwargs["hidden_states"] if kwargs else args[1], batches[-1].query_start_loc_np
        for i, request in enumerate(batches[-1].req_ids):
            seen[request][layer].append(torch.stack((x, out))[:, starts[i] : starts[i + 1]].cpu())

    with contextlib.ExitStack() as hooks, mock.patch.object(runner, "prepare_inputs", note_batch):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note_layer, with_kwargs=True))
        assert llm.reset_prefix_cache()
        generate(llm, prompts, False, prompt_logprobs=0)  # or else V4.1's last layers skip most of a prompt
    reference = vllm_float32_layers.kimi if model == "kimi" else vllm_float32_layers.deepseek
    errors = [[] for _ in layers]
    for request in seen.values():
        shared = {}
        for layer, found in zip(layers, errors, strict=True):
            x, out = torch.cat(request[layer], 1).to(runner.device).float()
            tokens = torch.cat((torch.linspace(0, len(x) - 1, 48).long(), torch.arange(len(x))[-32:])).to(x.device)
            exact = reference(layer, x, tokens, shared)
            found.append(((out[tokens] - exact).norm(dim=1) / exact.norm(dim=1)).mean().item())
    return errors


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def main(folder, run):
    folder, (model, backend, cache, mode), result = Path(folder), run.split(":"), {}
    timed, began = (folder / f"{run}.timed").exists(), time.perf_counter()

    def report(**found):
        print(f"{', '.join(found)} after {time.perf_counter() - began:.0f} s", flush=True)
        result.update(found)
        (folder / f"{run}.part").write_text(json.dumps(result))
        (folder / f"{run}.part").rename(folder / f"{run}.json")

    wait_for(folder / f"{model}.saved")
    llm = start(folder, model, backend, cache, mode, timed)
    config = llm.llm_engine.vllm_config.cache_config
    report(tokens_in_a_gib=config.kv_cache_size_tokens * 2**30 // config.kv_cache_memory_bytes)
    prompts = [prompt(length) for length in (*PROMPTS, *([PAST_THE_CANDIDATES] if model == "v41" else []))]
    drafted = "speculative_config" in MODES[mode]
    if mode != "eager":
        report(graphs=session(llm, prompts, drafted))
    if drafted:
        report(prefilled=prefill(llm, result["graphs"]))
    else:
        with without_graphs(llm):
            report(eager=session(llm, prompts, False))
            if model in vllm_models.IN_ENGINE:
                report(layers=audit(llm, model, prompts))
    if timed:
        timer = vllm_timing.Timer(llm.llm_engine, model, prompt)
        (folder / f"{run}.ready").touch()
        wait_for(folder / f"{run}.turn")
        for shape, times in timer.measure():
            report(times=result.get("times", {}) | {shape: times})
    os._exit(0)  # an orderly shutdown takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
