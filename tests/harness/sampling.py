"""The pytest plugin behind `--one-in=N`, which runs every Nth selected test and moves on by one with each commit."""

import subprocess
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run only every Nth of the selected tests")
    parser.addoption("--turn", type=int, metavar="K", help="which of the N samples, from 0 (default: by the commit)")


def count_commits(root):
    """None outside a checkout, and in a shallow one, where every commit would give the same count."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout.strip()

    try:
        if (root / ".git").exists() and git("rev-parse", "--is-shallow-repository") == "false":
            return int(git("rev-list", "--count", "HEAD"))
    except (OSError, subprocess.CalledProcessError):
        pass
    return None


def digest_sources(root):
    """Stands in for the count of commits: it is the same for the same code, and changes with the code."""
    digest = 0
    for path in sorted(path for folder in ("src", "python", "tests") for path in (root / folder).rglob("*")):
        if path.suffix in (".py", ".cpp", ".hpp", ".cu", ".cuh"):
            digest = zlib.crc32(path.read_bytes(), digest)
    return digest


def pytest_configure(config):
    option, root = config.option, config.rootpath
    if option.one_in < 1:
        raise pytest.UsageError(f"--one-in is {option.one_in}; it must be at least 1")
    if hasattr(config, "workerinput"):
        option.turn = config.workerinput["turn"]
    elif option.turn is None:
        option.turn = (count_commits(root) or digest_sources(root)) % option.one_in if option.one_in > 1 else 0
    elif not 0 <= option.turn < option.one_in:
        raise pytest.UsageError(
            f"--turn is {option.turn}; with --one-in={option.one_in} it must be 0 to {option.one_in - 1}"
        )


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """xdist's workers are told the turn, so that they agree even if a commit is made while they start."""
    node.workerinput["turn"] = node.config.option.turn


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    one_in, turn = config.option.one_in, config.option.turn
    config.hook.pytest_deselected(items=[item for index, item in enumerate(items) if index % one_in != turn])
    items[:] = items[turn::one_in]


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session):
    """Not in the header, which --quiet hides, nor in the summary, which a run that hangs never reaches."""
    option, terminal = session.config.option, session.config.pluginmanager.get_plugin("terminalreporter")
    if option.one_in > 1 and terminal:
        terminal.write_line(f"To run this sample again: --one-in={option.one_in} --turn={option.turn}")
