"""Holds an engine's log probabilities to those of transformers in float32."""

import torch

import latentkv as lkv


def load(folder, rounded_to=None, dtype=torch.float32):
    """With a format, the model attends its rows as a cache of that format holds them."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def round_rows(expand):
        def expand_rounded(latent, rope):
            rows = torch.cat((latent, rope), -1)
            stored = lkv.dequantize(lkv.quantize(rows.flatten(0, -2).cpu(), rounded_to)).view_as(rows).to(rows)
            return expand(*stored.split([latent.shape[-1], rope.shape[-1]], -1))

        return expand_rounded

    for layer in model.model.layers if rounded_to else []:
        layer.self_attn.expand_kv = round_rows(layer.self_attn.expand_kv)
    return model


@torch.no_grad()
def logprobs(exact_model, prompt, tokens):
    """Of every token of the vocabulary, at each step that generated one of `tokens`."""
    logits = exact_model(torch.tensor([prompt + tokens[:-1]], device=exact_model.device), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


def assert_follows(exact_model, requests, bound):
    """On the engine's own tokens, since greedy sequences part ways at the first near tie."""
    errors, gaps = [], []
    for request in requests:
        tokens = request["tokens"]
        exact = logprobs(exact_model, request["prompt"], tokens)
        chosen = exact[range(len(tokens)), tokens]
        if request["logprobs"] != []:  # otherwise only its choice of tokens is checked
            errors += (chosen - torch.tensor(request["logprobs"])).abs().tolist()
        gaps += (exact.amax(-1) - chosen).tolist()
    print(f"Over {len(errors)} tokens the mean error is {sum(errors) / len(errors):.4f}, the worst {max(errors):.4f}")
    assert all(error <= bound for error in errors), f"a log probability is off by {max(errors)}"
    assert max(gaps) <= 2 * bound
