"""Holds an engine's log probabilities to those of transformers in float32."""

import torch


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_follows(exact_model, requests, bound):
    """On the engine's own tokens, since greedy sequences part ways at the first near tie."""
    errors, gaps = [], []
    for request in requests:
        prompt, tokens = request["prompt"], request["tokens"]
        with torch.no_grad():
            exact = exact_model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        chosen = exact[range(len(tokens)), tokens]
        if request["logprobs"] != []:  # otherwise only its choice of tokens is checked
            errors += (chosen - torch.tensor(request["logprobs"])).abs().tolist()
        gaps += (exact.amax(-1) - chosen).tolist()
    print(f"Over {len(errors)} tokens the mean error is {sum(errors) / len(errors):.4f}, the worst {max(errors):.4f}")
    assert all(error <= bound for error in errors), f"a log probability is off by {max(errors)}"
    assert max(gaps) <= 2 * bound
