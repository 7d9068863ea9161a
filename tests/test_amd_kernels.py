"""What only the AMD kernels have: their counted limits, their split fp16 query, and a whole card's blocks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cases import Case
from harness.checker import assert_same_bits
from harness.spec import EMULATED, Spec, backend_of

ROOT = Path(__file__).parents[1]
on_the_executor = pytest.mark.skipif(EMULATED != "hip", reason="needs LATENTKV_EMULATE=gfx950 or gfx942")


@pytest.fixture
def amd(device):
    if backend_of(device) != "hip":
        pytest.skip("needs an AMD GPU or the executor")
    return device


def counted(*options):
    """The rows of what benchmarks/amd_counts.py prints, by their headers."""
    build = Path(os.environ.get("LATENTKV_LIBRARY_DIR", ROOT)).resolve().parent
    if not (build / "src/hip/decode").is_dir():
        pytest.skip("needs LATENTKV_LIBRARY_DIR to be the lib/ of a build folder")
    command = ["-m", "benchmarks.amd_counts", build, "--target", os.environ["LATENTKV_EMULATE"], "--markdown", *options]
    text = subprocess.check_output([sys.executable, *command], cwd=ROOT, text=True)
    header, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|"))
    return {name: dict(zip(header[1:], map(float, counts), strict=True)) for name, *counts in rows}


@on_the_executor
def test_the_main_loop_keeps_within_its_counts():
    counts = counted("--rows", "16")
    assert len(counts) == 12
    for format, count in counts.items():
        assert (count["spills"], count["conflicts"]) == (0, 0), format
    if os.environ["LATENTKV_EMULATE"] == "gfx950":
        for format in ("bf16", "fp8", "mxfp4"):
            assert 8.5 < counts[format]["issue"] <= 24, format  # the matrix cores alone take 8.5
            assert counts[format]["covers us"] >= 1, format


@on_the_executor
def test_the_blocks_that_share_tokens_share_a_die():
    assert counted("--rows", "128", "--formats", "mxfp4")["mxfp4"]["reads"] == 1


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("heads", "q_len"), [(5, 1), (9, 1), (3, 7), (40, 2)])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_split_fp16_query_in_every_kind_of_team(amd, format, heads, q_len, batch_invariant):
    spec = Spec(format, (330, 3), q_type="fp16", heads=heads, q_len=q_len, inputs="peaked", sink=True)
    case = Case(spec.but(batch_invariant=batch_invariant), amd)
    assert "two bf16 terms" in case.explain().reason
    case.verify()


def test_a_batch_invariant_call_in_several_launches(amd):
    spec = Spec("fp8", (300, 0) + (1,) * 58 + (600,), heads=128, batch_invariant=True)
    wide_table = Case(spec.but(spare_entries=200), amd)
    assert wide_table.workspace_size() == 256 << 20
    assert_same_bits(wide_table.verify(), Case(spec, amd).verify())


@on_the_executor
def test_a_request_that_is_split_over_a_whole_card():
    program = """
from harness.cases import verify
from harness.spec import Spec
verify(Spec("mxfp4", (9000, 70), inputs="peaked"), "cpu")
verify(Spec("fp8", (2500, 0, 1), heads=48, q_len=3), "cpu")
"""
    units = {"gfx950": "256", "gfx942": "304"}[os.environ["LATENTKV_EMULATE"]]
    changes = {"LATENTKV_EXECUTOR_CUS": units, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | changes, check=True)
