"""`python -m benchmarks`: the project's limits and its verdicts. No test judges a speed that it measured."""

import json
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from benchmarks.__main__ import main
from benchmarks.limits import Limit, find, limits_of
from benchmarks.verdicts import Verdict, judge
from latentkv.bench import suites
from latentkv.bench.report import AFTER_A_KERNEL, Report, Result, SuiteReport, Summary

VERSION_1 = Path(__file__).with_name("report_version_1.json")


@pytest.mark.parametrize(
    ("summary", "limit", "outcome"),
    [
        (Summary("", 4), Limit(4), "met"),
        (Summary("", 4), Limit(3.9), "missed"),
        (Summary("", 4), Limit(4, at_least=True), "met"),
        (Summary("", 4), Limit(4.1, at_least=True), "missed"),
        (Summary("", 0), Limit(0.25), "met"),
        (Summary("", 4), None, "no limit"),
        (Summary("", None, "wrong"), Limit(100), "wrong"),
    ],
)
def test_outcomes(summary, limit, outcome):
    assert Verdict(summary, limit).outcome == outcome


@pytest.mark.parametrize(("device", "card"), [("cuda", "H100"), ("cuda", "H200"), ("cpu", "any")])
def test_every_summary_has_a_limit_and_every_limit_a_summary(device, card):
    limits = limits_of(device, card)
    names = {suite.name: [metric.name for metric in suite.metrics] for suite in suites.named_suites(["all"], device)}
    assert limits.keys() == names.keys()
    for suite, patterns in limits.items():
        first_matches = {next((p for p in patterns if fnmatchcase(name, p)), name) for name in names[suite]}
        assert first_matches == patterns.keys()


@pytest.mark.parametrize(
    ("card", "limit"), [("NVIDIA H100 80GB HBM3", Limit(60)), ("NVIDIA H200", Limit(48)), ("NVIDIA GH200 480GB", None)]
)
def test_limits_follow_the_card(card, limit):
    assert find(limits_of("cuda", card), "headline", "bf16 geometric mean, us") == limit


def test_a_version_1_file_gets_the_verdicts_that_it_holds():
    report = Report.load(VERSION_1)
    held = [row["outcome"] for suite in json.loads(VERSION_1.read_text())["suites"] for row in suite["verdicts"]]
    assert [verdict.outcome for suite in report.suites for verdict in judge(report, suite)] == held


def test_calls_timed_back_to_back_get_no_verdict(tmp_path):
    old = json.loads(VERSION_1.read_text()) | {"device": "cuda", "card": "NVIDIA H200"}
    old["suites"][0]["verdicts"] = [{"name": "bf16 geometric mean, us", "value": 1.0}]
    (tmp_path / "run.json").write_text(json.dumps(old))
    report = Report.load(tmp_path / "run.json")
    assert [verdict.outcome for verdict in judge(report, report.suites[0])] == ["no limit"]
    assert [verdict.outcome for verdict in judge(replace(report, method=AFTER_A_KERNEL), report.suites[0])] == ["met"]


def test_the_command_judges_a_saved_run():
    command = [sys.executable, "-m", "benchmarks", "--load", VERSION_1, "--markdown", "--targets-only"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "| fp8 share of peak | 0.242 | >= 0.7 | missed |" in printed
    assert printed.endswith("Limits: 2 met, 1 missed, 1 not measured.\n")


def test_the_command_measures_a_suite(monkeypatch, capsys):
    monkeypatch.setitem(suites.HEADLINE_SHAPES, "cpu", [(1, 64)])
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)  # which would outlast this test
    assert main(["--device", "cpu", "--format", "fp8", "--no-peers", "--cold-mib", "0", "--seconds", "0"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "share of peak" in line]
    assert line.split()[-3:] in ([">=", "0.7", "met"], [">=", "0.7", "missed"])


def test_a_wrong_result_and_a_bad_file_set_the_status(tmp_path, capsys):
    suite = SuiteReport("long", "", [Result("1x1", "bf16", 1, 1, status="wrong")], [Summary("us", None, "wrong")])
    Report("cuda", "H100", "abc", "2026-01-01", {}, 400, AFTER_A_KERNEL, suites=[suite]).save(tmp_path / "run.json")
    assert main(["--load", str(tmp_path / "run.json")]) == 1
    assert "Limits: 1 wrong." in capsys.readouterr().out
    assert main(["--load", __file__]) == 2
    assert capsys.readouterr().err.startswith(f"python -m benchmarks: {__file__} is not a report")
