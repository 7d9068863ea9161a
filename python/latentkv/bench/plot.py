"""Draws each case's time against the hardware's bound: the read floor on a GPU, the multiply-add peak on a CPU."""

import io
from operator import attrgetter
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from latentkv.bench import files
from latentkv.bench.report import OK, Report

_PEER_MARKERS = "x+1234"


def draw(report: Report) -> Figure:
    """One panel for each format of the first suite that has bounds."""
    on_cpu = report.device == "cpu"
    bound_of = attrgetter("peak_us" if on_cpu else "floor_us")
    bound_name = "multiply-add peak" if on_cpu else "read floor"
    for suite in report.suites:
        results = [r for r in suite.results if r.status == OK and r.us and bound_of(r)]
        if results:
            break
    else:
        raise ValueError("--plot needs a timed decode case, and this report has none")

    formats = list(dict.fromkeys(result.format for result in results))
    figure = Figure(figsize=(max(6.0, 3.8 * len(formats)), 4.2), layout="constrained")
    figure.suptitle(f"{report.card}: {suite.title}")
    panels = figure.subplots(1, len(formats), sharex=True, sharey=True, squeeze=False)[0]
    for panel, format in zip(panels, formats, strict=True):
        ours = [result for result in results if result.format == format]
        bounds = [bound_of(result) for result in ours]
        panel.loglog(bounds, [result.us for result in ours], "o", label="latentkv", zorder=3)
        peers = dict.fromkeys(name for r in ours for name, theirs in r.peers.items() if theirs.us)
        for peer, marker in zip(peers, _PEER_MARKERS, strict=False):
            points = [(bound_of(r), r.peers[peer].us) for r in ours if peer in r.peers and r.peers[peer].us]
            panel.loglog(*zip(*points, strict=True), marker, label=peer)
        panel.loglog(sorted(bounds), sorted(bounds), "-", color="gray", linewidth=1, label=bound_name)
        if on_cpu:  # under AMX, reading takes longer than multiplying
            panel.loglog(bounds, [result.floor_us for result in ours], "_", color="gray", label="read floor")
        panel.set(title=format, xlabel=f"time at the {bound_name}, µs" if on_cpu else f"{bound_name}, µs")
        panel.grid(alpha=0.3)
    for axis in (panels[0].xaxis, panels[0].yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if on_cpu else (1, 3)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("time of a call, µs")
    columns = 2 if len(panels) == 1 else 4
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def save(report: Report, path: Path) -> None:
    picture = io.BytesIO()
    draw(report).savefig(picture, format=path.suffix[1:], dpi=130)
    files.replace(path, picture.getvalue())
