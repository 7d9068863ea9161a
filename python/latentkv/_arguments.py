"""The arguments of the binding's functions, in its order.

The PyTorch operators are made from these classes, and `_native` checks each against the binding. A released operator's
arguments are stored in exported programs, so new ones go at the end, with a default.
"""

from typing import Annotated, NamedTuple, TypeAlias, get_type_hints

from latentkv._frameworks import Array

Read: TypeAlias = Annotated[Array, "read"]
Written: TypeAlias = Annotated[Array, "written"]
Scale: TypeAlias = Annotated[Array, "scale"]  # an array that is read, or a float
Parts: TypeAlias = Annotated[list[Array], "parts"]

# The flags of latentkv.h.
NOT_CAUSAL = 1
BATCH_INVARIANT = 2
VALIDATE = 4
NO_SATURATION = 8
POSITIONS = 16
LSE_WITHOUT_SINK = 32


class Decode(NamedTuple):
    q: Read
    q_rope: Read
    out: Written
    lse: Written
    workspace: Written
    data: Read
    scale: Scale
    rope: Read
    q_scale: Scale = None
    block_table: Read = None
    seq_lens: Read = None
    kv_indptr: Read = None
    kv_indices: Read = None
    indices: Read = None
    qo_indptr: Read = None
    visible: Read = None
    sink: Read = None
    format: int = 0
    latent_dim: int = 512
    sm_scale: float = 1.0
    max_q_len: int = 0
    flags: int = 0
    window: int = 0
    lengths: Read = None
    extra_data: Read = None
    extra_scale: Scale = None
    extra_rope: Read = None
    extra_format: int = 0
    extra_latent_dim: int = 0
    extra_indices: Read = None
    extra_lengths: Read = None


class Index(NamedTuple):
    """With `chosen` it is `select`, else `index_scores`."""

    q: Read
    weights: Read
    scores: Written
    chosen: Written
    counts: Written
    workspace: Written
    data: Read
    scale: Scale
    rope: Read
    format: int
    latent_dim: int
    block_table: Read = None
    seq_lens: Read = None
    kv_indptr: Read = None
    kv_indices: Read = None
    qo_indptr: Read = None
    visible: Read = None
    max_q_len: int = 0
    flags: int = 0


class Append(NamedTuple):
    kv: Read
    kv_rope: Read
    slots: Read
    data: Written
    block_scales: Written
    scale: Scale
    rope: Written
    format: int
    latent_dim: int
    flags: int = 0


class Dequantize(NamedTuple):
    data: Read
    scale: Scale
    rope: Read
    out: Written
    format: int
    latent_dim: int


class Gather(NamedTuple):
    data: Read
    scale: Scale
    rope: Read
    format: int
    latent_dim: int
    slots: Read
    out: Written
    flags: int = 0


class Describe(NamedTuple):
    data: Read
    scale: Scale
    rope: Read
    format: int
    latent_dim: int


class Fp8Scale(NamedTuple):
    kv: Read
    scale: Written
    format: int = 0


class Merge(NamedTuple):
    outs: Parts
    lses: Parts
    out: Written
    lse: Written


class PrepareWorkspace(NamedTuple):
    workspace: Written


OPERATIONS: dict[str, type[NamedTuple]] = {
    "decode": Decode,
    "append": Append,
    "dequantize": Dequantize,
    "gather": Gather,
    "index": Index,
    "fp8_scale": Fp8Scale,
    "merge": Merge,
    "workspace_prepare": PrepareWorkspace,
}
"""The functions that write to arrays."""

QUESTIONS: dict[str, type[NamedTuple]] = {
    "explain": Decode,
    "workspace_size": Decode,
    "index_workspace_size": Index,
    "cache_describe": Describe,
}

ROLES = {
    name: tuple(
        hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.__name__
        for hint in get_type_hints(arguments, include_extras=True).values()
    )
    for name, arguments in OPERATIONS.items()
}
"""For each argument of each operation: "read", "written", "scale", "parts", "int" or "float"."""

WRITTEN = {name: tuple(i for i, role in enumerate(roles) if role == "written") for name, roles in ROLES.items()}
