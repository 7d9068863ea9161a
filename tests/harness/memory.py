"""Tensors inside buffers whose every other byte is NaN: 0xFF, or 0x80 in e4m3fnuz."""

import math

import numpy as np
import torch

import latentkv as lkv
from harness import engine_formats, formats
from harness.spec import FIXED_WIDTHS, FP8_TYPES, INDEX_FORMATS, MIXED_FORMATS, backend_of

POISON = 0xFF
GUARD_BYTES = 1 << 17  # more than a tile of 64 output rows
COUNTER_BYTES = 1 << 16  # at the start of a CUDA workspace


def poisoned(size, device):
    return torch.full((size,), POISON, dtype=torch.uint8, device=device)


class Guarded:
    """A poisoned tensor [..., heads, width] between guard bytes. Without `width`, heads is the last axis."""

    def __init__(self, shape, width, dtype, device, layout="packed"):
        sizes = list(shape) if width is None else [*shape, width]
        stored = [*sizes[:-1], sizes[-1] + (48 if layout == "wide" else 0)]
        order = list(range(len(sizes)))
        if layout == "head_major" and width:
            order.insert(0, order.pop(-2))
        strides = [0] * len(sizes)
        for place, axis in enumerate(order):
            strides[axis] = math.prod(max(stored[later], 1) for later in order[place + 1 :])
        self.buffer = poisoned(math.prod(stored) * dtype.itemsize + 2 * GUARD_BYTES, device)
        self.tensor = self.buffer.view(dtype).as_strided(sizes, strides, GUARD_BYTES // dtype.itemsize)

    def poison(self):
        self.buffer.fill_(POISON)

    def stray_writes(self):
        """Byte offsets, from the tensor's start, of changes outside it."""
        copy = self.buffer.clone()
        words = copy.view({2: torch.int16, 4: torch.int32}[self.tensor.element_size()])
        words.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()).fill_(-1)
        return ((copy != POISON).nonzero().flatten().cpu() - GUARD_BYTES).tolist()


class Pool:
    """A paged cache, laid out as a Spec says. `planes` are uint8 views [pages, page_size, bytes]."""

    def __init__(self, spec, pages, device, scale=1.0):
        self.spec, self.pages, self.device = spec, pages, device
        self.scale = float(np.float32(scale)) if spec.format in FP8_TYPES else 1.0
        self.buffers, self.planes = {}, {}
        self._allocate({name: plane.shape[1] for name, plane in self.encode(torch.zeros(0, spec.width)).items()})
        self.poison()
        self.cache = lkv.Cache(format=spec.format, latent_dim=spec.latent_dim, **self.tensors())

    def _allocate(self, sizes):
        for name, size in sizes.items():
            self._allocate_plane(name, size)

    def _allocate_plane(self, name, size):
        spec, is_scale = self.spec, name == "scale"
        row = size + (spec.scale_gap if is_scale else spec.row_gap)
        scale_page_gap = 5 if spec.paged_scales and spec.page_gap else 0
        page = row * spec.page_size + (scale_page_gap if is_scale else spec.page_gap)
        offset = spec.scale_offset if is_scale else 0
        self.buffers[name] = torch.empty(offset + self.pages * page, dtype=torch.uint8, device=self.device)
        self.planes[name] = self.buffers[name].as_strided((self.pages, spec.page_size, size), (page, row, 1), offset)

    def tensors(self):
        """The planes with the shapes and dtypes that `lkv.Cache` takes."""
        spec, tensors = self.spec, {}
        dtype = formats.DTYPES.get(spec.format, torch.uint8 if spec.format == "fp8_ds_mla" else torch.float4_e2m1fn_x2)
        dtype = torch.uint8 if spec.raw_bytes and dtype.itemsize == 1 else dtype
        for name in self.planes.keys() - {"scale"}:
            stored = torch.bfloat16 if name == "rope" and spec.format in MIXED_FORMATS else dtype
            plane = self.planes[name]
            plane = plane.view(stored) if plane.shape[-1] else plane.new_empty(plane.shape, dtype=stored)
            tensors[name] = {2: plane[:, 0], 3: plane, 4: plane[:, :, None]}[spec.cache_axes]
        if "scale" in self.planes:
            plane = self.planes["scale"]
            row = plane.stride(1)
            scales = plane.as_strided((self.pages, spec.page_size, row), plane.stride(), spec.scale_offset)
            scales = scales if spec.paged_scales else scales.view(self.pages * spec.page_size, row)
            tensors["scale"] = scales if spec.raw_bytes else scales.view(torch.float8_e8m0fnu)
        elif spec.format in FP8_TYPES:
            tensors["scale"] = torch.tensor([self.scale], device=self.device) if spec.scale_tensors else self.scale
        return tensors

    def poison(self):
        for name, buffer in self.buffers.items():
            buffer[self.spec.first_page * self.planes[name].stride(0) :] = formats.nan_byte(self.spec.format)

    def encode(self, rows):
        spec = self.spec
        if spec.format in engine_formats.BLOCKS:
            planes = engine_formats.encode(rows, spec.format)
        else:
            planes = formats.encode(rows, spec.format, spec.latent_dim, self.scale, spec.power_of_two_scales)
        if spec.separate_rope and "rope" not in planes:
            size = planes["data"].shape[1]
            cut = size - 2 * spec.rope_dim if spec.format == "fp8_ds_mla" else size * spec.latent_dim // spec.width
            planes["data"], planes["rope"] = planes["data"][:, :cut], planes["data"][:, cut:]
        return planes

    def write(self, slots, planes):
        for name, plane in self.planes.items():
            plane[slots // self.spec.page_size, slots % self.spec.page_size] = planes[name]

    def bytes_at(self, slots):
        size = self.spec.page_size
        return {name: plane[slots // size, slots % size] for name, plane in self.planes.items()}

    def values_at(self, slots):
        return self.unscaled_at(slots) * self.scale

    def unscaled_at(self, slots):
        """Without fp8's scale, since its product with a code doesn't fit a float32."""
        if self.spec.format in engine_formats.BLOCKS:
            return engine_formats.decode(self.bytes_at(slots), self.spec.format)
        return formats.decode(self.bytes_at(slots), self.spec.format, self.spec.latent_dim)

    def snapshot(self):
        return torch.cat(list(self.buffers.values()))


class OneTensorPool(Pool):
    """For a format whose pages hold both codes and scales: row by row, or all the codes first."""

    def _allocate(self, sizes):
        spec, codes, both = self.spec, sizes["data"], sum(sizes.values())
        is_split = spec.split_pages or spec.format in ("fp8_ds_v4", *INDEX_FORMATS)
        row = both + (0 if is_split else spec.row_gap)
        page = row * spec.page_size + spec.page_gap
        buffer = self.buffers["data"] = torch.empty(self.pages * page, dtype=torch.uint8, device=self.device)
        self.whole = buffer.as_strided((self.pages, spec.page_size, both), (page, row, 1))
        for name, offset in (("data", 0), ("scale", codes * (spec.page_size if is_split else 1))):
            strides = (page, sizes[name] if is_split else row, 1)
            self.planes[name] = buffer.as_strided((self.pages, spec.page_size, sizes[name]), strides, offset)

    def tensors(self):
        if self.spec.split_pages:
            return dict(self.planes)
        return {"data": {2: self.whole[:, 0], 3: self.whole, 4: self.whole[:, :, None]}[self.spec.cache_axes]}


def make_pool(spec, *arguments, **options):
    return (OneTensorPool if spec.format in FIXED_WIDTHS else Pool)(spec, *arguments, **options)


def filled_workspace(size, device, byte=POISON):
    """A workspace of exactly `size` bytes that holds `byte` wherever it may hold anything."""
    workspace = lkv.Workspace(size, device)
    workspace.data[COUNTER_BYTES if backend_of(device) == "cuda" else 0 :] = byte
    return workspace
