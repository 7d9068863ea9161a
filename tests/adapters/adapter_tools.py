"""What the adapters' tests share."""

import math
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

from harness.graphs import capture

EXAMPLES = Path(__file__).parents[2] / "examples"


def graphed(device, work):
    """The result of `work()`. On a GPU it comes from a graph's replay, so work that waits for the device fails."""
    if device != "cuda":
        return work()
    graph, result = capture(work)
    graph.replay()
    return result


def from_plus_infinity(lse):
    """FlashMLA's and aiter's mark of an empty row, turned into the reference's."""
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf)


def run_example(name, *arguments, own_process=False):
    """An example that starts processes needs one of its own, for them to import it."""
    command = [str(EXAMPLES / name), *map(str, arguments)]
    if own_process:
        subprocess.run([sys.executable, *command], check=True)
        return
    with mock.patch.object(sys, "argv", command):
        runpy.run_path(command[0], run_name="__main__")
