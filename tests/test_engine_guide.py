"""The program in docs/engine-guide.md, which captures a CUDA graph where there is a GPU."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch

import latentkv as lkv

GUIDE = (Path(__file__).parents[1] / "docs/engine-guide.md").read_text(encoding="utf-8")


def test_the_last_step_appends_its_rows_and_attends_over_them():
    names = {}
    torch.manual_seed(0)
    exec("".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)), names)
    engine = SimpleNamespace(**names)
    assert engine.lengths == [105, 67, 0, 0]
    assert sum(cache.data.nbytes for cache in engine.caches) <= engine.CACHE_BYTES
    for cache, q, kv, out in zip(engine.caches, engine.q, engine.kv, engine.out, strict=True):
        for request, length in enumerate(engine.lengths[:2]):
            rows = lkv.dequantize(cache)[engine.tables[request]].flatten(0, 1)[:length].double()
            assert (rows[-1] - kv[request]).norm() < 2**-4 * rows[-1].norm()  # e4m3 keeps four bits
            expected = (0.1352 * q[request].double() @ rows.T).softmax(-1) @ rows[:, :512]
            assert (out[request] - expected).norm() < 4e-3 * expected.norm()
        assert not out[2:].any()


def test_the_table_of_formats_has_their_sizes():
    rows = re.findall(r"^\| (`.+?`) \| (\d+) \|", GUIDE, re.MULTILINE)
    sizes = {format: int(size) for formats, size in rows for format in re.findall(r"`(\w+)`", formats)}
    assert {"bf16", "fp8", "mxfp4"} <= sizes.keys()
    for format, size in sizes.items():
        cache = lkv.quantize(torch.ones(64, 576), format)
        parts = (cache.data, cache.scale, cache.rope)
        assert sum(getattr(part, "nbytes", 0) for part in parts) // 64 == size, format
