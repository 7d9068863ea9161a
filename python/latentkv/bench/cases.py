"""One thing to measure, and the bytes and arithmetic that it costs at the least."""

import math
import random
from dataclasses import dataclass
from typing import Any, Literal

from latentkv._formats import INDEX_FORMATS, layout_of, widths_of

MX_BLOCK = 32
WINDOW = 128  # the recent rows that DeepSeek V4 attends

# decode: time on the device. host: time that an eager decode holds its caller. append: time on the device.
# workspace: the size that decode asks for. memory: how far a decode raises the process's peak.
# index: time of the indexer's scores, or with `topk` of its selection. gather: time to read every request's rows.
Kind = Literal["decode", "host", "append", "workspace", "memory", "index", "gather"]
Values = Literal["normal", "outliers-100", "outliers-3000", "extreme-columns", "extreme-tokens", "extreme-blocks"]


@dataclass(frozen=True)
class Case:
    """A batch of requests over a cache whose pages are shuffled."""

    lengths: tuple[int, ...]
    format: str = "bf16"
    heads: int = 16
    q_len: int = 1
    page_size: int = 64
    latent_dim: int = 512
    rope_dim: int = 64
    padded_scales: bool = True  # MXFP4 scale rows are padded to a multiple of 8: 24 for 18
    separate_rope: bool = False
    topk: int | None = None
    batch_invariant: bool = False
    cuda_kernel: str | None = None
    threads: int | None = None
    kind: Kind = "decode"
    appended: int = 0
    query: Literal["fp8", "fp16"] | None = None  # by default, the cache's own 16-bit type, or bf16
    causal: bool = True
    q_lens: tuple[int, ...] | None = None  # each request's query tokens, by qo_indptr, in place of q_len
    q_padding: int = 0  # query tokens past the last of those
    gives_max_q_len: bool = True
    table_tokens: int = 0  # that a row of the table has room for, if more than the longest request
    int64: bool = False  # the table's and the lengths' type
    values: Values = "normal"
    window_format: str | None = None  # of a cache of recent rows, which a sparse call attends too, with a sink

    @classmethod
    def of(cls, lengths: tuple[int, ...], format: str, **fields: Any) -> "Case":
        """By default, in the format's own widths, and of the call that reads it."""
        own: dict[str, Any] = dict(zip(("latent_dim", "rope_dim"), widths_of(format), strict=True))
        own["kind"] = "index" if format in INDEX_FORMATS else "decode"
        return cls(lengths, format, **own | fields)

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return self.q_lens or (self.q_len,) * self.batch

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def sm_scale(self) -> float:
        return float(self.width**-0.5)

    @property
    def page_counts(self) -> list[int]:
        return [math.ceil(length / self.page_size) for length in self.lengths]

    @property
    def row_bytes(self) -> int:
        """What a token takes in the cache, padding aside."""
        return layout_of(self.format, self.latent_dim, self.rope_dim).token_bytes

    @property
    def rows_read(self) -> int:
        """A dense request is read once for all its query tokens; a sparse one picks rows for each."""
        if self.topk is None or self.kind == "index":
            return sum(self.lengths)
        return self.q_len * sum(min(length, self.topk) for length in self.lengths)

    @property
    def cache_bytes(self) -> int:
        """What a call reads of its caches."""
        window = layout_of(self.window_format, self.latent_dim, self.rope_dim).token_bytes if self.window_format else 0
        return self.rows_read * self.row_bytes + self.batch * self.q_len * WINDOW * window

    @property
    def bytes_moved(self) -> int:
        """Cache rows, query and output. The indexer's are its keys alone."""
        if self.kind == "index":
            return self.cache_bytes
        if self.kind == "gather":
            return self.cache_bytes + self.rows_read * self.width * 2
        element = 4 if self.format == "fp32" else 2
        row = self.width * (1 if self.query == "fp8" else element) + self.latent_dim * element
        return self.cache_bytes + sum(self.query_lengths) * self.heads * row

    @property
    def flops(self) -> int:
        if self.topk is None:
            pairs = sum(map(self._visible_pairs, self.query_lengths, self.lengths))
        else:
            pairs = self.rows_read + (self.batch * self.q_len * WINDOW if self.window_format else 0)
        return 2 * pairs * self.heads * (self.width + self.latent_dim)

    def _visible_pairs(self, q_len: int, length: int) -> int:
        seeing = min(q_len, length)
        return seeing * length - seeing * (seeing - 1) // 2 if self.causal else q_len * length

    @property
    def name(self) -> str:
        """The shape, then whatever differs from the headline workload, apart from the format."""
        if self.kind == "append":
            return f"append {self.appended}"
        shortest, longest = min(self.lengths), max(self.lengths)
        details = (
            (self.kind != "decode", self.kind),
            (True, f"{self.batch}x{longest}" if shortest == longest else f"{self.batch}x({shortest}..{longest})"),
            (self.heads != 16 or self.q_len != 1, f"rows={self.heads}x{self.q_len}"),
            (self.q_lens is not None, f"qo_indptr<={max(self.query_lengths)}"),
            (self.q_padding > 0, f"padding={self.q_padding}"),
            (not self.gives_max_q_len, "no-max_q_len"),
            (self.query is not None, f"q={self.query}"),
            (not self.causal, "unmasked"),
            (self.table_tokens > 0, f"table={self.table_tokens}"),
            (self.int64, "int64"),
            (self.values != "normal", self.values),
            (self.page_size != 64, f"page={self.page_size}"),
            ((self.latent_dim, self.rope_dim) != widths_of(self.format), f"width={self.latent_dim}+{self.rope_dim}"),
            (not self.padded_scales, f"scales={self.width // MX_BLOCK}"),
            (self.separate_rope, "rope-apart"),
            (self.topk is not None, f"topk={self.topk}"),
            (self.window_format is not None, f"window={self.window_format}"),
            (self.batch_invariant, "invariant"),
            (self.cuda_kernel is not None, f"{self.cuda_kernel}"),
            (self.threads is not None, f"threads={self.threads}"),
        )
        return " ".join(text for applies, text in details if applies)


def equal_lengths(batch: int, length: int) -> tuple[int, ...]:
    return (length,) * batch


def log_normal_lengths(batch: int, mean: int) -> tuple[int, ...]:
    """Lengths whose logarithm has a deviation of 1, scaled to hold exactly the tokens of `batch` x `mean`."""
    generator = random.Random(0)
    weights = [generator.lognormvariate(0, 1) for _ in range(batch)]
    tokens_a_weight = batch * mean / sum(weights)
    lengths = [int(weight * tokens_a_weight) for weight in weights]
    lengths[0] += batch * mean - sum(lengths)
    return tuple(lengths)
