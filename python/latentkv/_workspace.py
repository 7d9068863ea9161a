"""Scratch memory that the caller owns."""

from latentkv._arguments import PrepareWorkspace
from latentkv._cache import check_size
from latentkv._call import run
from latentkv._frameworks import Array, Device, default_framework


class Workspace:
    """Scratch memory for one call at a time; `workspace_size` says how much a call needs.

    Making one waits for the current stream. It is then ready on any stream, and each call leaves it so.
    """

    __slots__ = ("_data", "_framework")

    def __init__(self, nbytes: int, device: object = "cpu") -> None:
        place = Device.parse(device)
        self._framework = default_framework(place)
        self._data = self._framework.empty((check_size("nbytes", nbytes),), "uint8", place)
        run("workspace_prepare", PrepareWorkspace(self._data))

    @property
    def data(self) -> Array:
        """Its bytes, as a uint8 array."""
        return self._data

    @property
    def nbytes(self) -> int:
        return int(self._data.shape[0])

    @property
    def address(self) -> int:
        return self._framework.address(self._data)

    def __repr__(self) -> str:
        return f"<Workspace of {self.nbytes} bytes>"


def bytes_of(workspace: Workspace | None) -> Array | None:
    if workspace is None:
        return None
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is of type {type(workspace).__name__}; it must be a latentkv.Workspace")
    return workspace.data
