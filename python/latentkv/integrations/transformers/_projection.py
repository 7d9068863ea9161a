"""Finds the matrix of `kv_b_proj`, which decoding absorbs into the query and the output.

That is right only if the module is one linear map for all tokens. No trial could prove it of unknown code, so every
part of the module must be of a kind that is known to be linear.
"""

from typing import Any

import torch
from torch import Tensor, nn

from latentkv.integrations.transformers._stock import is_hooked

_QUANTIZED_LINEARS = (
    "transformers.integrations.finegrained_fp8.FP8Linear",
    "bitsandbytes.nn.modules.Linear4bit",
    "bitsandbytes.nn.modules.Linear8bitLt",
)
_LORA_LINEARS = (
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.lora.bnb.Linear8bitLt",
)
_DORA = "peft.tuners.lora.variants.DoraLinearVariant"


def is_linear(projection: nn.Module) -> bool:
    return not any(is_hooked(part) for part in projection.modules()) and _is_linear_kind(projection)


def matrix_of(projection: Any, latent_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One that is quantized, adapted, sharded or offloaded is asked for its matrix with the identity."""
    if type(projection).forward is nn.Linear.forward:
        weight: Tensor = projection.weight
        if type(weight) in (nn.Parameter, Tensor) and weight.device == device:
            return weight.to(dtype)
    matrix: Tensor = projection(torch.eye(latent_dim, dtype=dtype, device=device))
    return matrix.T.to(dtype).contiguous()


def _is_linear_kind(module: Any) -> bool:
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        # A tensor subclass can give `linear` any meaning.
        is_plain = type(module.weight) in (nn.Parameter, Tensor) or type(module.weight).__name__ == "DTensor"
        return is_plain and module.bias is None
    if kind is nn.Sequential:
        return all(_is_linear_kind(part) for part in module)
    if kind is nn.Dropout:
        return not module.training
    if _name(kind) in _QUANTIZED_LINEARS:
        # A fixed activation scale suits the latents, and would round or clip the identity.
        return module.bias is None and getattr(module, "activation_scale", None) is None
    if _name(kind) in _LORA_LINEARS:
        parts = (module.base_layer, *module.lora_A.values(), *module.lora_B.values(), *module.lora_dropout.values())
        variants = module.lora_variant.values()
        return all(_is_linear_kind(part) for part in parts) and all(_name(type(kept)) == _DORA for kept in variants)
    return kind is nn.Identity


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
