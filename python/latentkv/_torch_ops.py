"""The custom operators that stand for the library's calls in a traced PyTorch graph. Importing this registers them.

There is one for each of `_arguments.OPERATIONS`, with the same arguments, except that a scale is a pair of an optional
tensor and an optional float. They write into tensors that the traced code allocates.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from latentkv._arguments import OPERATIONS, ROLES, WRITTEN
from latentkv._call import call


def _schema(name: str) -> str:
    arguments, declared = OPERATIONS[name], []
    for number, (field, role) in enumerate(zip(arguments._fields, ROLES[name], strict=True)):
        default = f"={arguments._field_defaults[field]}" if field in arguments._field_defaults else ""
        kind = {"written": f"Tensor(a{number}!)?", "parts": "Tensor[]", "int": "SymInt", "float": "float"}
        declared.append(f"{kind.get(role, 'Tensor?')} {field}{default}")
        if role == "scale":
            declared.append(f"float? {field}_value{default}")
    return f"({', '.join(declared)}) -> ()"


def _register(name: str) -> None:
    def implementation(*given: Any) -> None:
        rest, arguments = list(given), []
        while rest:  # the dispatcher leaves out the last arguments where they have their defaults
            arguments.append(rest.pop(0))
            if ROLES[name][len(arguments) - 1] == "scale" and rest and (value := rest.pop(0)) is not None:
                arguments[-1] = value
        call(name, OPERATIONS[name](*arguments))

    written = [OPERATIONS[name]._fields[i] for i in WRITTEN[name]]
    torch.library.custom_op(f"latentkv::{name}", implementation, mutates_args=written, schema=_schema(name))


for _name in OPERATIONS:
    _register(_name)


def dispatch(name: str, arguments: Sequence[Any]) -> None:
    given: list[Any] = []
    for role, value in zip(ROLES[name], arguments, strict=True):
        is_tensor = isinstance(value, Tensor)
        given += ([value, None] if is_tensor else [None, value]) if role == "scale" else [value]
        for tensor in value if role == "parts" else [value] if is_tensor else []:
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"latentkv's {name} has no forward-mode derivative; detach its inputs")
    getattr(torch.ops.latentkv, name).default(*given)


def forbid_gradients(name: str, inputs: list[Tensor], written: list[Tensor]) -> Tensor:
    """Makes a backward pass raise if it reaches `inputs` through `written`, or through the tensor returned."""
    history: Tensor = _depend_on(name, inputs)
    for tensor in written:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.unsqueeze(0)[:0].copy_(history)  # it writes nothing, but autograd takes note
    return history


@torch.library.custom_op("latentkv::depend_on", mutates_args=())
def _depend_on(name: str, inputs: list[Tensor]) -> Tensor:
    return inputs[0].new_zeros((), dtype=torch.float32)


# It is an operator so that a compiled backward pass raises when it runs, not when it is traced.
@torch.library.custom_op("latentkv::refuse_gradient", mutates_args=())
def _refuse_gradient(name: str, gradient: Tensor) -> Tensor:
    raise RuntimeError(
        f"a gradient was asked of latentkv's {name}, which has no backward pass; call it under torch.no_grad(), or "
        "detach its inputs"
    )


def _remember_inputs(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.operation, ctx.layouts = inputs[0], [(tensor.shape, tensor.dtype) for tensor in inputs[1]]


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    refused = _refuse_gradient(ctx.operation, gradient)
    return None, [refused.to(dtype).expand(shape) for shape, dtype in ctx.layouts]


_depend_on.register_fake(lambda name, inputs: inputs[0].new_empty((), dtype=torch.float32))
_depend_on.register_autograd(_backward, setup_context=_remember_inputs)
_refuse_gradient.register_fake(lambda name, gradient: torch.empty_like(gradient))
