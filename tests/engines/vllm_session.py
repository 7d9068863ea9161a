"""Takes a vLLM engine through every kind of step, and records them: python vllm_session.py MODEL OPTIONS RESULT"""

import json
import random
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm import LLM, SamplingParams

import latentkv as lkv

STEP_TOKENS, NEW_TOKENS = 320, 10


def prompt(length):
    # With few distinct tokens, n-grams repeat and so are drafted.
    return random.Random(length).choices(range(0, 256, 4), k=length)


def queries_of(q, cache, seq_lens, out, qo_indptr=None, max_q_len=None, **others):
    """The lengths of a call's queries, and the bound that it was given, which equal ones don't need."""
    return [
        qo_indptr.diff().tolist() if max_q_len else len(seq_lens) * [out.shape[1] if out.ndim == 4 else 1],
        max_q_len,
    ]


def main(model, options, result):
    llm = LLM(
        model,
        attention_backend="CUSTOM",
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=STEP_TOKENS,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        kv_cache_memory_bytes=1 << 24,
        gpu_memory_utilization=0.1,
        enforce_eager=True,  # a graph's calls can't be recorded
        async_scheduling=False,  # so that a request joins the very next step
        distributed_executor_backend="uni",
        compilation_config={} if torch.cuda.is_available() else {"custom_ops": ["none"]},
        **json.loads(options),
    )
    engine, finished, calls = llm.llm_engine, {}, {}
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)

    def step():
        with mock.patch.object(lkv, "decode", wraps=lkv.decode) as decode:
            finished.update({output.request_id: output for output in engine.step() if output.finished})
        return [queries_of(*call.args, **call.kwargs) for call in decode.call_args_list]

    def start(**prompts):
        for name, tokens in prompts.items():
            engine.add_request(name, {"prompt_token_ids": tokens}, greedy)
        calls[name] = step()

    def finish():
        while engine.has_unfinished_requests():
            calls.setdefault("later", []).extend(step())

    start(one=prompt(1), five=prompt(5))
    start(long=prompt(300))
    start(short=prompt(37))
    finish()
    start(chunked=prompt(470), short_hit=prompt(300)[:256] + prompt(9), long_hit=prompt(300)[:128] + prompt(150))
    finish()

    def record(request):
        (output,) = request.outputs
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        tokens = dict(prompt=request.prompt_token_ids, tokens=list(output.token_ids))
        return tokens | dict(logprobs=logprobs, cached=request.num_cached_tokens)

    requests = {name: record(request) for name, request in finished.items()}
    cache = engine.vllm_config.cache_config
    bytes_a_token = cache.kv_cache_memory_bytes / (cache.num_gpu_blocks * cache.block_size)
    Path(result).write_text(json.dumps(dict(requests=requests, calls=calls, bytes_a_token=bytes_a_token)))


if __name__ == "__main__":
    main(*sys.argv[1:])
