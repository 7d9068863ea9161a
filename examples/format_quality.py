"""What each cache format costs a model: the KL divergence and top-1 agreement of its next token, on real text.

python examples/format_quality.py tencent/Youtu-LLM-2B some_text.txt
python examples/format_quality.py HuggingFaceTB/SmolLM2-135M-Instruct --stand-in

docs/transformers.md has the method, and how a model without MLA stands in for one.
"""

import argparse
import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import latentkv as lkv
from latentkv.integrations.transformers import disable, enable

LATENT_DIM, ROPE_DIM = 512, 64
FORMATS = [name for name in lkv.FORMATS if name != "fp32" and not name.endswith("_index")]
CHUNK = 32  # tokens whose distributions are held at once

Predictor = Callable[[Tensor], Tensor]  # a passage's tokens in, the logits at each of them out


class StandInCache(DynamicCache):  # type: ignore[misc]
    """Rounds a token's keys and values as one row: the keys, the values, zeros, and last the first 64 key values."""

    def __init__(self, format: str, width: int, keep_keys: bool) -> None:
        super().__init__()
        self.format, self.width, self.keep_keys = format, width, keep_keys

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key_rows, value_rows = (states.transpose(1, 2).flatten(2) for states in (keys, values))
        zeros = key_rows.new_zeros(*key_rows.shape[:2], self.width - key_rows.shape[2] - value_rows.shape[2])
        parts = (key_rows[..., ROPE_DIM:], value_rows, zeros, key_rows[..., :ROPE_DIM])
        rounded = lkv.dequantize(lkv.quantize(torch.cat(parts, 2), self.format)).to(keys.dtype)
        later_keys, value_rows, _, first_keys = rounded.split([part.shape[2] for part in parts], 2)
        if not self.keep_keys:
            key_rows = torch.cat([first_keys, later_keys], 2)
        keys, values = (rows.unflatten(2, (keys.shape[1], -1)).transpose(1, 2) for rows in (key_rows, value_rows))
        keys, values = super().update(keys, values, *args, **kwargs)
        return keys, values


def mla_logits(model: PreTrainedModel, format: str, tokens: Tensor) -> Tensor:
    """A prompt attends the rounded rows that it has just cached, so one pass gives what decoding each token would."""
    logits: Tensor = enable(model, format)(tokens, use_cache=True).logits
    return logits


def stand_in_logits(model: PreTrainedModel, format: str, width: int, keep_keys: bool, tokens: Tensor) -> Tensor:
    logits: Tensor = model(tokens, past_key_values=StandInCache(format, width, keep_keys)).logits
    return logits


def predictor(model: PreTrainedModel, format: str, options: argparse.Namespace) -> Predictor:
    """Tries two tokens, so it raises at once for a format that can't hold the rows, or that the device lacks."""
    if options.stand_in:
        predict = functools.partial(stand_in_logits, model, format, stand_in_width(format), options.keep_keys)
    else:
        predict = functools.partial(mla_logits, model, format)
    predict(torch.ones(1, 2, dtype=torch.long, device=model.device))
    return predict


def stand_in_width(format: str) -> int:
    """512 + 64, or 512 + 0 in the formats that have no rope part."""
    for width in (LATENT_DIM + ROPE_DIM, LATENT_DIM):
        with contextlib.suppress(ValueError):
            lkv.quantize(torch.ones(1, width), format)
            return width
    raise ValueError("it holds no rows of 512 + 64 or 512 + 0")


def compare(logits: Tensor, baseline: Tensor, tokens: Tensor) -> Tensor:
    """A passage's mean KL divergence from `baseline`, its share of equal top tokens, and its loss on the text."""
    figures = []
    for start in range(0, tokens.shape[1] - 1, CHUNK):
        following = tokens[0, start + 1 :][:CHUNK]
        ours, theirs = (each[0, start:][: len(following)].float().log_softmax(-1) for each in (logits, baseline))
        divergence = (theirs.exp() * (theirs - ours)).sum(-1)
        loss = torch.nn.functional.nll_loss(ours, following, reduction="none")
        figures.append(torch.stack([divergence, ours.argmax(-1) == theirs.argmax(-1), loss]))
    return torch.cat(figures, 1).mean(1)


def report(name: str, passages: list[Tensor]) -> None:
    # Neighbouring tokens are not independent, so the standard errors are those over whole passages.
    figures = torch.stack(passages).double()
    (divergence, agreement, loss), errors = figures.mean(0), figures.std(0) / math.sqrt(len(figures))
    print(f"{name:15}{divergence:9.2e} ± {errors[0]:7.1e}{agreement:8.1%} ± {errors[1]:4.1%}{loss.exp():12.2f}")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="its name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, nargs="?", help="a text file (default: Python's language reference)")
    parser.add_argument("--passages", type=int, default=8, help="spread evenly over the text (default: 8)")
    parser.add_argument("--length", type=int, default=512, help="a passage's tokens, at most (default: 512)")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, metavar="FORMAT")
    parser.add_argument("--stand-in", action="store_true", help="the model has no MLA: round its keys and values")
    parser.add_argument("--keep-keys", action="store_true", help="with --stand-in, round only the values")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: float32 on the CPU, else bfloat16")
    return parser


@torch.no_grad()
def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    if min(options.passages, options.length) < 2:
        parser.error("--passages and --length must be at least 2")
    if options.keep_keys and not options.stand_in:
        parser.error("--keep-keys needs --stand-in")
    if options.text and not options.text.is_file():
        parser.error(f"text is {options.text}, which is not a file")

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False).input_ids[0]
    spacing = len(tokens) // options.passages
    if spacing < 2:
        parser.error(f"the text has {len(tokens)} tokens, too few for {options.passages} passages")
    passages = tokens[: spacing * options.passages].view(options.passages, 1, spacing)[..., : options.length].clone()
    if tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        passages[..., 0] = tokenizer.bos_token_id  # a model that was trained to start so is lost without it

    dtype = options.dtype or ("float32" if options.device == "cpu" else "bfloat16")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    if options.stand_in:
        cached = model(passages[0, :, :1].to(options.device), use_cache=True).past_key_values.layers[0]
        if cached.keys.shape != cached.values.shape or not ROPE_DIM <= cached.keys.numel() <= LATENT_DIM // 2:
            parser.error(
                f"a token has {cached.keys.numel()} key values; a stand-in needs 64 to 256, and as many values"
            )
    else:
        enable(model)  # raises if it is no MLA model

    predictors: dict[str, Predictor] = {}
    for format in options.formats:
        try:
            predictors[format] = predictor(model, format, options)
        except (ValueError, NotImplementedError) as refusal:
            print(f"{format} is left out: {refusal}")

    figures: dict[str, list[Tensor]] = {name: [] for name in ("unrounded", *predictors)}
    for passage in passages.to(options.device):
        baseline = disable(model)(passage, use_cache=False).logits
        figures["unrounded"].append(compare(baseline, baseline, passage))
        for format, predict in predictors.items():
            figures[format].append(compare(predict(passage), baseline, passage))

    print(f"{len(passages)} passages of {passages.shape[-1]} tokens, the model in {dtype}")
    print(f"{'cache':15}{'mean KL':>9}{'top-1':>18}{'perplexity':>19}")
    for name, measured in figures.items():
        report(name, measured)


if __name__ == "__main__":
    main()
