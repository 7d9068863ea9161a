"""Joins attention over disjoint sets of tokens."""

from collections.abc import Iterable

from latentkv._arguments import Merge
from latentkv._call import require_writable, run
from latentkv._frameworks import Array, framework_of


def merge(
    outs: Iterable[Array], lses: Iterable[Array], *, out: Array | None = None, lse: Array | None = None
) -> tuple[Array, Array]:
    """Merges partial results into `(out, lse)`, the attention over all their tokens.

    Each of `outs` is `[..., R]` and each of `lses` float32 `[...]`, in natural log. An empty part's `lse` is infinite.
    """
    parts, part_lses = list(outs), list(lses)
    if not parts or len(parts) != len(part_lses):
        raise ValueError(f"outs has {len(parts)} parts and lses {len(part_lses)}; both need the same number, 1 or more")
    require_writable("out", out)
    require_writable("lse", lse)
    first = parts[0]
    framework = framework_of("outs[0]", first)
    if out is None:
        out = framework.empty_beside(first, first.shape)
    if lse is None:
        lse = framework.empty_beside(first, first.shape[:-1], "float32")
    run("merge", Merge(parts, part_lses, out, lse))
    return out, lse
