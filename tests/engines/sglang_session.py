"""Takes an SGLang engine through every kind of step, and records them: python sglang_session.py MODEL OPTIONS FOLDER"""

import json
import multiprocessing
import os
import pickle
import random
import sys
from pathlib import Path
from unittest import mock

import torch

import latentkv as lkv
import sglang_on_any_device

STEP_TOKENS, NEW_TOKENS, CACHE_BYTES = 128, 13, 16 << 20


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def count_misplanned(backend, batch, plan, page_size):
    """Each query token must see just its request's slots, up to the position that the model gave it."""
    table, lengths, indptr = (plan[name].cpu() for name in ("block_table", "seq_lens", "qo_indptr"))
    wrong = len(batch.positions) - int(indptr[-1])
    for request, theirs in enumerate(backend.req_to_token_pool.req_to_token[batch.req_pool_indices].cpu()):
        ours = (table[request, :, None] * page_size + torch.arange(page_size)).flatten().tolist()
        for token in range(indptr[request], indptr[request + 1]):
            seen = ours[: lengths[request] - (indptr[request + 1] - 1 - token)]
            wrong += seen != theirs[: batch.positions[token] + 1].tolist() or seen[-1] != batch.out_cache_loc[token]
    return int(wrong)


def record_attention(log):
    """Logs each time that a layer attends, on any back end, and what latentkv's kernels were given meanwhile."""
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

    forward = AttentionBackend.forward

    def logged_forward(backend, q, k, v, layer, forward_batch, *args, **kwargs):
        append, decode = mock.Mock(wraps=lkv.append), mock.Mock(wraps=lkv.decode)
        with mock.patch.multiple(lkv, append=append, decode=decode):
            out = forward(backend, q, k, v, layer, forward_batch, *args, **kwargs)
        record = dict(mode=forward_batch.forward_mode.name, layer=layer.layer_id, cache=None)
        if decode.called:
            cache, rows, _ = append.call_args.args
            rows = torch.cat(rows, -1) if isinstance(rows, tuple) else rows
            record |= dict(cache=(cache.format, cache.page_size), rows=rows.float().cpu().numpy())
            plan = decode.call_args.kwargs
            record["q_lens"] = plan["qo_indptr"].diff().tolist()
            record["misplanned"] = count_misplanned(backend, forward_batch, plan, cache.page_size)
        with log.open("ab") as file:
            pickle.dump(record, file)
        return out

    AttentionBackend.forward = logged_forward


def run_scheduler(*args, **kwargs):
    """The scheduler's process."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    if sglang_on_any_device.DEVICE == "cpu":
        sglang_on_any_device.act_as_on_a_gpu()
    KVCacheConfigurator._profile_available_bytes = lambda self, pre_model_load_memory: CACHE_BYTES
    record_attention(Path(os.environ["SESSION_CALLS"]))
    run_scheduler_process(*args, **kwargs)


def fork_the_detokenizer(engine_class):
    """It has no part in attention, and a spawned one would import all of SGLang once more."""
    fork = mock.patch.object(multiprocessing, "Process", multiprocessing.get_context("fork").Process)
    engine_class._launch_detokenizer_subprocesses = staticmethod(fork(engine_class._launch_detokenizer_subprocesses))


def main(model, options, folder):
    from sglang.srt.entrypoints.engine import Engine

    os.environ["SESSION_CALLS"] = str(Path(folder, "calls"))
    Engine.run_scheduler_process_func = staticmethod(run_scheduler)
    fork_the_detokenizer(Engine)
    engine = Engine(
        model_path=model,
        attention_backend="latentkv",
        device=sglang_on_any_device.DEVICE,
        host="127.0.0.1",
        skip_tokenizer_init=True,
        context_length=512,
        max_running_requests=4,
        chunked_prefill_size=STEP_TOKENS,
        cuda_graph_backend_decode="disabled",  # a graph's calls can't be recorded
        cuda_graph_backend_prefill="disabled",
        log_level="info",
        **json.loads(options),
    )

    def generate(logprobs=True, **prompts):
        greedy = dict(temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True)
        outputs = engine.generate(input_ids=list(prompts.values()), sampling_params=greedy, return_logprob=logprobs)
        return {
            name: dict(
                prompt=prompts[name],
                tokens=output["output_ids"],
                logprobs=[logprob for logprob, *_ in output["meta_info"].get("output_token_logprobs", ())],
                cached=output["meta_info"]["cached_tokens"],
                verifications=output["meta_info"].get("spec_verify_ct"),
            )
            for name, output in zip(prompts, outputs, strict=True)
        }

    try:
        # Sixty tokens reach a new page as they decode.
        requests = generate(one=prompt(1), five=prompt(5), sixty=prompt(60), chunked=prompt(300))
        requests |= generate(short_hit=prompt(300)[:256] + prompt(9), long_hit=prompt(300)[:128] + prompt(150))
        # SGLang lets decodes join a prefill's step only if no request wants log probabilities.
        requests |= generate(logprobs=False, early=prompt(7), late=prompt(200))
        capacity = engine.get_server_info()["max_total_num_tokens"]
        Path(folder, "result").write_text(json.dumps(dict(requests=requests, capacity=capacity)))
    finally:
        engine.shutdown()


# SGLang spawns its other processes, and each of them imports this file again.
sglang_on_any_device.prepare()
if __name__ == "__main__":
    main(*sys.argv[1:])
