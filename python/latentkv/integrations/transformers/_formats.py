"""Tells which cache formats can hold a model's rows and index keys, on the model's device."""

import torch

import latentkv as lkv

PLAIN_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FP8_LARGEST = {"fp8": 448.0, "fp8_fnuz": 240.0}  # the formats that have one scale
INDEX_KEY_BYTES = {"fp8_index": 132, "mxfp4_index": 68}
_INDEX_KEY_DIM = 128
_DEVICE_TYPES = ("cpu", "cuda")  # weights that are offloaded or not yet loaded don't say where they will run


def sample_cache(format: str, latent_dim: int, rope_dim: int, device: torch.device | str = "cpu") -> lkv.Cache:
    """A cache of one row, whose tensors have the sizes that a row takes."""
    return lkv.Cache.empty(1, 1, format, device, latent_dim, rope_dim, 1.0 if format in FP8_LARGEST else None)


def check_format(format: str | None, dtype: torch.dtype, latent_dim: int, rope_dim: int, device: torch.device) -> None:
    own_format = next((name for name, plain in PLAIN_FORMATS.items() if plain == dtype), None)
    if own_format is None:
        raise TypeError(f"the model's dtype is {dtype}; it must be bfloat16, float16 or float32")
    if {format, own_format} == {"bf16", "fp16"}:
        raise ValueError(f"format is {format!r}; a 16-bit cache must have the model's dtype, {own_format}")
    sample_cache(own_format, latent_dim, rope_dim)  # raises for widths that no format takes
    if format is None:
        return

    def usable_formats() -> str:
        names = (name for name in lkv.FORMATS if {name, own_format} != {"bf16", "fp16"})
        fitting = [name for name in names if not _misfit(name, latent_dim, rope_dim)]
        usable = [name for name in fitting if not _missing_kernel(name, latent_dim, rope_dim, device)]
        return f"it must be one of {', '.join(usable)}" if usable else "the model must be on the CPU"

    if misfit := _misfit(format, latent_dim, rope_dim):
        raise ValueError(
            f"format is {format!r}, which can't hold the model's rows of {latent_dim} + {rope_dim} values ({misfit}); "
            f"{usable_formats()}"
        )
    if format not in PLAIN_FORMATS and (missing := _missing_kernel(format, latent_dim, rope_dim, device)):
        raise NotImplementedError(f"format is {format!r}, which {device} can't decode ({missing}); {usable_formats()}")


def check_index_format(format: str, key_dim: int) -> None:
    if format not in INDEX_KEY_BYTES:
        raise ValueError(f"index_format is {format!r}; it must be None or one of {', '.join(INDEX_KEY_BYTES)}")
    if key_dim != _INDEX_KEY_DIM:
        raise ValueError(
            f"index_format is {format!r}, which holds keys of {_INDEX_KEY_DIM} values, and the model's have {key_dim}; "
            "it must be None"
        )


def _misfit(format: str, latent_dim: int, rope_dim: int) -> str | None:
    if format not in lkv.FORMATS:
        return "there is no such format"
    if format in INDEX_KEY_BYTES:
        return "it is for index_format"
    try:
        sample = sample_cache(format, latent_dim, rope_dim)
    except ValueError as error:
        return str(error)
    return "it is for rows with a rope part" if sample.rope is not None and not rope_dim else None


def _missing_kernel(format: str, latent_dim: int, rope_dim: int, device: torch.device) -> str | None:
    """Asks the library, which launches nothing to answer."""
    if device.type not in _DEVICE_TYPES:
        return None
    q = torch.empty(1, 1, latent_dim + rope_dim, dtype=PLAIN_FORMATS.get(format, torch.bfloat16), device=device)
    slots = q.new_empty(1, 1, dtype=torch.int32)
    try:
        lkv.explain(q, sample_cache(format, latent_dim, rope_dim, device), slots, sm_scale=1.0)
    except NotImplementedError as error:
        return str(error)
    return None
