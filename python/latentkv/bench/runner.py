"""Measures cases. A case or a peer that fails is reported as such, and the run goes on."""

import contextlib
import importlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

import latentkv as lkv
from latentkv.bench import probe
from latentkv.bench.cases import Case
from latentkv.bench.clock import Clock
from latentkv.bench.indexer import IndexInputs
from latentkv.bench.inputs import Inputs, PagedRows, relative_error
from latentkv.bench.peers import Peer
from latentkv.bench.report import FAILED, SKIPPED, UNSUPPORTED, WRONG, PeerResult, Result
from latentkv.verify.checks import SCORE_BOUND, error_bound

# Peers round more than we do. Past this, a peer was given a different job, and its time means nothing.
_PEER_ERROR_BOUND = 5e-2
_WARM_LENGTH = 4096


class _CannotMeasureError(Exception):
    """This machine lacks what the case needs."""


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


@contextlib.contextmanager
def _settings(case: Case) -> Iterator[None]:
    """The kernel and the thread count that a case asks for."""
    with contextlib.ExitStack() as undo:
        if case.cuda_kernel is not None:
            undo.enter_context(mock.patch.dict(os.environ, LATENTKV_CUDA_KERNEL=case.cuda_kernel))
        if case.threads is not None:
            cores = len(os.sched_getaffinity(0))
            if case.threads > cores:
                raise _CannotMeasureError(f"needs {case.threads} cores, and there are {cores}")
            undo.callback(lkv.set_threads, lkv.threads())
            lkv.set_threads(case.threads)
        yield


class Runner:
    """Keeps each result, floor and peer's time, so that suites which share them pay once."""

    def __init__(self, clock: Clock, peers: Sequence[Peer]) -> None:
        self._clock = clock
        self._peers = peers
        self._floor = probe.Floor(clock)
        self._peer_results: dict[tuple[Peer, Case], PeerResult] = {}
        self.results: dict[Case, Result] = {}

    def run(self, case: Case, with_peers: bool = True) -> Result:
        result = self.results.get(case) or self._measure(case)
        if with_peers and result.us is not None:
            result = replace(result, peers=self._peers_for(case))
        self.results[case] = result
        return result

    def _measure(self, case: Case) -> Result:
        result = Result(case.name, case.format, case.batch, sum(case.lengths))
        measure = {
            "decode": self._decode,
            "index": self._index,
            "host": self._host,
            "append": self._append,
            "gather": self._gather,
            "workspace": self._workspace,
            "memory": self._memory,
        }[case.kind]
        try:
            with _settings(case):
                measure(case, result)
        except NotImplementedError as error:
            result.status, result.note = UNSUPPORTED, str(error)
        except _CannotMeasureError as error:
            result.status, result.note = SKIPPED, str(error)
        except (torch.OutOfMemoryError, MemoryError):
            result.status, result.note = SKIPPED, "its caches do not fit in this device's free memory"
        except (RuntimeError, ValueError, TypeError) as error:
            result.status, result.note = FAILED, _summary(error)
        return result

    def _inputs(self, case: Case, copies: int | None = None, one_page: bool = False) -> Inputs:
        return Inputs(case, self._clock.device, copies or self._clock.copies(case.cache_bytes), one_page)

    def _index_inputs(self, case: Case) -> IndexInputs:
        return IndexInputs(case, self._clock.device, self._clock.copies(case.cache_bytes))

    @staticmethod
    def _name_kernel(inputs: Inputs, result: Result) -> None:
        result.kernel = lkv.explain(**inputs.arguments()[0]).kernel
        wanted = inputs.case.cuda_kernel
        if wanted is not None and wanted not in result.kernel:
            raise NotImplementedError(f"asked for the {wanted} kernel, but the call takes {result.kernel}")

    @staticmethod
    def _judge_error(error: float, bound: float, result: Result) -> None:
        result.error = error if math.isfinite(error) else None
        if not error <= bound:
            result.status = WRONG
            result.note = f"the error is above {bound:g}" if math.isfinite(error) else "the output is not finite"

    def _judge_output(self, inputs: Inputs, result: Result) -> None:
        self._judge_error(inputs.error(inputs.out), error_bound(inputs.case.format), result)

    def _decode(self, case: Case, result: Result) -> None:
        inputs = self._inputs(case)
        self._name_kernel(inputs, result)
        self._clock.rest()
        result.us = self._clock.time_us(inputs.calls())
        self._judge_output(inputs, result)
        result.floor_us = self._floor.time_us(case.bytes_moved)
        result.gbps = case.bytes_moved / result.us / 1e3
        result.tflops = case.flops / result.us / 1e6
        if self._clock.device.type == "cpu":
            instruction_set = probe.instruction_set_of(result.kernel)
            result.peak_us = case.flops / probe.usable_peak_gflops(instruction_set, lkv.threads()) / 1e3
            # AMX multiplies so fast that memory bounds it.
            result.peak_share = (result.floor_us if instruction_set == "amx" else result.peak_us) / result.us

    def _index(self, case: Case, result: Result) -> None:
        inputs = self._index_inputs(case)
        calls = inputs.calls()
        self._clock.rest()
        result.us = self._clock.time_us(calls)
        self._judge_error(inputs.error(calls[0]()), SCORE_BOUND, result)
        result.floor_us, result.gbps = self._floor.time_us(case.bytes_moved), case.bytes_moved / result.us / 1e3

    def _gather(self, case: Case, result: Result) -> None:
        rows = PagedRows(case, self._clock.device, self._clock.copies(case.bytes_moved))
        slots = torch.cat([rows.slots(request) for request in range(case.batch)])
        outs = slots.new_zeros(len(rows.caches), len(slots), case.width, dtype=torch.bfloat16)
        calls = [partial(lkv.gather, cache, slots, out) for cache, out in zip(rows.caches, outs, strict=True)]
        result.us = self._clock.time_us(calls)
        self._judge_error(float(relative_error(outs[-1], rows.values(slots))), error_bound("bf16"), result)
        result.floor_us, result.gbps = self._floor.copy_us(case.bytes_moved), case.bytes_moved / result.us / 1e3

    def _host(self, case: Case, result: Result) -> None:
        inputs = self._inputs(case, copies=1)
        self._name_kernel(inputs, result)
        result.us = self._clock.host_us(inputs.calls()[0])
        self._judge_output(inputs, result)

    def _append(self, case: Case, result: Result) -> None:
        inputs = self._inputs(case)
        slots = inputs.shuffled(sum(case.lengths))[: case.appended]
        # Rows that the format holds exactly, taken from other slots, must come back as they went in.
        rows = inputs.values(slots + 1)
        kv = rows.to(inputs.q.dtype)
        result.us = self._clock.time_us([partial(lkv.append, cache, kv, slots) for cache in inputs.caches])
        written = lkv.dequantize(inputs.caches[-1]).flatten(0, 1)[slots]
        self._judge_error(float(relative_error(written, rows)), error_bound("bf16"), result)

    def _workspace(self, case: Case, result: Result) -> None:
        inputs = self._inputs(case, copies=1, one_page=True)
        self._name_kernel(inputs, result)
        result.mib = lkv.workspace_size(**inputs.arguments()[0]) / 2**20

    def _memory(self, case: Case, result: Result) -> None:
        short = self._inputs(replace(case, lengths=(_WARM_LENGTH,) * case.batch), copies=1, one_page=True)
        inputs = self._inputs(case, copies=1, one_page=True)
        self._name_kernel(inputs, result)
        short.calls()[0]()
        try:
            probe.reset_peak_memory()
            before = probe.peak_memory_mib()
        except OSError as error:
            raise _CannotMeasureError(f"this system does not tell a process's peak memory: {error}") from None
        inputs.calls()[0]()
        result.mib = probe.peak_memory_mib() - before

    def _peers_for(self, case: Case) -> dict[str, PeerResult]:
        if case.batch_invariant or case.cuda_kernel or case.threads:
            return {}
        found = {}
        for peer in self._peers:
            theirs = peer.nearest_case(case)
            if theirs is None:
                continue
            if (peer, theirs) not in self._peer_results:
                self._peer_results[peer, theirs] = self._run_peer(peer, theirs)
            found[peer.name] = self._peer_results[peer, theirs]
        return found

    def _run_peer(self, peer: Peer, case: Case) -> PeerResult:
        best = PeerResult()
        try:
            module = importlib.import_module(peer.module)
            inputs = self._index_inputs(case) if case.kind == "index" else self._inputs(case)
            for variant, calls in peer.variants(module, inputs):
                self._clock.rest()
                us = self._clock.time_us(calls, give_up_us=2 * (best.us or math.inf))
                if best.us is None or us < best.us:
                    inputs.out.fill_(math.nan)  # an earlier variant may have written it
                    error = inputs.error(calls[0]())
                    if error <= _PEER_ERROR_BOUND:
                        best = PeerResult(us, error, variant)
                    elif best.us is None:
                        best.note = f"its output is wrong: the error is {error:.1e}"
        except Exception as error:  # another library may raise anything
            if best.us is None:
                best.note = _summary(error)
        return best
