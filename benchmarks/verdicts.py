"""Whether the summaries of a run meet their limits."""

from dataclasses import dataclass

from benchmarks.limits import Limit, find, limits_of
from latentkv.bench.report import BACK_TO_BACK, Report, SuiteReport, Summary
from latentkv.bench.tables import summary_cell
from latentkv.cli.table import Table


@dataclass(frozen=True)
class Verdict:
    summary: Summary
    limit: Limit | None

    @property
    def outcome(self) -> str:
        """`met`, `missed`, or why it is neither."""
        if self.summary.value is None:
            return self.summary.note
        if self.limit is None:
            return "no limit"
        return "met" if self.limit.admits(self.summary.value) else "missed"


def judge(report: Report, suite: SuiteReport) -> list[Verdict]:
    # Calls back to back hide their start-up, which the limits count.
    limits = {} if report.method == BACK_TO_BACK else limits_of(report.device, report.card)
    return [Verdict(summary, find(limits, suite.name, summary.name)) for summary in suite.summaries]


def verdict_table(report: Report, suite: SuiteReport) -> Table:
    rows = [
        [v.summary.name, "-" if v.summary.value is None else summary_cell(v.summary), str(v.limit or "-"), v.outcome]
        for v in judge(report, suite)
    ]
    colors = {"met": "green", "missed": "red", "wrong": "bold red", "failed": "bold red"}
    return Table("", ["summary", "measured", "limit", "outcome"], rows, numeric=(1, 2), colors=colors)
