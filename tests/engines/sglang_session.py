"""Takes an SGLang engine through every kind of step, and records them: python sglang_session.py MODEL OPTIONS FOLDER"""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path
from unittest import mock

import sglang_on_any_device
from sglang_on_any_device import DEVICE
from sglang_recorder import record_attention

STEP_TOKENS, NEW_TOKENS, CACHE_BYTES = 128, 13, 16 << 20


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def run_scheduler(*args, **kwargs):
    """The scheduler's process."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.models.deepseek_v2 import DeepseekV2DecoderLayer
    from sglang.srt.speculative import eagle_utils

    if DEVICE == "cpu":
        sglang_on_any_device.act_as_on_a_gpu()
    KVCacheConfigurator._profile_available_bytes = lambda self, pre_model_load_memory: CACHE_BYTES
    # An MTP layer would have experts, whose kernels are SGLang's. And our prompts must count as long ones.
    DeepseekV2DecoderLayer._is_layer_sparse = staticmethod(lambda config, layer_id, is_nextn: False)
    eagle_utils._MAX_UNSPLIT_PREFILL_DRAFT_EXTEND_TOKENS = 16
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
        device=DEVICE,
        host="127.0.0.1",
        skip_tokenizer_init=True,
        context_length=512,
        max_running_requests=4,
        chunked_prefill_size=STEP_TOKENS,
        log_level="info",
        **{f"cuda_graph_backend_{phase}": "disabled" for phase in ("decode", "prefill") if DEVICE == "cpu"},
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
        # An MTP layer's rows depend on the next token too, so it takes one more to share whole pages.
        requests |= generate(short_hit=prompt(300)[:257] + prompt(9), long_hit=prompt(300)[:129] + prompt(150))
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
