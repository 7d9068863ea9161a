"""Times calls whose data is out of the processor's caches."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from latentkv.bench.report import AFTER_A_KERNEL, SINGLE_CALLS

Call = Callable[[], object]

_SAMPLES = 7
_CALLS_A_GRAPH = 8  # at least
_MOST_SAMPLING_SECONDS = 0.5  # on a GPU
_MOST_COPIES = 2048
_EAGER_CALLS = 200  # few enough for the driver to queue without waiting for the GPU
_REST_SECONDS = 0.1  # so that a figure doesn't inherit the power throttling of the one before
# For a while after gigabytes have gone back to the driver, calls are up to 14% slower.
_LARGE_FREE_BYTES = 1 << 30
_LARGE_FREE_SECONDS = 0.4


@dataclass
class Clock:
    device: torch.device
    cold_bytes: int  # how much is read between two reads of the same data
    seconds: float  # the least time spent on one figure, on a CPU
    _freed_bytes: int = field(default=0, init=False)  # by PyTorch's allocator, up to the last figure

    @property
    def kind(self) -> str:
        """The library's name for the device's kind. PyTorch calls both vendors' GPUs "cuda"."""
        return "hip" if self.device.type == "cuda" and torch.version.hip is not None else self.device.type

    @property
    def method(self) -> str:
        return AFTER_A_KERNEL if self.device.type == "cuda" else SINGLE_CALLS

    def copies(self, nbytes: int) -> int:
        """How many distinct copies of `nbytes` to take in turn."""
        return min(max(2, math.ceil(self.cold_bytes / max(nbytes, 1))), _MOST_COPIES)

    def time_us(self, calls: Sequence[Call], give_up_us: float = math.inf) -> float:
        """The median time of one call, cycling through `calls`. A CPU stops early on a time past `give_up_us`."""
        return self._time_after_a_kernel(calls) if self.device.type == "cuda" else self._time_each(calls, give_up_us)

    def rest(self) -> None:
        """Lets a GPU recover from earlier work. It keeps its idle memory while half of the card's is free."""
        if self.device.type != "cuda":
            return
        self._synchronize()
        free, total = torch.cuda.mem_get_info(self.device)
        if free < total / 2:
            torch.cuda.empty_cache()
        time.sleep(_REST_SECONDS)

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

    @functools.cached_property
    def _ordinary_kernel(self) -> Call:
        return functools.partial(torch.zeros(4096, device=self.device).add_, 1)

    @functools.cached_property
    def _ordinary_kernel_us(self) -> float:
        return self._time_graph([self._ordinary_kernel] * 64)

    def _time_after_a_kernel(self, calls: Sequence[Call]) -> float:
        """As in a model. Back to back, dependent launch would hide a call's start-up behind the call before."""
        before = self._ordinary_kernel

        def after_it(call: Call) -> None:
            before()
            call()

        return self._time_graph([functools.partial(after_it, call) for call in calls]) - self._ordinary_kernel_us

    def _outwait_frees(self) -> None:
        freed = torch.cuda.memory_stats(self.device)["reserved_bytes.all.freed"]
        if freed - self._freed_bytes > _LARGE_FREE_BYTES:
            time.sleep(_LARGE_FREE_SECONDS)
        self._freed_bytes = freed

    def _time_graph(self, calls: Sequence[Call]) -> float:
        repeats = math.ceil(_CALLS_A_GRAPH / len(calls))
        graph = self._capture(calls, repeats)
        self._outwait_frees()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        samples: list[float] = []
        deadline = time.perf_counter() + _MOST_SAMPLING_SECONDS
        while len(samples) < _SAMPLES and (not samples or time.perf_counter() < deadline):
            graph.replay()  # the GPU works on this one while the host launches the one that counts
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / (len(calls) * repeats))
        return float(statistics.median(samples))
