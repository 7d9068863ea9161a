"""A report's figures as tables of text."""

from collections.abc import Callable, Sequence

from latentkv.bench.report import OK, PeerResult, Report, Result, SuiteReport, Summary
from latentkv.cli.table import Table

_COLUMNS: dict[str, tuple[Callable[[Result], float | None], str]] = {
    "us": (lambda result: result.us, ".1f"),
    "floor": (lambda result: result.floor_us, ".1f"),
    "x floor": (lambda result: result.over_floor, ".2f"),
    "GB/s": (lambda result: result.gbps, ".1f"),
    "GFLOP/s": (lambda result: result.tflops and result.tflops * 1e3, ".0f"),
    "TFLOP/s": (lambda result: result.tflops, ".0f"),
    "of peak": (lambda result: result.peak_share, ".0%"),
    "MiB": (lambda result: result.mib, ".2f"),
    "error": (lambda result: result.error, ".1e"),
}


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _peer_cell(result: Result, peer: str) -> str:
    if peer not in result.peers:
        return "-"
    theirs, speedup = result.peers[peer].us, result.speedup(peer)
    return "failed" if theirs is None else f"{theirs:.1f} ({_number(speedup, '.2f')}x)"


def _notes(results: Sequence[Result], peers: Sequence[str]) -> list[str]:
    notes = [f"{r.format} {r.name} {r.status}: {r.note}" for r in results if r.status != OK]
    for peer in peers:
        theirs: list[PeerResult] = [r.peers[peer] for r in results if peer in r.peers]
        variants = dict.fromkeys(t.note for t in theirs if t.us is not None)
        if variants:
            notes.append(f"{peer}: its us, and our speed-up. Fastest by {'; '.join(variants)}.")
        notes += [f"{peer} failed: {t.note}" for t in theirs if t.us is None]
    return list(dict.fromkeys(notes))


def results_table(suite: SuiteReport, results: Sequence[Result], device: str) -> Table:
    """`results` are the suite's, or those of them that have not been shown yet."""
    other_unit = "TFLOP/s" if device == "cpu" else "GFLOP/s"
    columns = {
        name: (figure, style)
        for name, (figure, style) in _COLUMNS.items()
        if name != other_unit and any(figure(result) is not None for result in results)
    }
    peers = list(dict.fromkeys(peer for result in results for peer in result.peers))
    rows = [
        [
            result.name,
            result.format,
            *(_number(figure(result), style) for figure, style in columns.values()),
            *(_peer_cell(result, peer) for peer in peers),
            result.kernel if result.status == OK else f"{result.kernel} {result.status}".strip(),
        ]
        for result in results
    ]
    header = ["case", "format", *columns, *peers, "kernel"]
    numeric = range(2, len(header) - 1)
    return Table(f"{suite.name}: {suite.title}", header, rows, numeric, _notes(results, peers))


def summary_cell(summary: Summary) -> str:
    if summary.value is None:
        return summary.note
    return format(summary.value, ".3f" if summary.value < 10 else ".1f")


def summary_table(_report: Report, suite: SuiteReport) -> Table:
    rows = [[summary.name, summary_cell(summary)] for summary in suite.summaries]
    return Table("", ["summary", "measured"], rows, numeric=(1,))


def heading(report: Report) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    threads = "" if report.threads is None else f", threads: {report.threads}"
    lines = [f"{report.card} ({report.device}{threads}); {versions}; commit {report.commit}; {report.date}"]
    if report.device != "cpu":
        lines.append(f"Timed in a graph, with {report.method}")
    if report.peak_gflops:
        peaks = ", ".join(f"{name} {rate:.0f}" for name, rate in report.peak_gflops.items())
        lines.append(f"Multiply-add peak, GFLOP/s: {peaks}")
    return lines
