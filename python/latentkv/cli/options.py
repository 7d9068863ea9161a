"""The options that the commands share: a device, formats, and the description of a call."""

import argparse
import math
import re
from collections.abc import Sequence
from typing import Any

import latentkv as lkv

# Each is a field of Case, and is left at its default where the option is not given.
_CALL_FIELDS = ("heads", "q_len", "page_size", "latent_dim", "rope_dim", "topk", "batch_invariant")
_LARGEST = 2**31 - 1
_GPU_PLATFORMS = {"cuda": "CUDA", "hip": "ROCm"}


def whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or int(text) > _LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {_LARGEST}")
    return int(text)


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or not 0 < int(text) <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_LARGEST}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number from 0 up")
    return float(text)


def shape(text: str) -> tuple[int, int]:
    parts = text.lower().split("x")
    if len(parts) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCHxLENGTH, such as 32x8192")
    return positive(parts[0]), positive(parts[1])


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|hip)(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda, cuda:N, hip or hip:N")
    if text == "cpu":
        return text
    kind, _, number = text.partition(":")
    if kind == "cuda" and {gpu.partition(":")[0] for gpu in gpus()} == {"hip"}:
        kind = "hip"  # PyTorch's name for it
    return f"{kind}:{number or 0}"


def add_device(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--device", type=_device, help=f"cpu, cuda[:N] or hip[:N] (default: {default})")


def add_format(group: "argparse._ActionsContainer", default: Sequence[str] | None) -> None:
    names = ", ".join(lkv.FORMATS)
    group.add_argument("--format", nargs="+", choices=lkv.FORMATS, default=default, metavar="NAME", help=f"of {names}")


def add_call(group: "argparse._ArgumentGroup") -> None:
    group.add_argument("--heads", type=positive, metavar="N", help="query heads (default: 16)")
    group.add_argument("--q-len", type=positive, metavar="N", help="query tokens a request (default: 1)")
    group.add_argument("--page-size", type=positive, metavar="N", help="tokens a page (default: 64)")
    group.add_argument("--latent-dim", type=positive, metavar="N", help="latent values a row (default: 512)")
    group.add_argument("--rope-dim", type=whole, metavar="N", help="rope values a row (default: 64)")
    group.add_argument("--topk", type=positive, metavar="N", help="sparse attention over this many slots")
    group.add_argument("--batch-invariant", action="store_true", default=None, help="pass batch_invariant=True")


def call_fields(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _CALL_FIELDS if getattr(options, name) is not None}


def gpus() -> list[str]:
    """The GPUs that this build of latentkv sees."""
    system = lkv.system_info()
    counts = {kind: len((system.get(kind) or {}).get("devices", [])) for kind in _GPU_PLATFORMS}
    return [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]


def why_unusable(device: str) -> str | None:
    """Why the command line can't put tensors on `device` and call the library with them."""
    if device == "cpu":
        return None
    if device not in gpus():
        return f"this build of latentkv sees only {', '.join(['cpu', *gpus()])}; `latentkv info` tells why"
    try:
        import torch
    except ImportError:
        return "PyTorch is needed to put tensors on a GPU, and it is not installed"
    kind = device.partition(":")[0]
    # A build for the other vendor would put the tensors on another GPU, of the same name.
    if torch.cuda.is_available() and kind == ("cuda" if torch.version.hip is None else "hip"):
        return None
    return f"PyTorch {torch.__version__} cannot use {_GPU_PLATFORMS[kind]} here"


def require(device: str) -> str:
    reason = why_unusable(device)
    if reason:
        raise ValueError(f"--device is {device}, but {reason}")
    return device


def devices(options: argparse.Namespace) -> list[str]:
    """The device that was asked for, or else every one."""
    return [require(options.device)] if options.device else ["cpu", *gpus()]
