"""Attention over the cache, and questions about it. The binding and the C ABI check the arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from latentkv._arguments import BATCH_INVARIANT, LSE_WITHOUT_SINK, NOT_CAUSAL, VALIDATE, Decode
from latentkv._cache import Cache, check_size, not_a_cache
from latentkv._call import call, require_writable, run, split_pair
from latentkv._frameworks import Array, framework_of
from latentkv._workspace import Workspace, bytes_of


def decode(
    q: Array | Sequence[Array],
    cache: Cache,
    *,
    sm_scale: float,
    block_table: Array | None = None,
    seq_lens: Array | None = None,
    kv_indptr: Array | None = None,
    kv_indices: Array | None = None,
    qo_indptr: Array | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    visible: Array | None = None,
    window: int | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    q_scale: Array | float | None = None,
    sink: Array | None = None,
    sink_in_lse: bool = True,
    batch_invariant: bool = False,
    validate: bool = False,
) -> Any:
    """For each query token and head, `softmax(sm_scale * q @ rows.T) @ rows[:, :R]` over its request's rows.

    Address the cache with `block_table` and `seq_lens`, or with `kv_indptr` and optionally `kv_indices` and `seq_lens`.

    Args:
        q: `[batch, q_len, heads, R + P]` or `[tokens, heads, R + P]`, whole or as (latent, rope).
        cache: the rows to attend.
        sm_scale: the model's softmax scale, such as 0.1352 for DeepSeek V3.
        block_table: `[batch, pages a request]`.
        seq_lens: `[batch]`, in tokens, the new ones included. Without it a request fills its `kv_indptr` pages.
        kv_indptr: `[batch + 1]`, in pages: each request's range of `kv_indices`, or else of the cache itself.
        kv_indices: page numbers.
        qo_indptr: `[batch + 1]`: each request's range of q's tokens. Without it, a request has `q_len` tokens, or one.
        max_q_len: the longest range in `qo_indptr`. It only helps to choose a kernel.
        causal: of a request's n query tokens, token i sees all but the last n - 1 - i rows.
        visible: how many rows each query token sees, in place of the causal rule.
        window: each query token attends at most the last so many rows that it sees. Older table entries are never used.
        out: where to write; q's shape with R last.
        lse: where to write the natural log of each softmax's sum; float32, q's shape without the last axis.
        return_lse: return `(out, lse)`.
        workspace: scratch memory. By default the library lends one that no overlapping call has.
        q_scale: the scale of an fp8 `q`.
        sink: float32 `[heads]`: one more score, whose value is zero.
        sink_in_lse: whether `lse` counts the sink. FlashMLA's doesn't.
        batch_invariant: make each request's bits depend on that request alone.
        validate: on a GPU, wait and raise for bad index values, instead of giving that request NaN.

    Returns:
        `out`, or `(out, lse)`, in the framework of `q`.
    """
    out, lse = _results(q, cache, out, lse, return_lse)
    arguments = Decode(
        *_operands(q, cache, out, lse, workspace),
        q_scale=q_scale,
        block_table=block_table,
        seq_lens=seq_lens,
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        qo_indptr=qo_indptr,
        visible=visible,
        sink=sink,
        format=cache._numbers[0],
        latent_dim=cache._numbers[1],
        sm_scale=sm_scale,
        max_q_len=0 if max_q_len is None else max_q_len,
        flags=_flags(causal, batch_invariant, validate, sink_in_lse),
        window=0 if window is None else check_size("window", window, 1),
    )
    run("decode", arguments, cache._history)
    return (out, lse) if return_lse else out


def sparse_decode(
    q: Array | Sequence[Array],
    cache: Cache,
    indices: Array,
    *,
    sm_scale: float,
    lengths: Array | None = None,
    extra: Sequence[Any] | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    q_scale: Array | float | None = None,
    sink: Array | None = None,
    sink_in_lse: bool = True,
    batch_invariant: bool = False,
    validate: bool = False,
) -> Any:
    """Like `decode`, but each query token attends its own list of slots.

    `indices` is `[batch, q_len, topk]` or `[tokens, topk]`, as `q` begins. A slot is `page * page_size + offset`, and
    negative ones are skipped.

    Args:
        lengths: `indices`' shape without the last axis. Only that prefix of each list counts; the rest is never read.
        extra: `(cache, indices)` or `(cache, indices, lengths)`: a second cache of the same widths, in any format and
            page size, under the same softmax.
    """
    if indices is None:
        raise TypeError("indices is None; it must be an array with a row of slots for each query token")
    out, lse = _results(q, cache, out, lse, return_lse)
    arguments = Decode(
        *_operands(q, cache, out, lse, workspace),
        q_scale=q_scale,
        indices=indices,
        sink=sink,
        format=cache._numbers[0],
        latent_dim=cache._numbers[1],
        sm_scale=sm_scale,
        flags=_flags(False, batch_invariant, validate, sink_in_lse),
        lengths=lengths,
        **_extra_fields(extra),
    )
    run("decode", arguments, cache._history if extra is None or extra[0]._history is None else extra[0]._history)
    return (out, lse) if return_lse else out


class Explanation(NamedTuple):
    """Which kernel a call takes, and why."""

    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


def explain(q: Array | Sequence[Array], cache: Cache, indices: Array | None = None, **options: Any) -> Explanation:
    """Which kernel `decode`, or with `indices` `sparse_decode`, would take for these arguments, and why."""
    return Explanation(*_ask("explain", q, cache, indices, **options).split("\n", 1))


def workspace_size(q: Array | Sequence[Array], cache: Cache, indices: Array | None = None, **options: Any) -> int:
    """The bytes of `Workspace` that `decode`, or with `indices` `sparse_decode`, needs for these shapes or smaller."""
    return int(_ask("workspace_size", q, cache, indices, **options))


def _flags(causal: bool, batch_invariant: bool, validate: bool, sink_in_lse: bool) -> int:
    return (
        (0 if causal else NOT_CAUSAL)
        | (BATCH_INVARIANT if batch_invariant else 0)
        | (VALIDATE if validate else 0)
        | (0 if sink_in_lse else LSE_WITHOUT_SINK)
    )


def _extra_fields(extra: Sequence[Any] | None) -> dict[str, Any]:
    if extra is None:
        return {}
    if not isinstance(extra, tuple | list) or len(extra) not in (2, 3):
        given = f"a sequence of {len(extra)}" if isinstance(extra, tuple | list) else f"of type {type(extra).__name__}"
        raise TypeError(f"extra is {given}; it must be (cache, indices) or (cache, indices, lengths)")
    cache = extra[0]
    if not isinstance(cache, Cache):
        raise not_a_cache(cache, "extra[0]")
    return {
        "extra_data": cache.data,
        "extra_scale": cache.scale,
        "extra_rope": cache.rope,
        "extra_format": cache._numbers[0],
        "extra_latent_dim": cache.latent_dim,
        "extra_indices": extra[1],
        "extra_lengths": extra[2] if len(extra) == 3 else None,
    }


def _results(
    query: Array | Sequence[Array], cache: Cache, out: Array | None, lse: Array | None, return_lse: bool
) -> tuple[Array, Array | None]:
    """The arrays that a call writes to: the caller's, or new ones."""
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    if out is not None:
        require_writable("out", out)
    if lse is not None:
        require_writable("lse", lse)
    if out is None or (lse is None and return_lse):
        q = split_pair("q", query)[0]
        framework = framework_of("q", q)
        rows = tuple(q.shape)[:-1]  # PyTorch's own type of shape is slow to slice
        if out is None:
            out = framework.empty_beside(q, (*rows, cache._numbers[1]), "bfloat16" if q.dtype.itemsize == 1 else None)
        if lse is None and return_lse:
            lse = framework.empty_beside(q, rows, "float32")
    return out, lse


def _operands(
    query: Array | Sequence[Array], cache: Cache, out: Array | None, lse: Array | None, workspace: Workspace | None
) -> tuple[Array, Array, Array, Array, Array, Array, Array, Array]:
    """The fields of `Decode` that have no default."""
    return (*split_pair("q", query), out, lse, bytes_of(workspace), *cache._arrays)


def _ask(
    question: str,
    q: Array | Sequence[Array],
    cache: Cache,
    indices: Array | None,
    *,
    max_q_len: int | None = None,
    causal: bool = True,
    window: int | None = None,
    extra: Sequence[Any] | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    batch_invariant: bool = False,
    validate: bool = False,
    sink_in_lse: bool = True,
    **fields: Any,
) -> Any:
    """Takes all of decode's arguments, so that one set serves both, though no answer depends on some."""
    del return_lse, workspace
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    arguments = Decode(
        *_operands(q, cache, out, lse, None),
        indices=indices,
        format=cache._numbers[0],
        latent_dim=cache._numbers[1],
        max_q_len=0 if max_q_len is None else max_q_len,
        flags=_flags(causal, batch_invariant, validate, sink_in_lse),
        window=0 if window is None else check_size("window", window, 1),
        **_extra_fields(extra) | fields,
    )
    return call(question, arguments)
