"""Finds a layer's stock attention, and the reasons that any kind of layer has to leave a step to it."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from latentkv.integrations.transformers._autograd import is_differentiated

# Under a mask each query token reads the cache for itself, so a long query is cheaper with the keys expanded once.
MAX_DECODE_TOKENS = 16

_SCORE_OPTIONS = ("position_bias", "softcap")
_TENSOR_PARALLEL = "transformers.distributed.tensor_parallel"


def stock_attention(layer: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
    # A subclass may be defined in a module that has no eager attention function.
    modules = [sys.modules[kind.__module__] for kind in type(layer).__mro__]
    eager = next(module.eager_attention_forward for module in modules if hasattr(module, "eager_attention_forward"))
    stock: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS.get_interface(
        layer.latentkv.stock_config._attn_implementation, eager
    )
    return stock


def warn_of(obstacle: str, query: Tensor) -> None:
    """A query of several tokens may be a short prompt, which nobody expects latentkv to serve."""
    if query.shape[2] == 1:
        warnings.warn(f"latentkv leaves this step to the stock attention, since {obstacle}", stacklevel=1)


def step_obstacle(layer: Any, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> str | None:
    if is_differentiated(inputs, layer):
        return "it needs gradients; decode under torch.no_grad()"
    if layer.training:
        return "the model is in training mode; call model.eval()"
    if options.get("output_attentions", layer.latentkv.stock_config.output_attentions):
        return "output_attentions is set"
    for name in _SCORE_OPTIONS:
        if options.get(name) is not None:
            return f"{name} is set"
    if not is_stock(stock_attention(layer)):
        return "the attention function has been replaced"
    return None


def mask_obstacle(mask: Any) -> str | None:
    """Looks at the mask's kind alone, so it never waits for the GPU."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        return "attention_mask is not a tensor of [batch, 1, query tokens, cached tokens]"
    if mask.requires_grad and torch.is_grad_enabled():
        return "attention_mask needs gradients"
    return None


def biased_rows(mask: Tensor) -> Tensor:
    """Which rows of an additive mask do more than show and hide tokens."""
    return ~((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all(-1)


def is_stock(function: Any) -> bool:
    """By where its code was defined, since functools.wraps gives a replacement the original's `__module__`."""
    return hasattr(function, "__globals__") and function.__globals__["__name__"].startswith("transformers.")


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether its `forward` is transformers' own, under no decorators but that package's and PyTorch's."""
    function: Any = type(module).forward
    while function.__globals__["__name__"].startswith("torch.") and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return is_stock(function) and _runs_its_class_forward(module)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` may do more than its class's `forward` does."""
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return True
    return bool(module._forward_hooks or module._forward_pre_hooks) or not _runs_its_class_forward(module)


def _runs_its_class_forward(module: Any) -> bool:
    """accelerate and tensor parallelism replace a module's `forward`, but only to move tensors around the class's."""
    if "forward" not in module.__dict__:
        return True
    forward = module.forward
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        if type(module._hf_hook).__name__ != "AlignDevicesHook":
            return False
        forward = module._old_forward
    is_parallel = getattr(forward, "__module__", None) == _TENSOR_PARALLEL
    return is_parallel or getattr(forward, "__func__", None) is type(module).forward
