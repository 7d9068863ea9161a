"""The cache, and the calls that write and read its rows."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from latentkv._arguments import NO_SATURATION, VALIDATE, Append, Dequantize, Describe, Fp8Scale, Gather
from latentkv._call import call, require_writable, run, split_pair
from latentkv._frameworks import Array, Device, default_framework, framework_of
from latentkv._pytorch import needs_operator

if TYPE_CHECKING:
    from latentkv._formats import Layout, Plane

_WIDTH_STEP = 32
_CACHE_INFO = struct.Struct("N2q3i")  # lkv_cache_info


class _Info(NamedTuple):
    pages: int
    page_size: int
    format: int
    latent_dim: int
    rope_dim: int


def check_size(name: str, value: int, least: int = 0, step: int = 1) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if size < least or size % step:
        multiple = f" and a multiple of {step}" if step > 1 else ""
        raise ValueError(f"{name} is {size}; it must be at least {least}{multiple}")
    return size


class Cache:
    """A paged cache in the caller's memory. Nothing is copied.

    Args:
        data: `[pages, page_size, row]`, or `[tokens, row]` for pages of one token. A KV-head axis of size 1 may follow
            the first or second axis.
        format: one of `FORMATS`. Without it, the dtype of `data` tells a plain format, `fp8`, `fp8_fnuz` or `mxfp4`.
        scale: for `fp8` and `fp8_fnuz`, a float or a one-element float32 array (default 1). Block scales, where `data`
            lacks them: `[slots or more, blocks or more]` or `[pages, page_size, blocks or more]`.
        rope: the rope part, where it is an array of its own.
        latent_dim: how many of a row's values are latent. By default it is the format's own, or else 512.
        saturate: whether `append` clips what is too large for a given `fp8` scale. Otherwise, and where no scale is
            given, a row that the scale would clip or flush is refused, or on a GPU is written as NaN.
    """

    __slots__ = ("_arrays", "_described", "_history", "_numbers", "_saturates")

    def __init__(
        self,
        data: Array,
        format: str | None = None,
        scale: Array | float | None = None,
        rope: Array | None = None,
        latent_dim: int | None = None,
        *,
        saturate: bool = True,
    ) -> None:
        from latentkv._formats import format_code, widths_of

        self._arrays = (data, scale, rope)
        self._numbers = (0 if format is None else format_code(format), widths_of(format or "bf16", latent_dim)[0])
        self._saturates = saturate
        self._history: Array | None = None  # see `run`
        self._described = None if needs_operator((data,)) else self._describe()

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        format: str,
        device: object = "cpu",
        latent_dim: int | None = None,
        rope_dim: int | None = None,
        scale: Array | float | None = None,
    ) -> "Cache":
        """An uninitialized cache, in PyTorch's memory where it is installed. `scale` is for fp8, which needs it."""
        from latentkv._formats import widths_of

        latent_dim, rope_dim = widths_of(format, latent_dim, rope_dim)
        layout = _checked_layout(format, latent_dim, rope_dim, scale)
        if layout.has_tensor_scale and scale is None:
            raise ValueError(
                f"scale is missing; an empty {format} cache needs one, such as the largest magnitude that it "
                "will hold over 448, or 240 in fp8_fnuz. The formats with block scales need none"
            )
        place = Device.parse(device)
        framework = default_framework(place)
        slots = (check_size("pages", pages), check_size("page_size", page_size, 1))
        return _allocate(
            lambda plane: framework.empty((*slots, plane.width), plane.dtype, place), format, layout, latent_dim, scale
        )

    @property
    def data(self) -> Array:
        return self._arrays[0]

    @property
    def scale(self) -> Array:
        return self._arrays[1]

    @property
    def rope(self) -> Array:
        return self._arrays[2]

    @property
    def format(self) -> str:
        from latentkv._formats import FORMATS

        return FORMATS[(self._numbers[0] or self._info().format) - 1]

    @property
    def latent_dim(self) -> int:
        return self._numbers[1]

    @property
    def rope_dim(self) -> int:
        return self._info().rope_dim

    @property
    def pages(self) -> int:
        return self._info().pages

    @property
    def page_size(self) -> int:
        return self._info().page_size

    def __repr__(self) -> str:
        return f"<Cache {self.format}: {self.pages} pages of {self.page_size} x ({self.latent_dim} + {self.rope_dim})>"

    def _info(self) -> _Info:
        return self._described or self._describe()

    def _describe(self) -> _Info:
        return _Info(*_CACHE_INFO.unpack_from(call("cache_describe", Describe(*self._arrays, *self._numbers)))[1:])


def not_a_cache(value: object, name: str = "cache") -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}; it must be a latentkv.Cache, which wraps an array")


def _checked_layout(format: str, latent_dim: int, rope_dim: int, scale: Array | float | None) -> "Layout":
    from latentkv._formats import layout_of

    widths = (
        check_size("latent_dim", latent_dim, _WIDTH_STEP, _WIDTH_STEP),
        check_size("rope_dim", rope_dim, 0, _WIDTH_STEP),
    )
    layout = layout_of(format, *widths)
    if scale is not None and not layout.has_tensor_scale:
        raise ValueError(f"scale is given, but the format is {format}; only fp8 and fp8_fnuz take one")
    return layout


def _allocate(
    rows: Callable[["Plane"], Array], format: str, layout: "Layout", latent_dim: int, scale: Array | float | None
) -> Cache:
    """A cache of contiguous arrays, which `rows` makes."""
    scale = scale if layout.block_scales is None else rows(layout.block_scales)
    rope = None if layout.rope is None else rows(layout.rope)
    return Cache(rows(layout.data), format, scale, rope, operator.index(latent_dim))


def quantize(kv: Array, format: str, scale: Array | float | None = None, *, latent_dim: int | None = None) -> Cache:
    """A new cache of the rows of `kv`, `[pages, page_size, R + P]` or `[tokens, R + P]`, in its framework.

    Without `scale`, fp8's is found on the device, and leaves room for later rows. It never clips or flushes one: a row
    that it doesn't fit is refused, or on a GPU is written as NaN.
    """
    from latentkv._formats import format_code, widths_of

    framework = framework_of("kv", kv)
    latent_dim = check_size("latent_dim", widths_of(format, latent_dim)[0], _WIDTH_STEP, _WIDTH_STEP)
    if not 2 <= kv.ndim <= 4 or kv.shape[-1] < latent_dim or kv.shape[-1] % _WIDTH_STEP:
        raise ValueError(
            f"kv has shape {list(kv.shape)}; it must be [pages, page_size, width] or [tokens, width], with a width "
            f"that is a multiple of {_WIDTH_STEP} and at least latent_dim, {latent_dim}"
        )
    if 0 in kv.shape[1:-1] or (kv.ndim == 4 and 1 not in kv.shape[1:3]):
        raise ValueError(f"kv has shape {list(kv.shape)}; its pages must hold 1 token or more, of one KV head")
    layout = _checked_layout(format, latent_dim, kv.shape[-1] - latent_dim, scale)
    scale_is_ours = layout.has_tensor_scale and scale is None
    if scale_is_ours:
        scale = framework.empty_beside(kv, (1,), "float32")
        run("fp8_scale", Fp8Scale(kv, scale, format_code(format)))

    def rows(plane: "Plane") -> Array:
        return framework.empty_beside(kv, (*kv.shape[:-1], plane.width), plane.dtype)

    cache = _allocate(rows, format, layout, latent_dim, scale)
    cache._saturates = not scale_is_ours
    _write(cache, kv, None, None, validate=False)
    return cache


def dequantize(cache: Cache) -> Array:
    """The values of every slot, as float32 `[pages, page_size, R + P]` in the cache's framework."""
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    shape = (cache.pages, cache.page_size, cache.latent_dim + cache.rope_dim)
    out = framework_of("cache.data", cache.data).empty_beside(cache.data, shape, "float32")
    run("dequantize", Dequantize(*cache._arrays, out, *cache._numbers), cache._history)
    return out


def gather(cache: Cache, slots: Array, out: Array | None = None, *, validate: bool = False) -> Array:
    """The values of some slots, as `[len(slots), R + P]`: bfloat16 in the cache's framework, unless `out` is given.

    `out` is bfloat16, float16 or float32. A negative slot gives zeros. One past the end raises on the CPU. On a GPU it
    gives NaN, or with `validate` waits and raises as the CPU does.
    """
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    if out is None:
        framework_of("slots", slots)
        shape = (*slots.shape[:1], cache.latent_dim + cache.rope_dim)
        out = framework_of("cache.data", cache.data).empty_beside(cache.data, shape, "bfloat16")
    require_writable("out", out)
    run("gather", Gather(*cache._arrays, *cache._numbers, slots, out, VALIDATE if validate else 0), cache._history)
    return out


def append(cache: Cache, kv: Array | Sequence[Array], slots: Array, validate: bool = False) -> None:
    """Quantizes the rows of `kv`, whole or as (latent, rope), and writes row i to `slots[i]`.

    A slot is `page * page_size + offset`. Negative slots are skipped. One past the end raises on the CPU, before
    anything is written. A GPU skips it, or with `validate` waits and raises as the CPU does.
    """
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    if slots is None:
        raise TypeError("slots is None; it must be an array with a slot for each row of kv")
    for name, array in zip(("cache.data", "cache.rope", "cache.scale"), _written_arrays(cache), strict=True):
        require_writable(name, array)
    _write(cache, *split_pair("kv", kv), slots, validate)


def _written_arrays(cache: Cache) -> tuple[Array, Array | None, Array | None]:
    """Its data, rope and block scales. fp8's one scale is only read."""
    data, scale, rope = cache._arrays
    dtype = getattr(scale, "dtype", None)
    return data, rope, scale if dtype is not None and dtype.itemsize == 1 else None


def _write(cache: Cache, kv: Array, kv_rope: Array | None, slots: Array | None, validate: bool) -> None:
    data, rope, block_scales = _written_arrays(cache)
    scale = cache.scale if block_scales is None else None
    flags = (VALIDATE if validate else 0) | (0 if cache._saturates else NO_SATURATION)
    arguments = Append(kv, kv_rope, slots, data, block_scales, scale, rope, *cache._numbers, flags)
    if (history := run("append", arguments, cache._history)) is not None:
        cache._history = history
