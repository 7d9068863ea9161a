"""Cache bytes and attention in float64, sharing no code with the library."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from latentkv._formats import FIXED_WIDTH_FORMATS
from latentkv.verify.arrays import host_bytes, host_values

Floats = NDArray[np.float64]

_BYTES = np.arange(256, dtype=np.uint8)
_E4M3 = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
_E4M3_FNUZ = _BYTES.view(ml_dtypes.float8_e4m3fnuz).astype(np.float64)
_E8M0 = np.where(_BYTES == 255, np.nan, np.exp2(np.arange(256) - 127.0))
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E2M1_PAIRS = np.stack([_E2M1[_BYTES & 15], _E2M1[_BYTES >> 4]], axis=-1)


def _plain(raw: NDArray[np.uint8], dtype: Any) -> Floats:
    return np.asarray(np.ascontiguousarray(raw).view(dtype), dtype=np.float64)


def _e2m1(pairs: NDArray[np.uint8], scales: Floats) -> Floats:
    values = _E2M1_PAIRS[pairs].reshape(len(pairs), -1)
    return np.asarray(values * scales.repeat(values.shape[1] // scales.shape[1], axis=1))


def _split_pages(cache: Any, code_bytes: int) -> list[NDArray[np.uint8]]:
    """Each slot's codes and scales, where a page has all its codes first."""
    parts = np.split(host_bytes(cache.data).reshape(cache.pages, -1), [cache.page_size * code_bytes], axis=1)
    return [part.reshape(cache.pages * cache.page_size, -1) for part in parts]


def _fixed_width_rows(cache: Any, data: NDArray[np.uint8]) -> Floats:
    if cache.format == "fp8_ds_v4":
        codes, scales = _split_pages(cache, 576)
        head = _E4M3[codes[:, :448]] * _E8M0[scales[:, :7]].repeat(64, 1)
        return np.hstack([head, _plain(codes[:, 448:], ml_dtypes.bfloat16)])
    if cache.format == "fp8_ds_v41":
        return np.asarray(_E4M3[data[:, :512]] * _E8M0[data[:, 512:]].repeat(32, 1))
    if cache.format == "nvfp4_ds_v41":
        return _e2m1(data[:, :256], _E4M3[data[:, 256:]])
    if cache.format == "nvfp4_ds_mla":
        places = [320 + 8 * (block % 4) + block // 4 for block in range(32)]
        return np.hstack([_e2m1(data[:, :256], _E4M3[data[:, places]]), _E4M3[data[:, 256:320]]])
    if cache.format == "fp8_index":
        codes, scales = _split_pages(cache, 128)
        return np.asarray(_E4M3[codes] * _plain(scales, np.float32))
    codes, scales = _split_pages(cache, 64)
    return _e2m1(codes, _E8M0[scales])


def cache_rows(cache: Any, latent_dim: int) -> Floats:
    """[slots, R + P], read from the bytes of a cache that `quantize` made."""

    def rows_of(tensor: Any) -> NDArray[np.uint8]:
        raw = host_bytes(tensor)
        return raw.reshape(-1, raw.shape[-1])

    data = rows_of(cache.data)
    if cache.format in FIXED_WIDTH_FORMATS:
        return _fixed_width_rows(cache, data)
    if cache.format in ("fp8", "fp8_fnuz"):
        scale = cache.scale if isinstance(cache.scale, float) else host_values(cache.scale).item()
        return np.asarray((_E4M3 if cache.format == "fp8" else _E4M3_FNUZ)[data] * scale)
    if cache.format == "fp8_ds_mla":
        codes, scales, rope = np.split(data, [latent_dim, latent_dim + latent_dim // 32], axis=1)
        return np.hstack([_E4M3[codes] * _plain(scales, np.float32).repeat(128, 1), _plain(rope, ml_dtypes.bfloat16)])
    if cache.format.startswith("mxfp4"):
        values = _e2m1(data, _E8M0[rows_of(cache.scale)])
        return values if cache.rope is None else np.hstack([values, _plain(rows_of(cache.rope), ml_dtypes.bfloat16)])
    return _plain(data, {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}[cache.format])


def attend(q: Floats, rows: Floats, latent_dim: int, sm_scale: float, sink: Floats | None) -> tuple[Floats, Floats]:
    """The output and the log-sum-exp of one query token, q [heads, R + P], over `rows`."""
    scores = q @ rows.T * sm_scale
    lse = np.logaddexp.reduce(scores, axis=1, initial=-np.inf)
    if sink is not None:
        lse = np.logaddexp(lse, sink)
    return np.exp(scores - lse[:, None]) @ rows[:, :latent_dim], lse
