"""The adapters' imports and small examples."""

import subprocess
import sys

import pytest

from adapter_tools import run_example

ADAPTERS = [
    *(f"compat.{name}" for name in ("contest", "aiter", "aiter.ops.attention", "deep_gemm", "flash_mla", "flashinfer")),
    *(f"integrations.{name}" for name in ("context_parallel", "sglang", "transformers", "vllm")),
]


def test_importing_an_adapter_loads_no_framework():
    program = f"import sys, {', '.join(f'latentkv.{name}' for name in ADAPTERS)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert not {"torch", "sglang", "transformers", "vllm"} & set(loaded)


@pytest.mark.parametrize("name", ["contest", "aiter", "flash_mla", "flashinfer"])
def test_example(name, capsys):
    run_example(f"compat/from_{name}.py")
    assert "matches" in capsys.readouterr().out
