"""Tells whether a derivative may be asked of a step. latentkv's calls have none, so they stay out of such a step."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_differentiated(inputs: tuple[Tensor, ...], layer: nn.Module) -> bool:
    # Forward mode, as in torch.func.jvp, works under no_grad too. PyTorch has no public way to ask if it is on.
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *layer.parameters()))
