"""Suites, summaries and saved reports: the parts of the benchmark that measure nothing."""

import json
import re
import shutil
from operator import methodcaller
from pathlib import Path

import pytest

from latentkv.bench.cases import Case, log_normal_lengths
from latentkv.bench.metrics import Metric
from latentkv.bench.report import AFTER_A_KERNEL, PeerResult, Report, Result, SuiteReport, Summary
from latentkv.bench.suites import named_suites
from latentkv.cli import main

VERSION_1 = Path(__file__).with_name("report_version_1.json")  # as latentkv 0.1.0 saved it
A, B, C = (Case((length,)) for length in (1, 2, 3))


def timed(us, **fields):
    return Result("1x1", "bf16", 1, 1, us=us, **fields)


@pytest.mark.parametrize(
    ("metric", "value", "note"),
    [
        (Metric("", [A, B]), 4, ""),
        (Metric("", [A, B], combine=max), 8, ""),
        (Metric("", [B], baseline=[A]), 4, ""),
        (Metric("", [B], baseline=[A], allowance=3), 2.5, ""),
        (Metric("", [A], quantity=methodcaller("speedup", "PyTorch")), 3, ""),
        (Metric("", [A, B], quantity=methodcaller("speedup", "PyTorch")), None, "not measured"),
        (Metric("", [A, C]), None, "wrong"),
        (Metric("", [A], baseline=[C]), None, "wrong"),
    ],
)
def test_summaries(metric, value, note):
    results = {A: timed(2, peers={"PyTorch": PeerResult(6)}), B: timed(8), C: timed(1, status="wrong")}
    summary = metric.summarize(results)
    assert (summary.value, summary.note) == (pytest.approx(value), note)


def test_the_best_peer_is_unknown_if_one_failed():
    peers = {"slow": PeerResult(8), "fast": PeerResult(3)}
    assert timed(2, peers=peers).least_speedup == 1.5
    assert timed(2, peers={**peers, "broken": PeerResult(note="ImportError")}).least_speedup is None


def test_the_headline_has_eight_shapes_in_three_formats():
    assert len(named_suites(["headline"], "cuda")[0].cases) == 24


@pytest.mark.parametrize("device", ["cuda", "hip", "cpu"])
def test_a_name_and_a_format_tell_cases_apart(device):
    cases = {case for suite in named_suites(["all"], device) for case in suite.cases}
    assert len({(case.name, case.format) for case in cases}) == len(cases)


def test_ragged_batches_are_held_against_the_same_tokens():
    for metric in named_suites(["ragged"], "cuda")[0].metrics:
        (ragged,), (equal,) = metric.cases, metric.baseline
        assert (ragged.batch, sum(ragged.lengths)) == (equal.batch, sum(equal.lengths))
    assert sum(log_normal_lengths(7, 3)) == 21


@pytest.mark.parametrize(("power", "value"), [(1, 1), (4 / 3, 2)])
def test_the_linear_suite_gives_1_only_for_time_that_grows_linearly(power, value):
    (suite,) = named_suites(["linear"], "cuda")
    largest = {(case.format, case.batch, case.lengths[0]) for metric in suite.metrics for case in metric.cases}
    assert largest == {(f, *shape) for f in ("bf16", "fp8", "mxfp4") for shape in ((1, 2**20), (4096, 1024))}
    results = {c: Result(c.name, c.format, c.batch, sum(c.lengths), us=sum(c.lengths) ** power) for c in suite.cases}
    for metric in suite.metrics:
        assert metric.summarize(results).value == pytest.approx(value)


def test_the_work_of_a_case():
    assert Case((1,)).flops == 34_816
    assert Case((3,), q_len=4).flops == 6 * 34_816
    assert Case((3, 5), q_lens=(4, 1), causal=False).flops == 17 * 34_816
    assert Case.of((999,), "nvfp4_ds_v41", topk=512, window_format="fp8_ds_v41").cache_bytes == 512 * 288 + 128 * 528
    sparse = Case((8192, 100), "fp8_ds_mla", heads=128, q_len=2, topk=2048)
    assert sparse.bytes_moved == 2 * 2148 * 656 + 512 * 1088 * 2
    assert sparse.flops == 2 * 2148 * 128 * 2176


@pytest.fixture
def saved(tmp_path):
    suite = SuiteReport("long", "", [timed(2.0, floor_us=1.0)], [Summary("bf16, us", 2.0)])
    report = Report("cuda", "NVIDIA H100", "abc", "2026-01-01", {}, 400, AFTER_A_KERNEL, suites=[suite])
    report.save(tmp_path / "run.json")
    assert Report.load(tmp_path / "run.json") == report
    return tmp_path / "run.json"


def test_a_saved_gpu_run_is_shown_anywhere(saved, capsys):
    assert main(["bench", "--load", str(saved), "--suite", "long", "--markdown", "--targets-only"]) == 0
    printed = capsys.readouterr().out
    assert "| bf16, us | 2.000 |" in printed
    assert "1x1" not in printed


def test_a_version_1_file_is_shown_with_its_ratios_and_no_verdict(capsys):
    assert main(["bench", "--load", str(VERSION_1), "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert "| 1x8192 | fp8 | 6118.2 | 895.0 | 6.84 |" in printed
    assert "| fp8 speed over PyTorch | 2.272 |" in printed
    assert "| fp8 speed over vLLM, worst shape | not measured |" in printed
    assert not re.search(r"\b(met|missed|limit)\b", printed)


@pytest.mark.parametrize(("kernel", "peak_us"), [("cpu_amx", 8192 * 34_816 / 993.55e3), ("cpu_avx2", 6118.2 * 0.14628)])
def test_a_version_1_file_gives_the_time_at_the_peak(tmp_path, kernel, peak_us):
    (tmp_path / "run.json").write_text(VERSION_1.read_text().replace("cpu_amx", kernel))
    assert Report.load(tmp_path / "run.json").results[0].peak_us == pytest.approx(peak_us, rel=1e-4)


def test_saving_to_a_version_1_file_keeps_what_it_held(saved, tmp_path):
    old = shutil.copy(VERSION_1, tmp_path / "old.json")
    Report.load(saved).save(old)
    assert Report.load_all(old) == [Report.load(saved), Report.load(VERSION_1)]
    kept, original = json.loads(old.read_text())["earlier"][0], json.loads(VERSION_1.read_text())
    assert kept["suites"][0]["verdicts"] == original["suites"][0]["verdicts"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-20], "is not a report"),
        (lambda text: "[]", "report is [], not a dict"),
        (lambda text: json.dumps({**json.loads(text), "format_version": 3}), "its format_version is 3"),
        (lambda text: json.dumps({**json.loads(text), "format_version": 1}), "report.suites[0].verdicts is None"),
        (lambda text: json.dumps({**json.loads(text), "earlier": [7]}), "report.earlier[0] is 7"),
        (lambda text: text.replace('"us": 2.0', '"us": "fast"'), "report.suites[0].results[0].us is 'fast'"),
        (lambda text: text.replace('"us": 2.0', '"us": NaN'), "us is nan"),
        (lambda text: text.replace('"card"', '"chip"'), "report.card is None"),
    ],
)
def test_a_damaged_report_is_named(spoil, message, saved, capsys):
    saved.write_text(spoil(saved.read_text()))
    assert main(["bench", "--load", str(saved)]) == 2
    assert message in capsys.readouterr().err
