"""Derives a layer's fp8 scales from its weights.

The output of an RMS norm, before its gain, has the length sqrt(width) at most. The latent is such an output, and the
rope part is a projection of one, rotated. So the weights bound both parts, whatever the tokens.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_PROBES = 256  # they measure the length of a projection's row with a standard deviation of 4.4% at most
_MARGIN = 1.25  # for that error, and for rounding in the model


class Fp8Scales:
    """The scales of the two parts that a layer caches. They are powers of two, so applying one rounds nothing."""

    def __init__(self, layer: Any, largest_code: float, norm: Any, other_weights: Iterable[Tensor]) -> None:
        self._largest_code, self._norm = largest_code, norm
        # Weights that are offloaded, sharded or not yet loaded can only be read during a forward pass.
        readable = not any(weight.is_meta or hasattr(weight, "placements") for weight in (norm.weight, *other_weights))
        self.latest: tuple[float, float] | None = self._derive(layer) if readable else None

    def current(self, layer: Any) -> tuple[float, float]:
        """Derives the scales anew, except where the host can't wait for the device to give them."""
        if self.latest is None or host_can_wait(self._norm.weight.device):
            self.latest = self._derive(layer)
        return self.latest

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _derive(self, layer: Any) -> tuple[float, float]:
        first, second = self._largest_values(layer)
        return _scale_for(first / self._largest_code), _scale_for(second / self._largest_code)

    def _largest_values(self, layer: Any) -> tuple[float, float]:
        """The modules are run, not read, since their weights may be quantized, adapted or offloaded."""
        raise NotImplementedError


class MlaScales(Fp8Scales):
    """For the latent part and the rope part."""

    def __init__(self, model: nn.Module, layer: Any, largest_code: float) -> None:
        self._input_norm, self._rotary_gain = _input_norm(model, layer), _rotary_gain(model)
        weights = (self._input_norm.weight, *layer.kv_a_proj_with_mqa.parameters())
        super().__init__(layer, largest_code, layer.kv_a_layernorm, weights)

    def _largest_values(self, layer: Any) -> tuple[float, float]:
        latent_dim, hidden_size = layer.kv_lora_rank, layer.config.hidden_size
        latent = _longest_output(layer.kv_a_layernorm, latent_dim) * getattr(layer, "mla_scale_kv_lora", 1)

        # Over random signs, the RMS of a projection's output is the length of its row.
        inputs = self._input_norm.forward(_signs(hidden_size, self._input_norm.weight))
        outputs = layer.kv_a_proj_with_mqa.forward(inputs)[0, :, latent_dim:].float()
        longest_row = outputs.square().mean(0).max().sqrt().item() if outputs.numel() else 0.0
        # A rotation can put the whole length of a pair of values into one of them.
        return latent, longest_row * math.sqrt(hidden_size) * math.sqrt(2) * self._rotary_gain


class V4Scales(Fp8Scales):
    """For the window and the compressed rows. Both are a norm's output, rotated."""

    def __init__(self, model: nn.Module, layer: Any, largest_code: float) -> None:
        self._rotary_gain = _rotary_gain(model)
        super().__init__(layer, largest_code, layer.kv_norm, (layer.compressor or layer).kv_norm.parameters())

    def _largest_values(self, layer: Any) -> tuple[float, float]:
        window, compressed = (
            _longest_output(owner.kv_norm, layer.head_dim) * self._rotary_gain
            for owner in (layer, layer.compressor or layer)
        )
        return window, compressed


def _longest_output(norm: Any, width: int) -> float:
    # Calling `forward` keeps the probes from the caller's hooks. A norm turns a vector of signs into its gains.
    gains: Tensor = norm.forward(_signs(width, norm.weight)[:, :1])
    return gains.float().abs().max().item() * math.sqrt(width)


def _rotary_gain(model: nn.Module) -> float:
    """YaRN and its relatives lengthen a vector as they rotate it. DeepSeek V4 has two rotations."""
    names = ("attention_scaling", "main_attention_scaling", "compress_attention_scaling")
    return max(1.0, *(float(getattr(module, name, 1)) for module in model.modules() for name in names))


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
