"""What the installed package and its shared library show to the outside."""

import collections
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import latentkv as lkv
from latentkv import _arguments, _native

LIBRARY = Path(_native.library_dir()) / "liblatentkv.so.0"

# Programs built against an earlier release rely on these. Add to them; never remove one.
EXPORTS = {
    "lkv_allocate",
    "lkv_append",
    "lkv_cache_describe",
    "lkv_decode",
    "lkv_dequantize",
    "lkv_describe_system",
    "lkv_explain",
    "lkv_format_count",
    "lkv_format_describe",
    "lkv_fp8_fnuz_scale",
    "lkv_fp8_scale",
    "lkv_gather",
    "lkv_index_scores",
    "lkv_index_workspace_size",
    "lkv_select",
    "lkv_set_graph_pool_query",
    "lkv_workspace_prepare",
    "lkv_free",
    "lkv_last_error",
    "lkv_merge",
    "lkv_set_threads",
    "lkv_synchronize",
    "lkv_threads",
    "lkv_version",
    "lkv_workspace_init",
    "lkv_workspace_size",
}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_library_exports_the_c_abi_alone():
    symbols = output_of("nm", "--dynamic", "--defined-only", LIBRARY)
    assert {line.split()[-1] for line in symbols.splitlines()} == EXPORTS


def test_the_soname_has_the_abis_number():
    assert re.findall(r"SONAME.*\[(.*)\]", output_of("readelf", "--dynamic", LIBRARY)) == ["liblatentkv.so.0"]


@pytest.mark.parametrize("name", [LIBRARY.name, "liblatentkv_binding.so"])
def test_no_library_is_tied_to_a_cuda_driver_a_pytorch_or_a_python(name):
    needs = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", LIBRARY.with_name(name)))
    assert "libc.so.6" in needs
    assert not [need for need in needs if re.search("cuda|hip|hsa|torch|c10|python", need)]
    symbols = output_of("nm", "--dynamic", "--undefined-only", "--demangle", LIBRARY.with_name(name))
    assert not re.findall(r" (?:_?Py|cuda|cu[A-Z]|hip[A-Z]|at::|c10::|torch::).*", symbols)


def test_a_copy_of_the_libraries_loads_its_own(tmp_path, monkeypatch):
    copy = shutil.copytree(LIBRARY.parent, tmp_path / "lib")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert f"=> {copy / LIBRARY.name} " in output_of("ldd", copy / "liblatentkv_binding.so")


def test_a_binding_with_other_arguments_is_refused(monkeypatch):
    fields = list(_arguments.Decode._fields)
    fields[0], fields[1] = fields[1], fields[0]
    monkeypatch.setitem(_arguments.OPERATIONS, "decode", collections.namedtuple("Decode", fields))
    with pytest.raises(ImportError, match=r"decode in .* takes \('q', 'q_rope'.* passes \('q_rope', 'q'"):
        _native._load.__wrapped__()


def test_importing_loads_no_framework():
    loaded = output_of(sys.executable, "-c", "import sys, latentkv; print(*sys.modules)").split()
    assert not {"torch", "numpy", "tvm_ffi", "jax", "cupy", "rich"} & set(loaded)


def test_runs_on_numpy_where_pytorch_is_missing():
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, latentkv as lkv
cache = lkv.Cache.empty(2, 4, "mxfp4")
lkv.append(cache, np.full((1, 576), 1.5, np.float32), np.array([5]))
out = lkv.sparse_decode(np.ones((1, 2, 576), np.float16), cache, np.array([[5]]), sm_scale=0.1,
                        workspace=lkv.Workspace(1 << 26))
print(type(cache.data).__name__, out.dtype, out.min(), out.max())
"""
    assert output_of(sys.executable, "-c", program).split() == ["ndarray", "float16", "1.5", "1.5"]


@pytest.mark.parametrize(
    ("page", "shape"),
    [("README.md", (1, 1, 16, 512)), ("docs/api.md", (2, 1, 16, 512)), ("docs/indexer.md", (1, 1, 16, 512))],
)
def test_the_documented_examples_run(page, shape):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["out"].shape == shape
    assert names["out"].isfinite().all()


def test_one_version():
    assert lkv.system_info()["version"] == lkv.__version__
    try:
        assert importlib.metadata.version("latentkv") == lkv.__version__
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the package runs from PYTHONPATH, with no metadata")


def test_threads():
    following_openmp = lkv.threads()
    try:
        lkv.set_threads(3)
        assert lkv.threads() == 3
        with pytest.raises(ValueError, match="threads is -1"):
            lkv.set_threads(-1)
    finally:
        lkv.set_threads(0)
    assert lkv.threads() == following_openmp
