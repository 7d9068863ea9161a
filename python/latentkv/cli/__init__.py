"""The `latentkv` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

import latentkv
from latentkv.cli import bench, info, verify


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 where a result was wrong or a call failed, 2 where the command can't be done."""
    parser = argparse.ArgumentParser(prog="latentkv", description="MLA decode attention over a paged cache.")
    parser.add_argument("--version", action="version", version=f"latentkv {latentkv.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in (("bench", bench), ("verify", verify), ("info", info)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_options(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(argv)
    return exit_status(options.run, options, f"latentkv {options.command}")


def exit_status(run: Callable[[argparse.Namespace], int], options: argparse.Namespace, program: str) -> int:
    """Runs a command, and turns what it raises into a message and a status."""
    try:
        return run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = None  # so that Python does not try to flush it again
        return 141
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        print(f"{program}: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
