"""A suite, and the means and ratios that sum up its cases."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from latentkv.bench.cases import Case
from latentkv.bench.report import OK, Result, Summary

Quantity = Callable[[Result], float | None]


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values))) if all(values) else 0.0


@dataclass(frozen=True)
class Metric:
    """`quantity`, combined over `cases`, less `allowance`, and over the same of `baseline` where there is one."""

    name: str
    cases: Sequence[Case]
    baseline: Sequence[Case] = ()
    quantity: Quantity = attrgetter("us")
    combine: Callable[[Sequence[float]], float] = geometric_mean
    allowance: float = 0

    def summarize(self, results: Mapping[Case, Result]) -> Summary:
        figures = {}
        for case in (*self.cases, *self.baseline):
            if results[case].status != OK:
                return Summary(self.name, None, results[case].status)
            figure = self.quantity(results[case])
            if figure is None:
                return Summary(self.name, None, "not measured")
            figures[case] = figure

        value = max(0, self.combine([figures[case] for case in self.cases]) - self.allowance)
        if self.baseline:
            value /= self.combine([figures[case] for case in self.baseline])
        return Summary(self.name, value)


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    metrics: Sequence[Metric]
    with_peers: bool = True

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(case for metric in self.metrics for case in (*metric.baseline, *metric.cases)))
