"""The index tensors of a plan, and which of them `run` sees as they were when it was made."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from latentkv.compat._common import require_axes, require_dtype

if TYPE_CHECKING:
    import torch
    from torch import Tensor

CSR_FIELDS = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_DENSE_FIELDS = ("cum_seq_lens_q", "block_tables", "seq_lens")


@dataclasses.dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch's requests, as lists of pages (`csr`), as a table (`dense`), or both (`dual`)."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> MLAPlanMetadata:
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> MLAPlanMetadata:
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> MLAPlanMetadata:
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


class Addressing:
    """Turns a wrapper's metadata into `latentkv.decode`'s arguments, without reading the device.

    FlashInfer's fa2 and fa3 plans build the lengths and both indptrs into a schedule, and read only the page numbers at
    `run`. So those three are copied here, and `kv_indices` is not: vLLM fills it after `plan`. Its other back ends read
    a table and its lengths in place, which `in_place` follows.
    """

    def __init__(self, device: torch.device, graph_buffers: dict[str, Tensor | None] | None, in_place: bool) -> None:
        self._device, self._graph_buffers, self._in_place = device, graph_buffers, in_place
        self._captured: dict[str, Tensor] = {}

    def of(self, metadata: MLAPlanMetadata, page_size: int, spare_entries: bool) -> dict[str, Any]:
        """With `spare_entries`, `kv_indptr` and `kv_len_arr` may run on past the batch."""
        lists, table = _form(metadata, CSR_FIELDS), _form(metadata, _DENSE_FIELDS)
        if not lists and not table:
            raise TypeError(f"plan has no requests; it needs metadata, or {', '.join(CSR_FIELDS)}")
        if lists:
            lists = _fit_batch(lists, {"kv_indptr": 1, "kv_len_arr": 0}, spare_entries)
        if table:
            table = _fit_batch(table, {"block_tables": 0, "seq_lens": 0}, False)
        qo_indptr = lists["qo_indptr"] if lists else table["cum_seq_lens_q"]
        max_q_len = max(qo_indptr.diff().tolist(), default=0) if qo_indptr.is_cpu else metadata.max_q_len

        if table and self._in_place:
            options = self._table_in_place(table)
        else:
            placed = self._place(lists or self._lists_of(table, page_size))
            options = {"seq_lens": placed.pop("kv_len_arr"), **placed}
        return {**options, "max_q_len": max_q_len or None}

    def _table_in_place(self, table: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._graph_buffers is not None:
            if self._captured:
                raise RuntimeError(
                    "plan is called again; a graph reads the first plan's table, so update that in place"
                )
            for name, tensor in table.items():
                if tensor.device != self._device:
                    raise ValueError(f"{name} is on {tensor.device}; a graph reads it, so it must be on {self._device}")
            self._captured = table
        return dict(zip(("qo_indptr", "block_table", "seq_lens"), map(self._on_device, table.values()), strict=True))

    def _lists_of(self, table: dict[str, Tensor], page_size: int) -> dict[str, Tensor]:
        """Packs each request's live pages, since a graph's `kv_indices` need not have room for a whole table."""
        import torch

        qo_indptr, pages, lengths = map(self._on_device, table.values())
        buffer = (self._graph_buffers or {}).get("kv_indices")
        room = pages.numel() if buffer is None else min(pages.numel(), len(buffer))
        counts = (lengths + (page_size - 1)) // page_size
        kv_indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        column = torch.arange(pages.shape[1], device=self._device)
        # Spare entries go to one place past the end. What a request lacks stays -1, which decode reports.
        places = torch.where(column < counts[:, None], kv_indptr[:-1, None] + column, room).clamp_(0, room)
        kv_indices = pages.new_full((room + 1,), -1).scatter_(0, places.flatten(), pages.flatten())[:room]
        return dict(zip(CSR_FIELDS, (qo_indptr, kv_indptr.to(pages.dtype), kv_indices, lengths), strict=True))

    def _place(self, lists: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._graph_buffers is None:
            return {name: self._on_device(tensor, copy=name != "kv_indices") for name, tensor in lists.items()}
        buffers = {name: _buffer_for(name, tensor, self._graph_buffers[name]) for name, tensor in lists.items()}
        if not self._captured:
            import torch

            # A later plan writes to these, and may not be in inference mode as this one is.
            with torch.inference_mode(False):
                self._captured = {
                    name: buffer if name == "kv_indices" else torch.empty_like(buffer)
                    for name, buffer in buffers.items()
                }
        for name, tensor in lists.items():
            buffers[name][: len(tensor)].copy_(self._on_device(tensor))
            if name != "kv_indices":
                self._captured[name].copy_(buffers[name])
        return dict(self._captured)

    def _on_device(self, tensor: Tensor, copy: bool = False) -> Tensor:
        if tensor.device == self._device:
            return tensor.clone() if copy else tensor
        if tensor.is_cpu:
            # The GPU reads pinned memory later, when the caller may have filled it for the next step.
            return tensor.clone().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _form(metadata: MLAPlanMetadata, names: tuple[str, ...]) -> dict[str, Tensor]:
    """The tensors of one form, which has all of them or none."""
    given = {name: tensor for name in names if (tensor := getattr(metadata, name)) is not None}
    for name in names if given else ():
        if name not in given:
            raise ValueError(f"{name} is None; it must be given along with {', '.join(given)}")
        require_dtype(name, given[name], "int32", "int64")
        require_axes(name, given[name], *(("batch", "pages") if name == "block_tables" else ("entries",)))
    return given


def _fit_batch(form: dict[str, Tensor], beyond_batch: dict[str, int], spare_entries: bool) -> dict[str, Tensor]:
    """The batch is what the form's first tensor, the queries' indptr, describes."""
    first = next(iter(form))
    fitted = dict(form)
    for name, extra in beyond_batch.items():
        size, needed = len(form[name]), len(form[first]) - 1 + extra
        if size < needed or (size > needed and not spare_entries):
            raise ValueError(f"{name} has {size} entries; it must have {needed}, since {first} has {len(form[first])}")
        fitted[name] = form[name][:needed]
    return fitted


def _buffer_for(name: str, tensor: Tensor, buffer: Tensor | None) -> Tensor:
    if buffer is None:
        raise ValueError(f"the wrapper's {name} is None; with use_cuda_graph it must be a buffer for plan to fill")
    size, room, may_be_shorter = len(tensor), len(buffer), name == "kv_indices"
    if size > room or (size < room and not may_be_shorter):
        bound = "at most " if may_be_shorter else ""
        raise ValueError(f"{name} has {size} entries; it must have {bound}the {room} of its graph buffer")
    return buffer
