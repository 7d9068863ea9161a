"""Finds a model's attention layers, and refuses the models that can't be served."""

from typing import Any

import transformers
from packaging.version import Version
from torch import nn

OLDEST, NEWEST = "5.17", "5.27.1"
OLDEST_FOR_SPARSE = "5.26"  # before it, these models hand their selection and their compressed rows over in other ways

# Other sparse layers look like these from outside, but add sinks, windows or shared caches. So they are known by name.
_SPARSE_MODEL_TYPES = {
    "DeepseekV32Attention": "deepseek_v32",
    "GlmMoeDsaAttention": "glm_moe_dsa",
    "DeepseekV4Attention": "deepseek_v4",
}


def sparse_model_type(layer: nn.Module) -> str | None:
    """The `model_type` whose sparse attention `layer` is or inherits, if it is one that latentkv serves."""
    names = (kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((_SPARSE_MODEL_TYPES[name] for name in names if name in _SPARSE_MODEL_TYPES), None)


def attention_layers(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    name = type(model).__name__
    layers = [
        module
        for module in model.modules()
        if sparse_model_type(module) or (hasattr(module, "kv_b_proj") and hasattr(module, "expand_kv"))
    ]
    if not layers:
        raise ValueError(
            f"model is a {name}, with no layer that caches a latent; it must be an MLA model in the code of "
            f"transformers {OLDEST} to {NEWEST}, not a checkpoint's remote code"
        )
    if any(hasattr(layer, "indexer") and not sparse_model_type(layer) for layer in layers):
        raise NotImplementedError(
            f"model is a {name}, with sparse attention of a kind that latentkv doesn't serve; it must be a dense MLA "
            f"model, or of type {', '.join(_SPARSE_MODEL_TYPES.values())}"
        )
    if any(map(sparse_model_type, layers)) and Version(transformers.__version__) < Version(OLDEST_FOR_SPARSE):
        raise NotImplementedError(
            f"model is a {name}, with sparse attention, and transformers is {transformers.__version__}; for this model "
            f"it must be {OLDEST_FOR_SPARSE} or later: pip install 'transformers>={OLDEST_FOR_SPARSE},<={NEWEST}'"
        )
    return layers
