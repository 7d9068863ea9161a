"""Suites, verdicts and saved reports: the parts of the benchmark that measure nothing."""

import json
from operator import methodcaller

import pytest

from latentkv.bench.cases import Case, log_normal_lengths
from latentkv.bench.report import PeerResult, Report, Result, SuiteReport, Verdict
from latentkv.bench.suites import named_suites
from latentkv.bench.targets import Target
from latentkv.cli import main

A, B, C = (Case((length,)) for length in (1, 2, 3))


def timed(us, **fields):
    return Result("1x1", "bf16", 1, 1, us=us, **fields)


@pytest.mark.parametrize(
    ("target", "value", "outcome"),
    [
        (Target("", [A, B], 4.1), 4, "met"),
        (Target("", [A, B], 3.9), 4, "missed"),
        (Target("", [A, B], 4.1, at_least=True), 4, "missed"),
        (Target("", [A, B], 4.1, combine=max), 8, "missed"),
        (Target("", [B], 4.1, baseline=[A]), 4, "met"),
        (Target("", [A], None), 2, "no target"),
        (Target("", [A], 1.5, quantity=methodcaller("speedup", "PyTorch"), at_least=True), 3, "met"),
        (Target("", [A, B], 1.5, quantity=methodcaller("speedup", "PyTorch")), None, "not measured"),
        (Target("", [A, C], 100), None, "wrong"),
        (Target("", [A], 100, baseline=[C]), None, "wrong"),
    ],
)
def test_verdicts(target, value, outcome):
    results = {A: timed(2, peers={"PyTorch": PeerResult(6)}), B: timed(8), C: timed(1, status="wrong")}
    verdict = target.judge(results)
    assert (verdict.value, verdict.outcome) == (pytest.approx(value), outcome)


@pytest.mark.parametrize(
    ("card", "limits"),
    [("NVIDIA H100 80GB HBM3", [57, 35, 28]), ("NVIDIA H200", [47, 30, 26]), ("NVIDIA GH200 480GB", [None] * 3)],
)
def test_limits_follow_the_card(card, limits):
    (headline,) = named_suites(["headline"], "cuda", card)
    assert [target.limit for target in headline.targets[:3]] == limits
    assert len(headline.cases) == 24


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_name_and_a_format_tell_cases_apart(device):
    cases = {case for suite in named_suites(["all"], device, "H100") for case in suite.cases}
    assert len({(case.name, case.format) for case in cases}) == len(cases)


def test_ragged_batches_are_held_against_the_same_tokens():
    for target in named_suites(["ragged"], "cuda", "H100")[0].targets:
        (ragged,), (equal,) = target.cases, target.baseline
        assert (ragged.batch, sum(ragged.lengths)) == (equal.batch, sum(equal.lengths))
    assert sum(log_normal_lengths(7, 3)) == 21


@pytest.mark.parametrize(("power", "value", "outcome"), [(1, 1, "met"), (4 / 3, 2, "missed")])
def test_only_time_that_grows_linearly_meets_the_linear_suite(power, value, outcome):
    (suite,) = named_suites(["linear"], "cuda", "H100")
    largest = {(case.format, case.batch, case.lengths[0]) for target in suite.targets for case in target.cases}
    assert largest == {(f, *shape) for f in ("bf16", "fp8", "mxfp4") for shape in ((1, 2**20), (4096, 1024))}
    results = {c: Result(c.name, c.format, c.batch, sum(c.lengths), us=sum(c.lengths) ** power) for c in suite.cases}
    for target in suite.targets:
        verdict = target.judge(results)
        assert (verdict.value, verdict.outcome) == (pytest.approx(value), outcome)


def test_the_work_of_a_case():
    assert Case((1,)).flops == 34_816
    sparse = Case((8192, 100), "fp8_ds_mla", heads=128, q_len=2, topk=2048)
    assert sparse.bytes_moved == 2 * 2148 * 656 + 512 * 1088 * 2
    assert sparse.flops == 2 * 2148 * 128 * 2176


@pytest.fixture
def saved(tmp_path):
    suite = SuiteReport("long", "", [timed(2.0, floor_us=1.0)], [Verdict("bf16, us", 2.0, 1.5, False, "missed")])
    report = Report("cuda", "NVIDIA H100", "abc", "2026-01-01", {}, 400, suites=[suite])
    report.save(tmp_path / "run.json")
    assert Report.load(tmp_path / "run.json") == report
    return tmp_path / "run.json"


def test_a_saved_gpu_run_is_shown_anywhere(saved, capsys):
    assert main(["bench", "--load", str(saved), "--suite", "long", "--markdown", "--targets-only"]) == 0
    printed = capsys.readouterr().out
    assert "| bf16, us | 2.000 | <= 1.5 | missed |" in printed
    assert "1x1" not in printed


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-20], "is not a report"),
        (lambda text: "[]", "report is [], not a dict"),
        (lambda text: json.dumps({**json.loads(text), "format_version": 2}), "its format_version is 2"),
        (lambda text: text.replace('"us": 2.0', '"us": "fast"'), "report.suites[0].results[0].us is 'fast'"),
        (lambda text: text.replace('"us": 2.0', '"us": NaN'), "us is nan"),
        (lambda text: text.replace('"card"', '"chip"'), "report.card is None"),
    ],
)
def test_a_damaged_report_is_named(spoil, message, saved, capsys):
    saved.write_text(spoil(saved.read_text()))
    assert main(["bench", "--load", str(saved)]) == 2
    assert message in capsys.readouterr().err
