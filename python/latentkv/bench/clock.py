"""Times calls whose data is out of the processor's caches."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

_SAMPLES = 7
_CALLS_A_GRAPH = 8  # at least
_MOST_COPIES = 2048
_EAGER_CALLS = 200  # few enough for the driver to queue without waiting for the GPU


@dataclass(frozen=True)
class Clock:
    device: torch.device
    cold_bytes: int  # how much is read between two reads of the same data
    seconds: float  # the least time spent on one figure, on a CPU

    def copies(self, nbytes: int) -> int:
        """How many distinct copies of `nbytes` to take in turn."""
        return min(max(2, math.ceil(self.cold_bytes / max(nbytes, 1))), _MOST_COPIES)

    def time_us(self, calls: Sequence[Call], give_up_us: float = math.inf) -> float:
        """The median time of one call, cycling through `calls`. A CPU stops early on a time past `give_up_us`."""
        return self._time_graph(calls) if self.device.type == "cuda" else self._time_each(calls, give_up_us)

    def host_us(self, call: Call) -> float:
        """The median time for which a call holds its caller, with no wait for the device."""
        samples = []
        for _ in range(_SAMPLES):
            self._synchronize()
            start = time.perf_counter()
            for _ in range(_EAGER_CALLS):
                call()
            samples.append((time.perf_counter() - start) * 1e6 / _EAGER_CALLS)
        self._synchronize()
        return statistics.median(samples)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _time_each(self, calls: Sequence[Call], give_up_us: float) -> float:
        calls[-1]()
        samples: list[float] = []
        deadline = time.perf_counter() + self.seconds
        for call in itertools.cycle(calls):
            start = time.perf_counter()
            call()
            end = time.perf_counter()
            samples.append((end - start) * 1e6)
            hopeless = len(samples) == 2 and min(samples) > give_up_us
            if hopeless or (len(samples) >= _SAMPLES and end >= deadline):
                break
        return statistics.median(samples)

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def _capture(self, calls: Sequence[Call], repeats: int) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which would hand all cached memory back to the driver for every graph.
        graph = torch.cuda.CUDAGraph()
        self._synchronize()
        with torch.cuda.stream(self._capture_stream):
            for call in calls:
                call()
            self._synchronize()
            graph.capture_begin()
            try:
                for call in list(calls) * repeats:
                    call()
            finally:
                graph.capture_end()
        return graph

    def _time_graph(self, calls: Sequence[Call]) -> float:
        repeats = math.ceil(_CALLS_A_GRAPH / len(calls))
        graph = self._capture(calls, repeats)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        samples = []
        for _ in range(_SAMPLES):
            graph.replay()  # the GPU works on this one while the host launches the one that counts
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / (len(calls) * repeats))
        return float(statistics.median(samples))
