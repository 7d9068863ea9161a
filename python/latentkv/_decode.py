"""Attention over the cache, and questions about it. The binding and the C ABI check the arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from latentkv import _native
from latentkv._cache import Cache, not_a_cache
from latentkv._call import DIRECT, call, is_traced, require_writable, split_pair
from latentkv._frameworks import Array, framework_of
from latentkv._workspace import Workspace

# lkv_decode_args.flags
_NOT_CAUSAL = 1
_BATCH_INVARIANT = 2
_VALIDATE = 4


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
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    q_scale: Array | float | None = None,
    sink: Array | None = None,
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
        out: where to write; q's shape with R last.
        lse: where to write the natural log of each softmax's sum; float32, q's shape without the last axis.
        return_lse: return `(out, lse)`.
        workspace: scratch memory. By default the library keeps one for each device and stream.
        q_scale: the scale of an fp8 `q`.
        sink: float32 `[heads]`: one more score, whose value is zero.
        batch_invariant: make each request's bits depend on that request alone.
        validate: on a GPU, wait and raise for bad index values, instead of giving that request NaN.

    Returns:
        `out`, or `(out, lse)`, in the framework of `q`.
    """
    inputs = (q_scale, block_table, seq_lens, kv_indptr, kv_indices, None, qo_indptr, visible, sink)
    numbers = (sm_scale, 0 if max_q_len is None else max_q_len, _flags(causal, batch_invariant, validate))
    return _attend(q, cache, inputs, numbers, out, lse, return_lse, workspace)


def sparse_decode(
    q: Array | Sequence[Array],
    cache: Cache,
    indices: Array,
    *,
    sm_scale: float,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    q_scale: Array | float | None = None,
    sink: Array | None = None,
    batch_invariant: bool = False,
    validate: bool = False,
) -> Any:
    """Like `decode`, but each query token attends its own list of slots.

    `indices` is `[batch, q_len, topk]` or `[tokens, topk]`, as `q` begins. A slot is `page * page_size + offset`, and
    negative ones are skipped.
    """
    if indices is None:
        raise TypeError("indices is None; it must be an array with a row of slots for each query token")
    inputs = (q_scale, None, None, None, None, indices, None, None, sink)
    numbers = (sm_scale, 0, _flags(False, batch_invariant, validate))
    return _attend(q, cache, inputs, numbers, out, lse, return_lse, workspace)


class Explanation(NamedTuple):
    """Which kernel a call takes, and why."""

    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


def explain(q: Array | Sequence[Array], cache: Cache, indices: Array | None = None, **options: Any) -> Explanation:
    """Which kernel `decode`, or with `indices` `sparse_decode`, would take for these arguments, and why."""
    return Explanation(*_ask(_native.explain, q, cache, indices, **options).split("\n", 1))


def workspace_size(q: Array | Sequence[Array], cache: Cache, indices: Array | None = None, **options: Any) -> int:
    """The bytes of `Workspace` that `decode`, or with `indices` `sparse_decode`, needs for these shapes or smaller."""
    return int(_ask(_native.workspace_size, q, cache, indices, **options))


def _flags(causal: bool, batch_invariant: bool, validate: bool) -> int:
    return (
        (0 if causal else _NOT_CAUSAL) | (_BATCH_INVARIANT if batch_invariant else 0) | (_VALIDATE if validate else 0)
    )


def _attend(
    query: Array | Sequence[Array],
    cache: Cache,
    inputs: tuple[Any, ...],
    numbers: tuple[float, int, int],
    out: Array | None,
    lse: Array | None,
    return_lse: bool,
    workspace: Workspace | None,
) -> Any:
    """`inputs` and `numbers` are in the binding's order. Every Python call made here shows in an eager step's time."""
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    if workspace is not None and not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is of type {type(workspace).__name__}; it must be a latentkv.Workspace")
    q, q_rope = split_pair("q", query)
    traced = is_traced(q)
    if out is None:
        framework = framework_of("q", q)
        dtype = "bfloat16" if q.dtype.itemsize == 1 else None
        out = framework.empty_beside(q, (*q.shape[:-1], cache.latent_dim), dtype)
    elif not traced and type(out) not in DIRECT:
        require_writable("out", out)
    if lse is not None and not traced:
        require_writable("lse", lse)
    elif lse is None and return_lse:
        lse = framework_of("q", q).empty_beside(q, q.shape[:-1], "float32")

    data, scale, rope = cache._arrays
    arrays = (q, q_rope, out, lse, None if workspace is None else workspace.data, data, scale, rope)
    if traced:
        from latentkv._torch_ops import trace_decode

        trace_decode(*arrays, *inputs, *cache._numbers, *numbers)
    else:
        call(_native.decode, arrays + inputs, cache._numbers + numbers)
    return (out, lse) if return_lse else out


def _ask(
    question: Callable[..., Any],
    q: Array | Sequence[Array],
    cache: Cache,
    indices: Array | None,
    *,
    sm_scale: float = 1.0,
    block_table: Array | None = None,
    seq_lens: Array | None = None,
    kv_indptr: Array | None = None,
    kv_indices: Array | None = None,
    qo_indptr: Array | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    visible: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    workspace: Workspace | None = None,
    q_scale: Array | float | None = None,
    sink: Array | None = None,
    batch_invariant: bool = False,
    validate: bool = False,
) -> Any:
    """Takes all of decode's arguments, so that one set serves both, though no answer depends on some."""
    del return_lse, workspace
    if not isinstance(cache, Cache):
        raise not_a_cache(cache)
    inputs = (q_scale, block_table, seq_lens, kv_indptr, kv_indices, indices, qo_indptr, visible, sink)
    numbers = (sm_scale, 0 if max_q_len is None else max_q_len, _flags(causal, batch_invariant, validate))
    return call(question, (*split_pair("q", q), out, lse, None, *cache._arrays, *inputs), cache._numbers + numbers)
