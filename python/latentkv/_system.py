"""This build on this machine."""

import json
from typing import Any

from latentkv import _native


def system_info() -> dict[str, Any]:
    """The `version` and `commit` of this build, and what its `cpu`, `cuda` and `hip` back ends find.

    A back end that was not built is None.
    """
    info: dict[str, Any] = json.loads(_native.describe_system())
    return info


def set_threads(count: int) -> None:
    """Sets how many threads a CPU call uses, for the whole process. 0 follows OpenMP again."""
    _native.set_threads(count)


def threads() -> int:
    """How many threads a CPU call from this thread would use."""
    return int(_native.threads())
