"""Holds an engine's log probabilities to those of transformers in float32."""

import functools

import torch

import latentkv as lkv


def as_fp8(vectors):
    """Each under a power of two of its own, as vLLM has an indexer's heads and keys."""
    scale = (vectors.abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return (vectors / scale).to(torch.float8_e4m3fn).float() * scale


class IndexInFp8(torch.overrides.TorchFunctionMode):
    """An indexer's first `matmul` is that of its heads with its keys."""

    rounded = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and not self.rounded:
            self.rounded, args = True, (as_fp8(args[0]), as_fp8(args[1].mT).mT)
        return function(*args, **kwargs or {})


def select_in_fp8(select, *args, **kwargs):
    with IndexInFp8() as mode:
        chosen = select(*args, **kwargs)
    assert mode.rounded
    return chosen


def load(folder, rounded_to=None, dtype=torch.float32):
    """With a format, the model has its rows as a cache of that format holds them, and its index keys in fp8."""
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
        if indexer := getattr(layer.self_attn, "indexer", None):
            indexer.forward = functools.partial(select_in_fp8, indexer.forward)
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
