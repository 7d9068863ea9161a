"""Derives a layer's fp8 scales from its weights.

The output of an RMS norm, before its gain, has the length sqrt(width) at most. The latent is such an output, and the
rope part is a projection of one, rotated. So the weights bound both parts, whatever the tokens.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

_PROBES = 256  # they measure the length of a projection's row with a standard deviation of 4.4% at most
_MARGIN = 1.25  # for that error, and for rounding in the model


class Fp8Scales:
    """The scales of a layer's latent and rope parts. They are powers of two, so applying one rounds nothing."""

    def __init__(self, model: nn.Module, layer: Any, largest_code: float) -> None:
        self._largest_code = largest_code
        self._input_norm = _input_norm(model, layer)
        # YaRN and its relatives lengthen a vector as they rotate it.
        self._rotary_gain = max(1.0, *(float(getattr(module, "attention_scaling", 1)) for module in model.modules()))
        # Weights that are offloaded, sharded or not yet loaded can only be read during a forward pass.
        weights = (self._input_norm.weight, layer.kv_a_layernorm.weight, *layer.kv_a_proj_with_mqa.parameters())
        readable = not any(weight.is_meta or hasattr(weight, "placements") for weight in weights)
        self.latest: tuple[float, float] | None = self._derive(layer) if readable else None

    def current(self, layer: Any) -> tuple[float, float]:
        """Derives the scales anew, except where the host can't wait for the device to give them."""
        if self.latest is None or host_can_wait(layer.kv_a_layernorm.weight.device):
            self.latest = self._derive(layer)
        return self.latest

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _derive(self, layer: Any) -> tuple[float, float]:
        # The modules are run, not read, since their weights may be quantized, adapted or offloaded. Calling `forward`
        # keeps the probes from the caller's hooks. A norm turns a vector of signs into its gains, with those signs.
        latent_dim, hidden_size = layer.kv_lora_rank, layer.config.hidden_size
        gains = layer.kv_a_layernorm.forward(_signs(latent_dim, layer.kv_a_layernorm.weight)[:, :1])
        latent = gains.float().abs().max().item() * math.sqrt(latent_dim) * getattr(layer, "mla_scale_kv_lora", 1)

        # Over random signs, the RMS of a projection's output is the length of its row.
        inputs = self._input_norm.forward(_signs(hidden_size, self._input_norm.weight))
        outputs = layer.kv_a_proj_with_mqa.forward(inputs)[0, :, latent_dim:].float()
        longest_row = outputs.square().mean(0).max().sqrt().item() if outputs.numel() else 0.0
        # A rotation can put the whole length of a pair of values into one of them.
        rope = longest_row * math.sqrt(hidden_size) * math.sqrt(2) * self._rotary_gain
        return _scale_for(latent / self._largest_code), _scale_for(rope / self._largest_code)


def host_can_wait(device: torch.device) -> bool:
    return not torch.compiler.is_compiling() and not (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def _input_norm(model: nn.Module, layer: Any) -> Any:
    """The norm that feeds `layer`. LongCat-Flash has a list of two attention layers, and a list of their norms."""
    for block in model.modules():
        attention, norm = getattr(block, "self_attn", None), getattr(block, "input_layernorm", None)
        if attention is layer and norm is not None:
            return norm
        if isinstance(attention, nn.ModuleList) and isinstance(norm, nn.ModuleList) and layer in attention:
            return norm[list(attention).index(layer)]
    raise ValueError(
        f"fp8_scale is None, but model, a {type(model).__name__}, has no input_layernorm beside its self_attn to "
        "derive the scales from; it must be a float"
    )


def _signs(width: int, like: Tensor) -> Tensor:
    return _random_signs(width).to("cpu" if like.is_meta else like.device).to(like.dtype)


@functools.cache
def _random_signs(width: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randint(2, (1, _PROBES, width), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1


def _scale_for(tightest: float) -> float:
    return 2.0 ** math.ceil(math.log2(tightest * _MARGIN)) if 0 < tightest < math.inf else 1.0
