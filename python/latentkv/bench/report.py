"""The figures of one run, and their JSON file.

A file is the run that was saved last, with those that it held before in `earlier`, the latest first.
"""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentkv.bench import files

FORMAT_VERSION = 2

# A case's status. The last two make the command fail.
OK, UNSUPPORTED, SKIPPED, WRONG, FAILED = "ok", "unsupported", "skipped", "wrong", "failed"

# How a run's times were taken.
AFTER_A_KERNEL, BACK_TO_BACK, SINGLE_CALLS = "each call after another kernel", "calls back to back", "single calls"


@dataclass
class PeerResult:
    us: float | None = None
    error: float | None = None
    note: str = ""  # the variant that won, or why there is no time


@dataclass
class Result:
    name: str
    format: str
    batch: int
    tokens: int
    status: str = OK
    note: str = ""
    kernel: str = ""
    us: float | None = None
    floor_us: float | None = None
    peak_us: float | None = None  # on a CPU, the time that its arithmetic takes at the multiply-add peak
    gbps: float | None = None
    tflops: float | None = None
    peak_share: float | None = None
    mib: float | None = None
    error: float | None = None
    peers: dict[str, PeerResult] = field(default_factory=dict)

    @property
    def over_floor(self) -> float | None:
        return self.us / self.floor_us if self.us and self.floor_us else None

    def speedup(self, peer: str) -> float | None:
        theirs = self.peers.get(peer, PeerResult()).us
        return theirs / self.us if theirs and self.us else None

    @property
    def least_speedup(self) -> float | None:
        """Over the fastest peer, which is unknown if one of them failed."""
        speedups = list(filter(None, map(self.speedup, self.peers)))
        return min(speedups) if speedups and len(speedups) == len(self.peers) else None


@dataclass
class Summary:
    name: str
    value: float | None
    note: str = ""  # why there is no value


@dataclass
class SuiteReport:
    name: str
    title: str
    results: list[Result]
    summaries: list[Summary]


@dataclass
class Report:
    device: str
    card: str
    commit: str
    date: str
    versions: dict[str, str]
    cold_mib: int
    method: str
    threads: int | None = None
    peak_gflops: dict[str, float] = field(default_factory=dict)
    suites: list[SuiteReport] = field(default_factory=list)

    @property
    def results(self) -> list[Result]:
        """Each case once, though several suites may list it."""
        found = {(r.name, r.format, r.tokens): r for suite in self.suites for r in suite.results}
        return list(found.values())

    def save(self, path: Path) -> None:
        """Adds this run to the file, or its suites to what the file has of this run."""
        runs = held_runs(path)
        held = [_decode(Report, run, "report") for run in runs]
        if any(self._continues(run) and all(suite in run.suites for suite in self.suites) for run in held):
            return
        if held and self._continues(held[0]):
            runs[0]["suites"] += [dataclasses.asdict(suite) for suite in self.suites if suite not in held[0].suites]
        else:
            runs.insert(0, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})
        fields = {**runs[0], "earlier": runs[1:]} if len(runs) > 1 else runs[0]
        files.replace(path, (json.dumps(fields, indent=1, allow_nan=False) + "\n").encode())

    def _continues(self, other: "Report") -> bool:
        """Whether the two were measured alike, and have no suite with different figures."""
        theirs = {suite.name: suite for suite in other.suites}
        agree = all(theirs.get(suite.name, suite) == suite for suite in self.suites)
        return agree and dataclasses.replace(other, suites=self.suites) == self

    @staticmethod
    def load(path: Path) -> "Report":
        """The run that was saved last."""
        return Report.load_all(path)[0]

    @staticmethod
    def load_all(path: Path) -> list["Report"]:
        return [_decode(Report, run, "report") for run in _read(path)]


def held_runs(path: Path) -> list[dict[str, Any]]:
    """What saving to `path` must keep. A file that is something else is refused."""
    return _read(path) if path.is_file() and path.stat().st_size else []


def _read(path: Path) -> list[dict[str, Any]]:
    """The runs as parsed JSON, so that saving keeps even fields that this release doesn't know."""
    try:
        latest = _decode(dict[str, Any], json.loads(path.read_bytes()), "report")
        earlier = _decode(list[dict[str, Any]], latest.pop("earlier", []), "report.earlier")
        _accept(latest, "report")
        for index, run in enumerate(earlier):
            _accept(run, f"report.earlier[{index}]")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a report from `latentkv bench --json`: {error}") from None
    return [latest, *earlier]


def _accept(run: dict[str, Any], where: str) -> None:
    """Checks a parsed run, after bringing it to this version of the format."""
    version = run.get("format_version")
    if version == 1:
        _upgrade(run, where)
    elif version != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version!r}, and this release reads 1 and {FORMAT_VERSION}")
    _decode(Report, run, where)


def _upgrade(run: dict[str, Any], where: str) -> None:
    """Version 1 has no `method` or `peak_us`. Its summaries are in `verdicts`, whose `outcome` explains a gap."""
    objects = list[dict[str, Any]]
    run["format_version"] = FORMAT_VERSION
    run["method"] = SINGLE_CALLS if run.get("device") == "cpu" else BACK_TO_BACK
    run["suites"] = _decode(objects, run.get("suites"), f"{where}.suites")
    for index, suite in enumerate(run["suites"]):
        rows = _decode(objects, suite.get("verdicts"), f"{where}.suites[{index}].verdicts")
        suite["summaries"] = [
            {"name": row.get("name"), "value": row.get("value"), "note": row.get("outcome")} for row in rows
        ]
        for summary in suite["summaries"]:
            if summary["value"] is not None:
                summary["note"] = ""
    report = _decode(Report, run, where)
    for suite, decoded in zip(run["suites"], report.suites, strict=True):
        for fields, result in zip(suite["results"], decoded.results, strict=True):
            fields["peak_us"] = _implied_peak_us(result, report)


def _implied_peak_us(result: Result, report: Report) -> float | None:
    if not (result.us and result.tflops and result.peak_share):
        return None
    if "amx" not in result.kernel:
        return result.us * result.peak_share
    # AMX's share is of the read bandwidth, and its peak was saved only for the run's own number of threads.
    peak = None if "threads=" in result.name else report.peak_gflops.get("amx")
    return result.us * result.tflops * 1e3 / peak if peak else None


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Builds the annotated type `kind` from parsed JSON, or says which field is wrong."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _decode(hint, value.get(name), f"{where}.{name}") for name, hint in hints.items()})
    if kind is float and type(value) in (int, float) and 0 <= value < math.inf:
        return value
    if kind is not float and type(value) is kind:
        return value
    expected = "a finite number from 0 up" if kind is float else f"a {kind.__name__}"
    raise ValueError(f"{where} is {value!r:.40}, not {expected}")
