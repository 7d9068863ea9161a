"""Time latentkv against the hardware's limits and its peers."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import latentkv as lkv
from latentkv import FORMATS
from latentkv._frameworks import Device
from latentkv.bench import files, suites, tables
from latentkv.bench.cases import Case, equal_lengths, log_normal_lengths
from latentkv.bench.metrics import Suite
from latentkv.bench.report import FAILED, WRONG, Report, SuiteReport, held_runs
from latentkv.cli import options as shared
from latentkv.cli.table import Output, Table

if TYPE_CHECKING:
    from latentkv.bench.runner import Runner

SummaryTable = Callable[[Report, SuiteReport], Table]


def add_options(parser: argparse.ArgumentParser) -> None:
    names = "; ".join(f"on {device}: {', '.join(known)}" for device, known in suites.SUITES.items())
    shared.add_device(parser, "the GPU if there is one")
    parser.add_argument("--suite", nargs="+", metavar="NAME", help=f"all; or {names} (default: headline)")
    shared.add_format(parser, None)
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and the other libraries")

    custom = parser.add_argument_group("your own cases, in place of a suite")
    custom.add_argument("--shapes", nargs="+", type=shared.shape, metavar="BxL", help="batch by length, such as 7x3000")
    custom.add_argument("--ragged", action="store_true", help="log-normal lengths, with each shape's as their mean")
    custom.add_argument("--lengths", nargs="+", type=shared.whole, metavar="N", help="one batch with these lengths")
    shared.add_call(custom)

    method = parser.add_argument_group("method")
    method.add_argument("--threads", type=shared.positive, metavar="N", help="CPU threads (default: OpenMP's)")
    method.add_argument("--seconds", type=shared.seconds, default=0.25, help="time on each CPU figure (default: 0.25)")
    method.add_argument(
        "--cold-mib",
        type=shared.whole,
        default=400,
        metavar="N",
        help="read between two uses of a cache (default: 400)",
    )

    output = parser.add_argument_group("output")
    output.add_argument("--json", type=Path, metavar="FILE", help="add the figures to this file")
    output.add_argument("--plot", type=Path, metavar="FILE", help="draw time against its bound: .png, .svg or .pdf")
    output.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    output.add_argument("--targets-only", action="store_true", help="print each suite's summary without its cases")
    output.add_argument("--load", type=Path, metavar="FILE", help="show a saved --json file; nothing is measured")


def _wants_custom(options: argparse.Namespace) -> bool:
    return bool(options.shapes or options.lengths or options.ragged or shared.call_fields(options))


def _check(options: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after the measuring."""
    if options.suite and _wants_custom(options):
        raise ValueError("--suite has fixed cases: drop it, or the options for your own cases")
    if options.load and (_wants_custom(options) or options.format or options.device):
        raise ValueError("--load measures nothing: of the options that choose cases, it takes only --suite")
    if options.lengths and not any(options.lengths):
        raise ValueError("--lengths are all 0; at least one must be positive")
    for name, path in (("--json", options.json), ("--plot", options.plot)):
        if path and not files.can_replace(path):
            raise ValueError(f"{name} is {path}, which cannot be written")
    if options.json:
        held_runs(options.json)
    if options.plot and options.plot.resolve() in [path.resolve() for path in (options.json, options.load) if path]:
        raise ValueError(f"--plot is {options.plot}; it must not be the file of --json or --load")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {options.plot}; it must end in .png, .svg or .pdf")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if not options.load and not importlib.util.find_spec("torch"):
        raise ValueError("measuring needs PyTorch: pip install torch. `verify`, `info` and --load work without it")


def _choose_suites(options: argparse.Namespace, device: str) -> list[Suite]:
    other_format = not options.suite and set(options.format or ()) - set(suites.HEADLINE_FORMATS)
    if not _wants_custom(options) and not other_format:
        return suites.named_suites(options.suite or ["headline"], device, options.format or FORMATS)
    shapes = options.shapes or ([] if options.lengths else suites.HEADLINE_SHAPES[device])
    batches = [(log_normal_lengths if options.ragged else equal_lengths)(*shape) for shape in shapes]
    if options.lengths:
        batches.append(tuple(options.lengths))
    formats = options.format or suites.HEADLINE_FORMATS
    fields = shared.call_fields(options)
    return [suites.custom_suite([Case.of(lengths, format, **fields) for format in formats for lengths in batches])]


def _choose_device(options: argparse.Namespace, output: Output) -> str:
    if options.device:
        return shared.require(options.device)
    reasons = {gpu: shared.why_unusable(gpu) for gpu in shared.gpus() or ["cuda:0"]}
    device = next((gpu for gpu, reason in reasons.items() if reason is None), "cpu")
    if device == "cpu":
        output.line(f"No GPU ({next(iter(reasons.values()))}): measuring the CPU, on smaller shapes.")
    return device


def _run_suites(chosen: Sequence[Suite], runner: "Runner", output: Output) -> Iterator[SuiteReport]:
    for suite in chosen:
        results = []
        with output.progress(len(suite.cases)) as begin:
            for case in suite.cases:
                begin(f"{suite.name}: {case.format} {case.name}")
                results.append(runner.run(case, suite.with_peers))
        summaries = [metric.summarize(runner.results) for metric in suite.metrics]
        yield SuiteReport(suite.name, suite.title, results, summaries)


def _start(options: argparse.Namespace, output: Output) -> tuple[Report, Iterator[SuiteReport]]:
    """An empty report, and its suites, each measured when it is asked for."""
    import torch

    from latentkv.bench import machine
    from latentkv.bench.clock import Clock
    from latentkv.bench.peers import installed_peers
    from latentkv.bench.runner import Runner

    device = torch.device(Device.parse(_choose_device(options, output)).in_pytorch())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if options.threads:
        lkv.set_threads(options.threads)
    torch.set_num_threads(lkv.threads())

    clock = Clock(device, options.cold_mib << 20, options.seconds)
    chosen = _choose_suites(options, clock.kind)
    runner = Runner(clock, [] if options.no_peers else installed_peers(clock.kind))
    return machine.new_report(clock), _run_suites(chosen, runner, output)


def _load(options: argparse.Namespace) -> list[tuple[Report, Iterator[SuiteReport]]]:
    """The latest figures of each suite, with the run that measured them; the oldest run first."""
    reports = Report.load_all(options.load)
    saved = {suite.name: (report, suite) for report in reversed(reports) for suite in report.suites}
    names = saved if not options.suite or "all" in options.suite else options.suite
    for name in names:
        if name not in saved:
            raise ValueError(f"--suite is {name!r}; {options.load} has: {', '.join(saved)}")
    runs = []
    for report in reversed(reports):
        report.suites = []
        if chosen := [saved[name][1] for name in names if saved[name][0] is report]:
            runs.append((report, iter(chosen)))
    return runs or [(reports[0], iter([]))]


def _show(
    report: Report,
    pending: Iterator[SuiteReport],
    options: argparse.Namespace,
    output: Output,
    summary_table: SummaryTable,
) -> None:
    for line in tables.heading(report):
        output.line(line)
    # Each suite is printed and saved as it ends, so that a run that is cut short keeps what it has.
    for suite in pending:
        shown = report.results
        fresh = [r for r in suite.results if r not in shown and (r.note or not options.targets_only)]
        output.table(tables.results_table(suite, fresh, report.device))
        output.table(summary_table(report, suite))
        report.suites.append(suite)
        if options.json:
            report.save(options.json)


def show_runs(options: argparse.Namespace, output: Output, summary_table: SummaryTable) -> list[Report]:
    """Measures or loads what `options` ask for, and prints, saves and plots it."""
    _check(options)
    runs = _load(options) if options.load else [_start(options, output)]
    for report, pending in runs:
        _show(report, pending, options, output, summary_table)
    if options.plot:
        from latentkv.bench import plot

        plot.save(runs[-1][0], options.plot)
    return [report for report, _ in runs]


def any_failure(reports: Sequence[Report]) -> bool:
    return any(result.status in (WRONG, FAILED) for report in reports for result in report.results)


def run(options: argparse.Namespace) -> int:
    return int(any_failure(show_runs(options, Output(options.markdown), tables.summary_table)))
