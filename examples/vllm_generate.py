"""Generates with vLLM, and prints each request's tokens and their log probabilities as a line of JSON.

    python examples/vllm_generate.py                  # latentkv
    python examples/vllm_generate.py --backend auto   # vLLM's own choice

The model is a small random one with DeepSeek V2's attention, so that nothing is downloaded.
"""

import argparse
import json
import os
import tempfile

import torch

PROMPT_LENGTHS, NEW_TOKENS, VOCABULARY = (1, 5, 37, 150), 12, 256
NGRAM_DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def save_small_model(folder: str) -> None:
    from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

    torch.manual_seed(0)
    config = DeepseekV2Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=None,
        initializer_range=0.08,
    )
    DeepseekV2ForCausalLM(config).bfloat16().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="CUSTOM", help="vLLM's attention back end (default: CUSTOM, latentkv)")
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8", "nvfp4_ds_mla"])
    parser.add_argument("--speculate", action="store_true", help="draft three tokens a step from the prompt's n-grams")
    options = parser.parse_args()
    # One process, which talks to nothing outside this machine.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", NCCL_SOCKET_IFNAME="lo")
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        save_small_model(folder)
        llm = LLM(
            folder,
            attention_backend=options.backend,
            kv_cache_dtype=options.kv_cache_dtype,
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_seqs=len(PROMPT_LENGTHS),
            kv_cache_memory_bytes=1 << 26,
            enforce_eager=not torch.cuda.is_available(),
            distributed_executor_backend="uni",
            speculative_config=NGRAM_DRAFTS if options.speculate else None,
            # On the CPU, PyTorch's operators stand in for vLLM's own, which its usual wheel has only for GPUs.
            compilation_config={} if torch.cuda.is_available() else {"custom_ops": ["none"]},
        )
    prompts = [{"prompt_token_ids": [(7 * i + n) % VOCABULARY for i in range(n)]} for n in PROMPT_LENGTHS]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    for request in llm.generate(prompts, greedy, use_tqdm=False):
        tokens, steps = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
        print(json.dumps({"prompt": request.prompt_token_ids, "tokens": tokens, "logprobs": logprobs}))


if __name__ == "__main__":
    main()
