"""Times an engine's decode steps, for vllm_compare.py."""

import collections
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

ROOM = 640  # for the tokens that a request generates while the others are prefilled and timed
PROFILED_STEPS, TIMED_STEPS = 15, 20


def shapes_of(model):
    """Requests x context."""
    return [(64, 8192), (32, 8192), (4, 1024), *([] if model in ("dense", "kimi") else [(1, 131072)])]


class Timer:
    """Making one may share the GPU with other engines; `measure` must have it alone."""

    def __init__(self, engine, model, prompt):
        self.engine, self.shapes, self.prompt = engine, shapes_of(model), prompt
        self.requests, self.context = [], None
        self._reach(*self.shapes[0])
        self._kernels(1)  # the profiler is slow to start
        torch.cuda.empty_cache()

    def measure(self):
        for batch, context in self.shapes:
            self._reach(batch, context)
            walls = [self._wall_ms() for _ in range(3)]
            launches = collections.defaultdict(list)
            for event in self._kernels(PROFILED_STEPS):
                launches[event["args"]["correlation"]].append(event)
            size = max(map(len, launches.values()))
            replays = [events for events in launches.values() if len(events) == size]  # of the model's graph
            spans = [max(e["ts"] + e["dur"] for e in events) - events[0]["ts"] for events in replays]
            kernels = []  # name, start and duration in microseconds
            for same in zip(*replays, strict=True):
                start = statistics.median(e["ts"] - r[0]["ts"] for e, r in zip(same, replays, strict=True))
                kernels.append([same[0]["name"], start, statistics.median(e["dur"] for e in same)])
            yield f"{batch}x{context}", dict(graph_us=statistics.median(spans), wall_ms=min(walls), kernels=kernels)

    def _reach(self, batch, context):
        """Has exactly so many requests decoding."""
        from vllm import SamplingParams

        keep = batch if context == self.context else 0
        self.engine.abort_request(self.requests[keep:], internal=True)
        self.requests, self.context = self.requests[:keep], context
        endless = SamplingParams(temperature=0, max_tokens=ROOM, ignore_eos=True, detokenize=False)
        for seed in range(keep, batch):
            tokens = dict(prompt_token_ids=self.prompt(context, seed))
            self.requests.append(self.engine.add_request(f"{context}-{seed}", tokens, endless))
        while len(self.engine.step()) != batch:
            assert self.engine.get_num_unfinished_requests() == batch, "the cache is too small for this shape"

    def _wall_ms(self):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(TIMED_STEPS):
            self.engine.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3 / TIMED_STEPS

    def _kernels(self, steps):
        """Those of some steps, in the order in which they started."""
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                self.engine.step()
            torch.cuda.synchronize()
        with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            events = json.loads(Path(file.name).read_text())["traceEvents"]
        on_gpu = (event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy"))
        return sorted(on_gpu, key=lambda event: event["ts"])
