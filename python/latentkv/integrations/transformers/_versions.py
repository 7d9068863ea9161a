"""Finds out whether the installed transformers has the hooks that this package replaces."""

import torch
import transformers
from packaging.version import Version

OLDEST, NEWEST = "5.17", "5.27.1"


def check_transformers() -> None:
    """A release outside the tested range is accepted if a tiny model decodes rightly under it."""
    version = transformers.__version__
    if Version(OLDEST) <= Version(version) <= Version(NEWEST):
        return
    try:
        _try_a_tiny_model()
    except Exception as error:
        raise ImportError(
            f"transformers is {version}, whose hooks don't match latentkv's ({type(error).__name__}: {error}); it must "
            f"be {OLDEST} to {NEWEST}: pip install 'transformers>={OLDEST},<={NEWEST}'"
        ) from error


@torch.no_grad()
def _try_a_tiny_model() -> None:
    from latentkv.integrations.transformers._switch import switch_on

    config = transformers.DeepseekV3Config(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=None,
        kv_lora_rank=32,
        qk_rope_head_dim=32,
        qk_nope_head_dim=8,
        v_head_dim=8,
        initializer_range=0.2,
    )
    # The trial must neither depend on the caller's random state, default device and autocast, nor change them.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        model = transformers.DeepseekV3ForCausalLM(config).float().eval()
        tokens = torch.arange(8).view(2, 4)
        mask = (tokens > 0).long()
        stock = model(tokens, attention_mask=mask).logits[:, -1]

        switch_on(model, "fp16", None)
        cache = transformers.DynamicCache()
        model(tokens[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
        ours = model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits[:, -1]
    if cache.layers[0].keys.dtype != torch.float16:
        raise RuntimeError("a layer wrote to its cache past latentkv")
    if not (ours - stock).norm() <= 1e-2 * stock.norm():
        raise RuntimeError("a decode step gave other logits than the stock model's")
