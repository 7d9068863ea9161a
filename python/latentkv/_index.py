"""A sparse model's indexer, which scores a request's keys and selects the tokens to attend."""

from typing import Any

from latentkv._arguments import NOT_CAUSAL, POSITIONS, VALIDATE, Index
from latentkv._cache import Cache, check_size, not_a_cache
from latentkv._call import call, require_writable, run
from latentkv._frameworks import Array, framework_of
from latentkv._workspace import Workspace, bytes_of


def index_scores(
    q: Array,
    weights: Array,
    keys: Cache,
    *,
    block_table: Array | None = None,
    seq_lens: Array | None = None,
    kv_indptr: Array | None = None,
    kv_indices: Array | None = None,
    qo_indptr: Array | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    visible: Array | None = None,
    out: Array | None = None,
    workspace: Workspace | None = None,
    validate: bool = False,
) -> Array:
    """For each query token and each key that it sees, `sum over heads of weight * max(0, q . key)`.

    The keys are addressed, and the options work, as in `decode`.

    Args:
        q: `[batch, q_len, heads, 128]` or `[tokens, heads, 128]`, in bfloat16 or float8_e4m3fn.
        weights: float32, q's shape without the last axis. An fp8 query's scale is folded in.
        keys: a cache in `fp8_index` or `mxfp4_index`.
        out: where to write: float32, with q's axes before the heads, then at least as many keys as any token sees.

    Returns:
        The scores, by default with a column for each token of the table. They are unwritten past what a token sees.
    """
    if not isinstance(keys, Cache):
        raise not_a_cache(keys, "keys")
    if out is None:
        out = _token_rows(q, (_table_pages(keys, block_table, kv_indices) * keys.page_size,), "float32")
    require_writable("out", out)
    arrays = (q, weights, out, None, None, bytes_of(workspace), *keys._arrays)
    addressing = (block_table, seq_lens, kv_indptr, kv_indices, qo_indptr, visible)
    run("index", Index(*arrays, *keys._numbers, *addressing, max_q_len or 0, _flags(causal, validate)), keys._history)
    return out


def select(
    q: Array,
    weights: Array,
    keys: Cache,
    topk: int,
    *,
    block_table: Array | None = None,
    seq_lens: Array | None = None,
    kv_indptr: Array | None = None,
    kv_indices: Array | None = None,
    qo_indptr: Array | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    visible: Array | None = None,
    positions: bool = False,
    out: Array | None = None,
    counts: Array | None = None,
    workspace: Workspace | None = None,
    validate: bool = False,
) -> tuple[Array, Array]:
    """The `topk` best keys that each query token sees, by the scores of `index_scores`, whose arguments it takes.

    A tie goes to the earlier key, and a NaN score counts as lowest.

    Args:
        positions: give places in the request, not slots.
        out: where to write the chosen keys: int32, with q's axes before the heads, then `topk`.
        counts: where to write how many each token has: int32, without that last axis.

    Returns:
        `(chosen, counts)`, ready for `sparse_decode(..., chosen, lengths=counts)`. Each list is in the order of its
        keys' positions, padded with -1.
    """
    if not isinstance(keys, Cache):
        raise not_a_cache(keys, "keys")
    topk = check_size("topk", topk)
    out = _token_rows(q, (topk,), "int32") if out is None else out
    counts = _token_rows(q, (), "int32") if counts is None else counts
    framework_of("out", out)
    if tuple(out.shape[-1:]) != (topk,):
        raise ValueError(f"out has shape {list(out.shape)}; its last axis must be topk, {topk}")
    require_writable("out", out)
    require_writable("counts", counts)
    arrays = (q, weights, None, out, counts, bytes_of(workspace), *keys._arrays)
    addressing = (block_table, seq_lens, kv_indptr, kv_indices, qo_indptr, visible)
    flags = _flags(causal, validate) | (POSITIONS if positions else 0)
    run("index", Index(*arrays, *keys._numbers, *addressing, max_q_len or 0, flags), keys._history)
    return out, counts


def index_workspace_size(
    q: Array,
    weights: Array,
    keys: Cache,
    topk: int | None = None,
    *,
    max_q_len: int | None = None,
    causal: bool = True,
    **addressing: Any,
) -> int:
    """The bytes of `Workspace` that `index_scores`, or with `topk` `select`, needs for these shapes or smaller."""
    if not isinstance(keys, Cache):
        raise not_a_cache(keys, "keys")
    chosen = None if topk is None else _token_rows(q, (check_size("topk", topk),), "int32")
    arrays = (q, weights, None, chosen, None, None, *keys._arrays)
    arguments = Index(*arrays, *keys._numbers, max_q_len=max_q_len or 0, flags=_flags(causal, False), **addressing)
    return int(call("index_workspace_size", arguments))


def _flags(causal: bool, validate: bool) -> int:
    return (0 if causal else NOT_CAUSAL) | (VALIDATE if validate else 0)


def _token_rows(q: Array, row: tuple[int, ...], dtype: str) -> Array:
    """A new array with a row for each query token."""
    return framework_of("q", q).empty_beside(q, (*tuple(q.shape)[:-2], *row), dtype)


def _table_pages(keys: Cache, block_table: Array | None, kv_indices: Array | None) -> int:
    """The most pages that a request can have."""
    for name, table in (("block_table", block_table), ("kv_indices", kv_indices)):
        if table is not None:
            framework_of(name, table)
            pages: int = table.shape[-1] if table.ndim else 0
            return pages
    return keys.pages
