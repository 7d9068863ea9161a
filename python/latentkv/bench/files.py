"""Writes a file so that a crash or a full disk leaves what it held."""

import os
import shutil
import tempfile
from pathlib import Path


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, holds nothing to keep and must not be replaced."""
    return path.exists() and not path.is_file()


def can_replace(path: Path) -> bool:
    if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
        return False
    folder = path.resolve().parent
    return _is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))


def replace(path: Path, content: bytes) -> None:
    if _is_stream(path):
        path.write_bytes(content)
        return
    target = path.resolve()  # a link stays a link
    with tempfile.TemporaryDirectory(prefix=".latentkv-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
