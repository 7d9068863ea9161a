"""One suite for every device. As in PyTorch, "cuda" is the GPU of either vendor.

pytest -k cuda          only the GPU's tests
pytest -m small         few tokens: for the sanitizers, and for LATENTKV_EMULATE=1, gfx950 or gfx942
pytest -m extended      other widths, mixed formats, sparse attention, sinks and batch invariance
pytest -m heavy         load, and ten times the usual size; left out unless asked for
pytest --one-in=5       every fifth of the selected tests: another fifth at each commit, or the one that --turn names

LATENTKV_CPU_ISA or LATENTKV_CUDA_KERNEL, where set, holds for the whole run.
"""

import os

import pytest
import torch

import latentkv as lkv
from harness.bounds import bounded
from harness.spec import EMULATED, GPU, skip_what_nvidia_lacks
from latentkv import _arguments, _native

pytest_plugins = ["harness.sampling"]

MARKERS = {
    "every_kernel": "runs on each instruction set of the CPU, and on each CUDA kernel that can be forced",
    "small": "few tokens, for the emulator and the sanitizers",
    "extended": "other widths, mixed formats, sparse attention, sinks and batch invariance",
    "heavy": "load, and ten times the usual size; runs only when -m names it",
}
CUDA_KERNELS = ("wide", "cluster", "narrow", "portable", "general")
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class FailuresAtOnce:
    """Prints each failure's message as it happens, since a run that hangs or is cut short never gets to its summary."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            terminal.write(f"\nFAILED {report.nodeid}: {message[:1200]}\n", flush=True)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if EMULATED == "hip":
        for name in _arguments.OPERATIONS:
            setattr(_native, name, bounded(getattr(_native, name)))
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // int(workers))))


def pytest_collection_modifyitems(config, items):
    heavy_too = "heavy" in config.getoption("markexpr")
    kept = [item for item in items if heavy_too or not item.get_closest_marker("heavy")]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def devices_for(test):
    """Pairs of a device and the environment that picks its kernel."""
    cpus, gpus = [pytest.param(("cpu", {}), id="cpu")], [pytest.param(("cuda", {}), id="cuda", marks=NEEDS_CUDA)]
    if not test.get_closest_marker("every_kernel"):
        return cpus + gpus
    if not EMULATED and "LATENTKV_CPU_ISA" not in os.environ:
        sets = lkv.system_info()["cpu"]["available"]
        cpus = [pytest.param(("cpu", {"LATENTKV_CPU_ISA": name}), id=f"cpu_{name}") for name in sets]
    if "LATENTKV_CUDA_KERNEL" not in os.environ:
        for name in CUDA_KERNELS if GPU == "cuda" and torch.cuda.is_available() else ():
            forced = ("cuda", {"LATENTKV_CUDA_KERNEL": name})
            gpus.append(pytest.param(forced, id=f"cuda_{name}", marks=pytest.mark.extended))
        # The emulator has so few SMs that its default choice reaches the wide kernels.
        for name in CUDA_KERNELS[1:] if EMULATED == "cuda" else ():
            forced = ("cpu", {"LATENTKV_CUDA_KERNEL": name})
            cpus.append(pytest.param(forced, id=f"cpu_{name}", marks=pytest.mark.extended))
    return cpus + gpus


def pytest_generate_tests(metafunc):
    parametrized = str([mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")])
    if "device" in metafunc.fixturenames and "device" not in parametrized:
        metafunc.parametrize("device", devices_for(metafunc.definition), indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    name, environment = request.param
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    skip_what_nvidia_lacks(name, request.node.callspec.params.get("format"))
    return name


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_CUDA)])
def cuda(request):
    skip_what_nvidia_lacks(request.param, request.node.callspec.params.get("format"))
    return request.param
