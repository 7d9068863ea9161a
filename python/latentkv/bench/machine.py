"""Where and on what a run was made."""

import datetime
import platform
import re
from pathlib import Path

import torch

import latentkv as lkv
from latentkv.bench import probe
from latentkv.bench.clock import Clock
from latentkv.bench.report import Report


def _card_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    return model[1] if model else platform.machine()


def new_report(clock: Clock) -> Report:
    on_cpu = clock.device.type == "cpu"
    return Report(
        device=clock.kind,
        card=_card_name(clock.device),
        commit=lkv.system_info()["commit"],
        date=datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d"),
        versions={"latentkv": lkv.__version__, "torch": str(torch.__version__)},
        cold_mib=clock.cold_bytes >> 20,
        method=clock.method,
        threads=lkv.threads() if on_cpu else None,
        peak_gflops=probe.peak_gflops(lkv.threads()) if on_cpu else {},
    )
