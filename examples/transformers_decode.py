"""Switches a transformers model to latentkv, and times the attention layers of a decode step beside the stock ones.

The model is one randomly initialised layer with DeepSeek V2-Lite's attention, so that nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
from transformers import DeepseekV2Config, DeepseekV2ForCausalLM, DynamicCache, PreTrainedModel

from latentkv.integrations.transformers import disable, enable

PROMPT_TOKENS, WARM_UP_STEPS = 32, 2


def build_model(heads: int, dtype: torch.dtype) -> PreTrainedModel:
    config = DeepseekV2Config(
        vocab_size=256,
        hidden_size=2048,
        intermediate_size=64,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=None,
    )
    return DeepseekV2ForCausalLM(config).to("cuda" if torch.cuda.is_available() else "cpu", dtype).eval()


def long_cache(model: PreTrainedModel, batch: int, context: int) -> DynamicCache:
    """A short prompt's rows, repeated: a real prefill would take far longer than all that is timed."""
    prompt = torch.arange(PROMPT_TOKENS, device=model.device).expand(batch, -1)
    cache = model(prompt).past_key_values
    for layer in cache.layers:
        layer.keys, layer.values = (
            rows.repeat(1, 1, context // PROMPT_TOKENS, 1) for rows in (layer.keys, layer.values)
        )
    return cache


def time_attention(model: PreTrainedModel, batch: int, context: int, steps: int) -> tuple[float, torch.Tensor]:
    """The median seconds of a step's attention layer, from its input to its output projection, and the last logits."""
    cache, token = long_cache(model, batch, context), torch.ones(batch, 1, dtype=torch.long, device=model.device)
    stamps = []

    def stamp(*_: object) -> None:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        stamps.append(time.perf_counter())

    attention = model.model.layers[0].self_attn
    with attention.register_forward_pre_hook(stamp, prepend=True), attention.register_forward_hook(stamp):
        for _ in range(WARM_UP_STEPS + steps):
            logits = model(token, past_key_values=cache).logits
    seconds = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
    return statistics.median(seconds[WARM_UP_STEPS:]), logits.float()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("context", 8192), ("batch", 1), ("heads", 16), ("steps", 9)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--float32", action="store_true", help="for a CPU where PyTorch multiplies bf16 slowly")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = build_model(options.heads, torch.float32 if options.float32 else torch.bfloat16)
    shape = (options.batch, options.context, options.steps)

    stock_seconds, stock_logits = time_attention(model, *shape)
    print(f"{'stock':8}{stock_seconds * 1e3:9.2f} ms")
    for format in ("bf16", "fp8", "mxfp4"):
        enable(model, format)
        seconds, logits = time_attention(model, *shape)
        disable(model)
        change = (logits - stock_logits).norm() / stock_logits.norm()
        print(f"{format:8}{seconds * 1e3:9.2f} ms {stock_seconds / seconds:6.1f}x   logits differ by {change:.1%}")


if __name__ == "__main__":
    main()
