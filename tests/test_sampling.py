"""`--one-in=N`, on a project of six tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.sampling import count_commits, digest_sources


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "tests").mkdir(parents=True)
    (root / "pytest.ini").touch()
    (root / "tests/test_six.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(6)))
    return root


def git(root, *arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *settings, *arguments], cwd=root, check=True, capture_output=True)


def commit(root):
    git(root, "init")
    git(root, "commit", "--allow-empty", "--message=next")


def run_pytest(root, *options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "harness.sampling", "--quiet", "-rp", *options]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def sample(root, *options):
    """The tests that ran, and the options that were printed."""
    done = run_pytest(root, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    (again,) = re.findall(r"To run this sample again: (.*)", done.stdout)
    return sorted(map(int, re.findall(r"PASSED .*test_(\d)", done.stdout))), again.split()


def test_each_test_has_one_turn_in_n_commits_and_the_printed_options_repeat_it(project):
    samples = []
    for _ in range(3):
        commit(project)
        samples.append(sample(project, "--one-in=3"))
    assert [tests for tests, _ in samples] == [[1, 4], [2, 5], [0, 3]]
    assert sample(project, *samples[0][1]) == samples[0]


def test_xdist_workers_take_the_same_sample_of_the_selected_tests(project):
    pytest.importorskip("xdist")
    commit(project)
    assert sample(project, "--one-in=2", "-k", "not test_0", "-p", "xdist.plugin", "--numprocesses=2")[0] == [2, 4]


def test_outside_a_checkout_the_sample_follows_the_sources(project):
    commit(project.parent)  # another project's history, which doesn't move with ours
    before = digest_sources(project)
    assert sample(project, "--one-in=3")[0] == [before % 3, before % 3 + 3]
    assert (count_commits(project), digest_sources(project)) == (None, before)
    (project / "tests/helper.py").write_text("changed = True\n")
    assert digest_sources(project) != before


def test_a_shallow_clone_is_not_counted(project, tmp_path):
    commit(project)
    commit(project)
    git(tmp_path, "clone", "--depth=1", project.as_uri(), "shallow")
    assert (count_commits(project), count_commits(tmp_path / "shallow")) == (2, None)


@pytest.mark.parametrize(
    ("options", "message"), [("--one-in=0", "--one-in is 0"), ("--one-in=3 --turn=3", "it must be 0 to 2")]
)
def test_a_bad_option_is_named(project, options, message):
    done = run_pytest(project, *options.split())
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in done.stderr
