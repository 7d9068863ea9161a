"""`latentkv bench`, with each summary held against the project's limit for it."""

import argparse
from collections import Counter
from collections.abc import Sequence

from benchmarks.verdicts import judge, verdict_table
from latentkv.cli import bench, exit_status
from latentkv.cli.table import Output


def _run(options: argparse.Namespace) -> int:
    output = Output(options.markdown)
    reports = bench.show_runs(options, output, verdict_table)
    outcomes = Counter(v.outcome for report in reports for suite in report.suites for v in judge(report, suite))
    output.line(f"Limits: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.items()) or 'no figures'}.")
    return int(bench.any_failure(reports))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    bench.add_options(parser)
    return exit_status(_run, parser.parse_args(argv), parser.prog)


if __name__ == "__main__":
    raise SystemExit(main())
