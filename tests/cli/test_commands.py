"""`latentkv verify`, `latentkv info`, and what the command line says to bad options and missing packages."""

import json
import subprocess
import sys

import numpy as np
import pytest

import latentkv as lkv
from latentkv.cli import main, options
from latentkv.verify.checks import CHECKS, run_check


def without_torch(*arguments):
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('latentkv', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False)


def test_verify_passes_without_pytorch():
    done = without_torch("verify")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("Passed: 194 ok")
    assert all(check in done.stdout for check in CHECKS)


def test_info_works_without_pytorch():
    done = without_torch("info", "--format", "mxfp4")
    assert done.returncode == 0, done.stderr
    assert "cpu mxfp4: " in done.stdout
    assert "refused" not in done.stdout


def test_bench_asks_for_pytorch():
    done = without_torch("bench")
    assert done.returncode == 2
    assert "pip install torch" in done.stderr


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda out, lse: (out * 1.01, lse), "error is"),
        (lambda out, lse: (np.where(np.arange(len(out))[:, None, None, None] == 1, np.nan, out), lse), "error is inf"),
        (lambda out, lse: (out, lse + 0.02), "lse is off"),
        (lambda out, lse: (out, np.abs(lse)), "lse is off"),
    ],
)
def test_verify_sees_a_wrong_result(spoil, note, monkeypatch):
    decode = lkv.decode
    monkeypatch.setattr(lkv, "decode", lambda *args, **kwargs: spoil(*decode(*args, **kwargs)))
    finding = run_check("ragged and empty", "fp8", "cpu")
    assert finding.status == "wrong"
    assert note in finding.note


def test_verify_exits_with_1_on_a_miss(monkeypatch, capsys):
    monkeypatch.setattr(lkv, "append", lambda *_: None)
    assert main(["verify", "--device", "cpu", "--format", "fp8"]) == 1
    assert "append does not write what quantize does" in capsys.readouterr().out


def test_a_gpu_that_cannot_be_reached_is_named(monkeypatch, capsys):
    monkeypatch.setattr(options, "gpus", lambda: ["cuda:0"])
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["verify", "--format", "fp8"]) == 0
    assert "cuda:0 was NOT checked: PyTorch is needed" in capsys.readouterr().out
    assert main(["info"]) == 0
    assert "cuda:0: not explained" in capsys.readouterr().out
    assert main(["verify", "--device", "cuda"]) == 2


def test_info_gives_what_explain_does(capsys):
    assert main(["info", "--device", "cpu", "--json", "--shape", "1x64", "--format", "fp32", "--heads", "3"]) == 0
    printed = json.loads(capsys.readouterr().out)
    q, cache = np.zeros((1, 1, 3, 576), np.float32), lkv.Cache(np.zeros((1, 64, 576), np.float32))
    choice = lkv.explain(q, cache, sm_scale=1.0, block_table=np.zeros((1, 1), np.int32), seq_lens=np.ones(1, np.int32))
    assert [(call["kernel"], call["reason"]) for call in printed["calls"]] == [(choice.kernel, choice.reason)]
    assert printed["system"] == lkv.system_info()


def test_info_tells_why_a_call_is_refused(capsys):
    assert main(["info", "--device", "cpu", "--format", "bf16", "--latent-dim", "100"]) == 0
    assert "cpu bf16: refused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --shapes 4", "'4' is not BATCHxLENGTH"),
        ("bench --shapes 0x5", "'0' is not a whole number from 1"),
        ("bench --seconds nan", "'nan' is not a finite number"),
        ("bench --suite headline --heads 8", "--suite has fixed cases"),
        ("bench --lengths 0 0", "at least one must be positive"),
        ("bench --json /no/such/folder/run.json", "cannot be written"),
        ("bench --plot floor.txt", "must end in .png"),
        ("bench --load /no/such/run.json", "No such file"),
        ("bench --load run.json --shapes 1x1", "--load measures nothing"),
        ("info --shape 65536x1 --heads 2000000000", "Unable to allocate"),
        ("info --device tpu", "'tpu' is not cpu, cuda, cuda:N, hip or hip:N"),
        ("verify --device cuda:99", ":99, but this build of latentkv sees only cpu"),
        ("verify --format int3", "invalid choice"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments.split()))
    assert message in capsys.readouterr().err
