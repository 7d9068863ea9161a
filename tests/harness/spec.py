"""A decode call, described by plain values so that a failure can print it."""

import dataclasses
import os

import pytest
import torch

# The back end that LATENTKV_EMULATE sends the CPU's calls to, and the one behind PyTorch's "cuda".
EMULATED = {"1": "cuda", "gfx942": "hip", "gfx950": "hip"}.get(os.environ.get("LATENTKV_EMULATE", ""))
GPU = "cuda" if torch.version.hip is None else "hip"

BASIC_FORMATS = ("bf16", "fp16", "fp8", "mxfp4")
MIXED_FORMATS = ("mxfp4_rope16", "fp8_ds_mla")
FP8_TYPES = ("fp8", "fp8_fnuz")  # of a query, and the formats that have one scale
FORMATS = (*BASIC_FORMATS, *(pytest.param(name, marks=pytest.mark.extended) for name in (*MIXED_FORMATS, "fp8_fnuz")))
# Those that an engine defines for a model, with their widths where those are fixed.
FIXED_WIDTHS = dict.fromkeys(("fp8_ds_v4", "fp8_ds_v41", "nvfp4_ds_v41"), (512, 0)) | {"nvfp4_ds_mla": (512, 64)}
ENGINE_FORMATS = (*FIXED_WIDTHS, "mxfp4_block16")
INDEX_FORMATS = ("fp8_index", "mxfp4_index")
FIXED_WIDTHS |= dict.fromkeys(INDEX_FORMATS, (128, 0))
every_format = pytest.mark.parametrize("format", FORMATS)
one_format_of_each_size = pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
narrow_and_wide = pytest.mark.parametrize("heads", [16, 64])
needs_the_cpu = pytest.mark.skipif(EMULATED is not None, reason="the CPU's calls go to a GPU's back end")


def backend_of(device):
    return GPU if device == "cuda" else EMULATED or "cpu"


def runs_gpu_code(device):
    return backend_of(device) != "cpu"


def skip_what_nvidia_lacks(device, *types):
    if "fp8_fnuz" in types and backend_of(device) == "cuda":
        pytest.skip("fp8_fnuz is for the CPU and AMD")


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    format: str = "bf16"
    lengths: tuple = (70, 5, 131)
    latent_dim: int = 512
    rope_dim: int = 64
    inputs: str = "flat"  # a name in inputs.SHAPERS
    exponent: int = 0  # the cache is 2^exponent times as large, and the query as much smaller
    sm_scale: float = 0.1352
    seed: int = 0

    heads: int = 16
    q_len: int | tuple = 1  # a tuple goes through qo_indptr
    padding: int = 0  # query tokens after qo_indptr's last request
    max_q_len: int | None = None
    q_type: str | None = None  # by default, a plain cache's type, else bf16
    q_layout: str = "packed"  # or flat (no batch axis), pair, sliced_pair, wide, head_major
    out_layout: str = "packed"  # or wide, head_major
    mask: str = "causal"  # or none, visible
    window: int | None = None  # what lies before it is poisoned, and its table entries are garbage
    sink: bool = False
    batch_invariant: bool = False

    addressing: str = "table"  # or indptr, indices
    index_bits: int = 32
    seq_lens: bool = True  # without, the lengths must fill their pages
    spare_entries: int = 2  # of each request's part of the table
    shared_pages: int = 0  # how many of their first pages all requests share
    first_page: int = 0  # the pages before it are never touched
    placement: int = 0  # seeds where pages lie

    page_size: int = 64
    page_gap: int = 0  # bytes between pages
    row_gap: int = 0  # bytes between rows
    cache_axes: int = 3  # 2: [tokens, row]; 4: with a KV-head axis
    separate_rope: bool = False
    raw_bytes: bool = False  # fp8 and MXFP4 tensors are uint8
    scale_gap: int = 0  # bytes after a slot's MXFP4 scales
    scale_offset: int = 0  # of the first MXFP4 scale from an aligned address
    paged_scales: bool = False  # [pages, page_size, n], not [slots, n]
    split_pages: bool = False  # a V4.1 page has its scales after all its codes
    power_of_two_scales: bool = False  # of fp8_ds_mla
    scale_tensors: bool = False  # fp8 scales are tensors, not floats

    def __post_init__(self):
        for name, width in zip(("latent_dim", "rope_dim"), FIXED_WIDTHS.get(self.format, ()), strict=False):
            object.__setattr__(self, name, width)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def width(self):
        return self.latent_dim + self.rope_dim

    @property
    def ragged(self):
        return isinstance(self.q_len, tuple)

    @property
    def q_lens(self):
        return self.q_len if self.ragged else (self.q_len,) * len(self.lengths)

    @property
    def query_type(self):
        return self.q_type or (self.format if self.format in ("fp16", "fp32") else "bf16")

    @property
    def out_type(self):
        return "bf16" if self.query_type in FP8_TYPES else self.query_type

    def skip_unless_valid_on(self, device):
        if "fp32" in (self.format, self.query_type) and runs_gpu_code(device):
            pytest.skip("fp32 is for the CPU")
        skip_what_nvidia_lacks(device, self.format, self.query_type)

    def __repr__(self):
        def brief(value):
            long = isinstance(value, tuple) and len(value) > 16
            return f"{value[:8]} and {len(value) - 8} more" if long else repr(value)

        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default or f.name == "format"]
        return f"Spec({', '.join(f'{name}={brief(getattr(self, name))}' for name in changed)})"


def named(table):
    """Parametrizes a test's `changes` by a dict from test id to Spec fields."""
    return pytest.mark.parametrize("changes", table.values(), ids=table)
