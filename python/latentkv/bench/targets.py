"""A figure that latentkv aims for, and whether a run met it."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from latentkv.bench.cases import Case
from latentkv.bench.report import OK, Result, Verdict

MET, MISSED = "met", "missed"

Quantity = Callable[[Result], float | None]


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values))) if all(values) else 0.0


@dataclass(frozen=True)
class Target:
    """`quantity`, combined over `cases`, and divided by the same over `baseline` where there is one."""

    name: str
    cases: Sequence[Case]
    limit: float | None  # None: the figure is shown, but nothing is promised for this card
    baseline: Sequence[Case] = ()
    quantity: Quantity = attrgetter("us")
    at_least: bool = False
    combine: Callable[[Sequence[float]], float] = geometric_mean

    def judge(self, results: Mapping[Case, Result]) -> Verdict:
        def verdict(outcome: str, value: float | None = None) -> Verdict:
            return Verdict(self.name, value, self.limit, self.at_least, outcome)

        figures = {}
        for case in (*self.cases, *self.baseline):
            if results[case].status != OK:
                return verdict(results[case].status)
            figure = self.quantity(results[case])
            if figure is None:
                return verdict("not measured")
            figures[case] = figure

        value = self.combine([figures[case] for case in self.cases])
        if self.baseline:
            value /= self.combine([figures[case] for case in self.baseline])
        if self.limit is None:
            return verdict("no target", value)
        met = value >= self.limit if self.at_least else value <= self.limit
        return verdict(MET if met else MISSED, value)


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    targets: Sequence[Target]

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(case for target in self.targets for case in (*target.baseline, *target.cases)))
