"""Finds out whether the installed transformers has the hooks that this package replaces."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn

from latentkv.integrations.transformers._models import NEWEST, OLDEST, attention_layers, sparse_model_type

_TINY = {"vocab_size": 24, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "q_lora_rank": 8}
_MLA = {
    "intermediate_size": 8,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 2}
_V4 = {
    "layer_types": ["compressed_sparse_attention"],
    "head_dim": 32,
    "sliding_window": 3,
    "o_groups": 1,
    "o_lora_rank": 8,
    "moe_intermediate_size": 8,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
}
_TRIAL_CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v3": _TINY | _MLA,
    "deepseek_v32": _TINY | _MLA | _INDEXER,
    "glm_moe_dsa": _TINY | _MLA | _INDEXER,
    "deepseek_v4": _TINY | _V4 | _INDEXER,
}


def check_transformers(model: nn.Module) -> None:
    """A release outside the tested range is accepted if a tiny model of the same kind decodes rightly under it."""
    version = transformers.__version__
    if Version(OLDEST) <= Version(version) <= Version(NEWEST):
        return
    _try_release("deepseek_v3")
    for model_type in set(map(sparse_model_type, attention_layers(model))):
        if model_type is not None:
            _try_release(model_type)


def _try_release(model_type: str) -> None:
    try:
        _try_a_tiny_model(model_type)
    except Exception as error:
        raise ImportError(
            f"transformers is {transformers.__version__}, whose hooks don't match latentkv's ({type(error).__name__}: "
            f"{error}); it must be {OLDEST} to {NEWEST}: pip install 'transformers>={OLDEST},<={NEWEST}'"
        ) from error


@torch.no_grad()
def _try_a_tiny_model(model_type: str) -> None:
    from latentkv.integrations.transformers._switch import switch_on

    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **_TRIAL_CONFIGS[model_type])
    # The trial must neither depend on the caller's random state, default device and autocast, nor change them.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        tokens = torch.arange(24).view(2, 12)
        mask = (tokens > 0).long()

        def last_step() -> tuple[torch.Tensor, Any]:
            cache = transformers.DynamicCache(config=config)
            model(tokens[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
            return model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits, cache

        stock, _ = last_step()
        switch_on(model, "fp16", None, None)
        ours, cache = last_step()
    if cache.layers[0].keys.dtype != torch.float16:
        raise RuntimeError("a layer wrote to its cache past latentkv")
    if not (ours - stock).norm() <= 1e-2 * stock.norm():
        raise RuntimeError("a decode step gave other logits than the stock model's")
