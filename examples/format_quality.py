"""What each cache format costs a model: KL divergence and top-1 agreement of its next token, against a bf16 cache.

python examples/format_quality.py tencent/Youtu-LLM-2B some_text.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from latentkv.integrations.transformers import disable, enable

FORMATS = ("fp8", "fp8_ds_mla", "mxfp4_rope16", "mxfp4")


def next_token_logits(model: PreTrainedModel, tokens: torch.Tensor, prompt_length: int) -> torch.Tensor:
    """Prefills the prompt, then decodes the rest of the text a token at a time. Returns `[steps, vocabulary]`."""
    cache = model(tokens[:, :prompt_length], use_cache=True, logits_to_keep=1).past_key_values
    steps = tokens[:, prompt_length:].split(1, dim=1)
    return torch.cat([model(token, past_key_values=cache, use_cache=True).logits[0] for token in steps])


def report(name: str, logits: torch.Tensor, baseline: torch.Tensor) -> None:
    ours, theirs = logits.float().log_softmax(-1), baseline.float().log_softmax(-1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    print(f"{name:14}{divergence.mean():10.2e}{divergence.max():12.2e}{agreement:8.1%}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an MLA model: its name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a text file like what the model is to serve")
    parser.add_argument("--prompt", type=int, default=1024, help="tokens to prefill (default: 1024)")
    parser.add_argument("--steps", type=int, default=512, help="tokens to decode and compare (default: 512)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.prompt, options.steps) < 1:
        parser.error("--prompt and --steps must be at least 1")

    wanted = options.prompt + options.steps
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(), return_tensors="pt").input_ids[:, :wanted].to(options.device)
    if tokens.shape[1] < wanted:
        parser.error(f"{options.text} has {tokens.shape[1]} tokens; --prompt and --steps need {wanted}")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(options.device)

    print(f"{'cache':14}{'mean KL':>10}{'largest KL':>12}{'top-1':>8}")
    baseline = next_token_logits(enable(model, "bf16"), tokens, options.prompt)
    # The stock attention rounds in other places, so its row shows how much of a difference is noise.
    report("stock bf16", next_token_logits(disable(model), tokens, options.prompt), baseline)
    for format in FORMATS:
        try:
            report(format, next_token_logits(enable(model, format), tokens, options.prompt), baseline)
        except NotImplementedError as refusal:  # a GPU doesn't take every format at every width
            print(f"{format:14}{refusal}")


if __name__ == "__main__":
    main()
