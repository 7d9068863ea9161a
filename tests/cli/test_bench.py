"""`latentkv bench` from end to end, on cases small enough to take no time. No test judges a speed."""

import json
import os
import pty
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import latentkv as lkv
from harness.spec import GPU
from latentkv import FORMATS
from latentkv.bench import probe, suites
from latentkv.bench.cases import Case
from latentkv.bench.clock import Clock
from latentkv.bench.inputs import Inputs, PagedRows
from latentkv.bench.report import AFTER_A_KERNEL, Report, Result, SuiteReport
from latentkv.bench.runner import Runner
from latentkv.cli import main, options

QUICK = ["bench", "--device", "cpu", "--cold-mib", "0", "--seconds", "0"]
TINY = [*QUICK, "--shapes", "2x100", "3x70"]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    lkv.set_threads(0)
    torch.set_num_threads(threads)


@pytest.fixture
def runner():
    return Runner(Clock(CPU, cold_bytes=0, seconds=0), peers=[])


def test_a_run_is_saved_and_shown_again(tmp_path, capsys):
    saved = tmp_path / "run.json"
    assert main([*TINY, "--json", str(saved)]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed

    fields = json.loads(saved.read_text())
    assert fields["format_version"] == 2
    assert fields["card"] in printed
    assert fields["commit"] in printed
    results = Report.load(saved).results
    assert [(r.format, r.name) for r in results] == [
        (f, n) for f in ("bf16", "fp8", "mxfp4") for n in ("2x100", "3x70")
    ]
    for result in results:
        assert 0 < result.error < 4e-3
        assert min(result.us, result.floor_us, result.peak_share, result.peers["PyTorch"].us) > 0
    assert results[0].gbps == pytest.approx((200 * 1152 + 32 * 1088 * 2) / results[0].us / 1e3)

    assert main(["bench", "--load", str(saved)]) == 0
    assert capsys.readouterr().out == printed
    assert main(["bench", "--load", str(saved), "--markdown"]) == 0
    assert "\n| 2x100 | mxfp4 | " in capsys.readouterr().out


def test_a_cpus_plot_has_each_time_over_that_at_the_multiply_add_peak(tmp_path):
    plot = pytest.importorskip("latentkv.bench.plot", reason="needs matplotlib", exc_type=ImportError)
    saved, picture = tmp_path / "run.json", tmp_path / "floor.png"
    assert main([*TINY, "--format", "fp8", "--json", str(saved)]) == 0
    assert main(["bench", "--load", str(saved), "--plot", str(picture)]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    report = Report.load(saved)
    (panel,) = plot.draw(report).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in panel.lines}
    assert lines["latentkv"] == [[r.peak_us, r.us] for r in report.results]
    assert lines["multiply-add peak"] == sorted([r.peak_us, r.peak_us] for r in report.results)
    assert lines["read floor"] == [[r.peak_us, r.floor_us] for r in report.results]


def test_a_gpus_plot_has_each_time_over_its_floor():
    plot = pytest.importorskip("latentkv.bench.plot", reason="needs matplotlib", exc_type=ImportError)
    (panel,) = plot.draw(report_of("H100", long=2.0)).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in panel.lines}
    assert lines == {"latentkv": [[1.0, 2.0]], "read floor": [[1.0, 1.0]]}


@pytest.mark.parametrize(("instruction_set", "gflops"), [("avx2", 60), ("avx512_bf16", 120), ("amx", 900)])
def test_a_cpu_kernel_is_held_against_the_highest_peak_it_could_use(runner, monkeypatch, instruction_set, gflops):
    monkeypatch.setattr(probe, "peak_gflops", lambda _: {"avx2": 60, "avx512": 120, "avx512_bf16": 70, "amx": 900})
    monkeypatch.setattr(probe, "instruction_set_of", lambda _: instruction_set)
    result = runner.run(Case((100,)))
    assert result.peak_us == pytest.approx(100 * 34_816 / gflops / 1e3)
    assert result.peak_share * result.us == pytest.approx(result.floor_us if gflops == 900 else result.peak_us)


def report_of(card, **times):
    """A run with one case in each of these suites."""
    cases = {name: Result(f"{name}-case", "bf16", 1, 64, us=us, floor_us=1.0) for name, us in times.items()}
    measured = [SuiteReport(name, name, [case], []) for name, case in cases.items()]
    return Report("cuda", card, "abc", "2026-01-01", {}, 400, AFTER_A_KERNEL, suites=measured)


def test_saving_a_part_of_a_file_to_itself_loses_nothing(tmp_path):
    saved, part = tmp_path / "run.json", tmp_path / "part.json"
    report_of("H100", long=2.0, wide=3.0).save(saved)
    before = saved.read_bytes()
    assert main(["bench", "--load", str(saved), "--suite", "wide", "--json", str(saved)]) == 0
    assert saved.read_bytes() == before
    for suite in ("wide", "long"):
        assert main(["bench", "--load", str(saved), "--suite", suite, "--json", str(part)]) == 0
    assert Report.load_all(part) == [report_of("H100", wide=3.0, long=2.0)]


def test_a_new_run_keeps_the_earlier_ones_under_their_own_headings(tmp_path, capsys):
    saved, copy = tmp_path / "run.json", tmp_path / "copy.json"
    old, newer = report_of("H100", long=2.0, wide=3.0), report_of("H100", wide=4.0)
    old.save(saved)
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"note": "mine"}))
    newer.save(saved)
    assert main([*TINY, "--no-peers", "--format", "fp8", "--json", str(saved)]) == 0
    latest, *earlier = Report.load_all(saved)
    assert (latest.device, earlier) == ("cpu", [newer, old])
    assert json.loads(saved.read_text())["earlier"][-1]["note"] == "mine"

    capsys.readouterr()
    assert main(["bench", "--load", str(saved), "--json", str(copy)]) == 0
    printed = capsys.readouterr().out
    assert printed.index("H100") < printed.index("long-case") < printed.index(latest.card) < printed.index("2x100")
    assert Report.load_all(copy)[0] == latest
    shown = {suite.name: suite.results[0].us for run in Report.load_all(copy)[1:] for suite in run.suites}
    assert shown == {"long": 2.0, "wide": 4.0}


def test_a_file_that_is_no_report_is_refused_before_measuring(tmp_path, capsys):
    notes = tmp_path / "notes.svg"
    notes.write_text("[1, 2]")
    assert main([*TINY, "--json", str(notes)]) == 2
    assert capsys.readouterr() == (
        "",
        f"latentkv bench: {notes} is not a report from `latentkv bench --json`: report is [1, 2], not a dict\n",
    )
    assert main(["bench", "--load", str(notes), "--plot", str(notes)]) == 2
    assert "it must not be the file of --json or --load" in capsys.readouterr().err
    assert notes.read_text() == "[1, 2]"


@pytest.mark.parametrize(("option", "name"), [("--json", "old.json"), ("--plot", "old.png")])
def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, option, name):
    if option == "--plot":
        pytest.importorskip("matplotlib.figure")  # which writes its font cache now
    source, target = tmp_path / "run.json", tmp_path / name
    report_of("H200", long=2.0).save(source)
    report_of("H100", wide=3.0).save(target)
    before = target.read_bytes()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    command = [sys.executable, "-B", "-c", f"{limit}; import latentkv.cli; raise SystemExit(latentkv.cli.main())"]
    ended = subprocess.run([*command, "bench", "--load", source, option, target], capture_output=True, text=True)
    assert (ended.returncode, "File too large" in ended.stderr) == (2, True)
    assert target.read_bytes() == before
    assert set(tmp_path.iterdir()) == {source, target}


def test_saving_keeps_a_link_a_mode_and_a_pipe(tmp_path):
    target, link, pipe = tmp_path / "run.json", tmp_path / "latest.json", tmp_path / "pipe"
    report = report_of("H100", long=2.0)
    target.touch(0o600)
    link.symlink_to(target)
    report.save(link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, Report.load(target)) == (True, 0o600, report)

    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        report.save(pipe)
        assert reader.read() == target.read_bytes()


def test_with_no_gpu_it_says_so_and_measures_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(options, "gpus", list)
    monkeypatch.setitem(suites.HEADLINE_SHAPES, "cpu", [(1, 64)])
    assert main(["bench", "--cold-mib", "0", "--seconds", "0", "--no-peers"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("No GPU")
    assert "bf16 share of peak" in printed
    assert "not measured" in printed


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "latentkv", *QUICK, "--shapes", "1x64", "--format", "fp8", "--no-peers"]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"geometric mean" not in shown:
            shown += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    assert b"custom: fp8 1x64" in shown


def in_small(case):
    sizes = dict(q_len=min(case.q_len, 9), q_lens=case.q_lens and (1, 0, 9), q_padding=min(case.q_padding, 3))
    return replace(case, lengths=(300, 0, 130), cuda_kernel=None, topk=case.topk and 200, **sizes)


def test_every_kind_of_gpu_case_runs_in_small_on_the_cpu(runner):
    cases = [case for gpu in ("cuda", "hip") for suite in suites.named_suites(["all"], gpu) for case in suite.cases]
    for case in dict.fromkeys(map(in_small, cases)):
        result = runner.run(case)
        assert result.status == "ok", (case, result.note)
        assert (result.mib if case.kind == "workspace" else result.error) is not None


@pytest.mark.parametrize(
    ("call", "ignored", "case"),
    [
        ("decode", "causal", Case((70,), q_len=20, causal=False)),
        ("sparse_decode", "sink", Case.of((70,), "fp8_ds_v4", topk=9, window_format="fp8_ds_v41")),
        ("sparse_decode", "extra", Case.of((70,), "fp8_ds_v4", topk=9, window_format="fp8_ds_v41")),
    ],
)
def test_an_ignored_argument_is_seen(runner, monkeypatch, call, ignored, case):
    right = getattr(lkv, call)
    monkeypatch.setattr(
        lkv, call, lambda *rest, **named: right(*rest, **{k: named[k] for k in named.keys() - {ignored}})
    )
    assert runner.run(case).status == "wrong"


def test_a_wrong_gather_is_seen(runner, monkeypatch):
    gather = lkv.gather
    monkeypatch.setattr(lkv, "gather", lambda cache, slots, out: gather(cache, slots.flip(0), out))
    assert runner.run(Case((70,), kind="gather")).status == "wrong"


@pytest.mark.parametrize(("format", "page_size"), [("fp8_ds_v4", 64), ("fp8_index", 48), ("mxfp4", 64)])
def test_a_long_cache_holds_the_values_that_are_checked_against(format, page_size):
    rows = PagedRows(Case.of((25000,), format, page_size=page_size), CPU, copies=2)
    slots = rows.slots(0)[::7].contiguous()
    assert torch.equal(lkv.gather(rows.caches[1], slots), rows.values(slots).bfloat16())


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_counted_are_the_bytes_in_the_cache(format):
    case = Case.of((128,), format, padded_scales=False)
    cache = Inputs(case, CPU, copies=1).caches[0]
    planes = [cache.data, cache.rope, cache.scale if "mxfp4" in format else None]
    assert sum(plane.nbytes for plane in planes if plane is not None) == 128 * case.row_bytes


@pytest.mark.parametrize("topk", [None, 20])
def test_a_wrong_indexer_is_seen(runner, monkeypatch, topk):
    name = "index_scores" if topk is None else "select"
    right = getattr(lkv, name)
    monkeypatch.setattr(lkv, name, lambda q, weights, *rest, **named: right(q, weights.abs(), *rest, **named))
    assert runner.run(Case.of((99, 70), "fp8_index", topk=topk)).status == "wrong"


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "nvfp4_ds_mla"])
def test_every_format_runs_without_a_rope_part(runner, format):
    result = runner.run(Case.of((70,), format, rope_dim=0))
    assert result.status == "ok", result.note


def test_copies_are_distinct_and_pages_are_shuffled():
    inputs = Inputs(Case((640, 0, 130), "mxfp4"), CPU, copies=3)
    assert len({cache.data.data_ptr() for cache in inputs.caches}) == 3
    assert len({cache.scale.data_ptr() for cache in inputs.caches}) == 3
    assert inputs.caches[0].scale.shape[-1] == 24
    pages = inputs.block_table[inputs.used_entries].tolist()
    assert pages != sorted(pages) == list(range(13))
    assert Clock(CPU, 400 << 20, 0).copies(4 * 1024 * 1152) == 89


@pytest.mark.parametrize(
    "spoil", [lambda out: out.zero_(), lambda out: out.mul_(1.01), lambda out: out[1, 0, 0, 0].fill_(torch.nan)]
)
def test_a_wrong_output_fails_the_run(spoil, monkeypatch, tmp_path):
    decode = lkv.decode
    monkeypatch.setattr(lkv, "decode", lambda *args, **kwargs: spoil(decode(*args, **kwargs)))
    saved = tmp_path / "run.json"
    assert main([*QUICK, "--shapes", "5x70", "--format", "bf16", "--no-peers", "--json", str(saved)]) == 1
    assert [(row.value, row.note) for row in Report.load(saved).suites[0].summaries] == [(None, "wrong")]


@pytest.mark.parametrize(
    ("error", "shown", "status"), [(NotImplementedError, "unsupported", 0), (RuntimeError, "failed", 1)]
)
def test_a_refused_case_is_shown_and_the_rest_go_on(error, shown, status, monkeypatch, capsys):
    decode = lkv.decode

    def refuse_fp8(q, cache, **kwargs):
        if cache.format == "fp8":
            raise error("not today")
        return decode(q, cache, **kwargs)

    monkeypatch.setattr(lkv, "decode", refuse_fp8)
    assert main([*TINY, "--no-peers"]) == status
    printed = capsys.readouterr().out
    assert f"fp8 2x100 {shown}: " in printed
    means = dict(re.findall(r"(\w+) geometric mean, us +(\S+)", printed))
    assert means["fp8"] == shown
    assert float(means["mxfp4"]) > 0


def test_a_forced_kernel_must_be_the_one_that_runs(runner):
    result = runner.run(Case((64,), cuda_kernel="imaginary"))
    assert (result.status, result.us) == ("unsupported", None)
    assert os.environ.get("LATENTKV_CUDA_KERNEL") != "imaginary"


def test_thread_counts_are_restored_and_bounded_by_the_cores(runner):
    lkv.set_threads(3)
    assert runner.run(Case((64,), threads=1)).status == "ok"
    assert lkv.threads() == 3
    assert runner.run(Case((64,), threads=100_000)).status == "skipped"


def test_the_memory_case_sees_an_allocation_that_grows(runner, monkeypatch):
    monkeypatch.setattr(lkv, "decode", lambda *_, seq_lens, **__: torch.ones(int(seq_lens[0]), 16))
    result = runner.run(Case((262144,), kind="memory"))
    if result.status == "skipped":
        pytest.skip(result.note)
    assert result.mib > 12


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("lines", [0, 1, 37, 1001])
def test_the_cpu_floor_reads_every_line(lines, threads):
    words = torch.empty(lines * 8, dtype=torch.int64).random_(generator=torch.Generator().manual_seed(lines))
    checksum = 0
    for word in words.tolist():
        checksum ^= word
    for variant in range(probe.library().lkv_probe_cpu_read_variants()):
        assert probe.library().lkv_probe_cpu_read(variant, words.data_ptr(), words.nbytes, threads) == checksum


def test_the_peak_counts_operations_only_for_known_instruction_sets():
    assert probe.library().lkv_probe_cpu_multiply_add(b"baseline", 10, 1) == 10 * 12 * 4 * 2
    assert probe.library().lkv_probe_cpu_multiply_add(b"abacus", 10, 1) == 0
    kernels = ["cpu_avx2", "cpu_avx512", "cpu_avx512_bf16", "cpu-avx512bf16", "cpu_amx", "cpu_neon"]
    expected = ["avx2", "avx512", "avx512_bf16", "avx512_bf16", "amx", "baseline"]
    assert [probe.instruction_set_of(kernel) for kernel in kernels] == expected


def test_on_a_gpu(tmp_path):
    reason = options.why_unusable(f"{GPU}:0")
    if reason:
        pytest.skip(reason)
    saved = tmp_path / "run.json"
    assert main(["bench", "--device", "cuda", "--shapes", "4x1024", "--json", str(saved)]) == 0
    for result in Report.load(saved).results:
        assert result.status == "ok"
        assert min(result.us, result.floor_us, result.peers["PyTorch"].us) > 0
