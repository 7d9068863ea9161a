"""A case of the indexer: its tensors, our calls and the peers', and their errors."""

import importlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

import latentkv as lkv
from latentkv.bench.cases import Case
from latentkv.bench.inputs import PagedRows, causal_mask, relative_error

if TYPE_CHECKING:
    from latentkv.bench.peers import Calls, Variants

_TOP_K_WORKSPACE_BYTES = 1 << 20  # as vLLM gives its kernels
_MOST_COOPERATIVE_ROWS = 64


def _scores(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[requests, q_len, length], of keys [requests, length, width]."""
    products: torch.Tensor = (q.flatten(1, 2) @ keys.mT).relu_().unflatten(1, q.shape[1:3])
    return (weights[:, :, None] @ products)[:, :, 0]


class IndexInputs(PagedRows):
    """Keys, an fp8 query and its weights. A call gives scores, or with the case's `topk` slots."""

    def __init__(self, case: Case, device: torch.device, copies: int) -> None:
        super().__init__(case, device, copies)
        self.q = self.normal(case.batch, case.q_len, case.heads, case.width).to(torch.float8_e4m3fn)
        self.weights = self.normal(case.batch, case.q_len, case.heads)
        self.out = self.weights.new_empty(case.batch, case.q_len, max(case.lengths))

    def calls(self) -> "Calls":
        topk, operands = self.case.topk, (self.q, self.weights)
        pages: dict[str, Any] = {"block_table": self.block_table, "seq_lens": self.seq_lens}
        if topk is None:
            return [partial(lkv.index_scores, *operands, keys, out=self.out, **pages) for keys in self.caches]
        chosen, counts = lkv.select(*operands, self.caches[0], topk, **pages)

        def select(keys: lkv.Cache) -> torch.Tensor:
            lkv.select(*operands, keys, chosen.shape[-1], out=chosen, counts=counts, **pages)
            return torch.as_tensor(chosen)

        return [partial(select, keys) for keys in self.caches]

    def error(self, result: torch.Tensor) -> float:
        """The worst relative L2 error of some requests' scores, or of their chosen keys' scores against the best."""
        case, errors = self.case, []
        result = result.reshape(case.batch, case.q_len, -1)
        for request in self.checked_requests():
            slots = self.slots(request)
            hidden = causal_mask(case.q_len, len(slots), self.device)
            operands = (self.q[request].float(), self.weights[request], self.values(slots))
            want = _scores(*(operand[None].double() for operand in operands))[0]
            if case.topk is None:
                got, want = result[request, :, : len(slots)].masked_fill(hidden, 0), want.masked_fill(hidden, 0)
            else:
                is_chosen = torch.stack([torch.isin(slots, listed) for listed in result[request]])
                got, want = (self._best(want.masked_fill(left_out, -math.inf)) for left_out in (~is_chosen, hidden))
            errors.append(relative_error(got, want))
        return float(torch.stack(errors).max().nan_to_num(math.inf))

    def _best(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.sort(descending=True).values[:, : self.case.topk].nan_to_num(neginf=0)


def pytorch(_torch: ModuleType, inputs: IndexInputs) -> "Variants":
    """Scores of contiguous keys that were dequantized ahead."""
    case = inputs.case
    if len(set(case.lengths)) > 1:
        raise NotImplementedError("it takes requests of one length")
    for dtype in (torch.bfloat16, torch.float32):
        keys = torch.stack([inputs.values(inputs.slots(request)).to(dtype) for request in range(case.batch)])
        yield f"matmul in {dtype}", [partial(_scores, inputs.q.to(dtype), inputs.weights.to(dtype), keys)]


def deep_gemm(module: ModuleType, inputs: IndexInputs) -> "Variants":
    """Each query token is a request, which is how vLLM gives it the draft lengths that it lacks."""
    case = inputs.case
    q, weights = inputs.q.flatten(0, 1)[:, None], inputs.weights.flatten(0, 1)
    table = inputs.block_table.repeat_interleave(case.q_len, dim=0)
    lengths = (inputs.seq_lens[:, None] + torch.arange(1 - case.q_len, 1, device=q.device)).int().view(-1, 1)
    plan = module.get_paged_mqa_logits_metadata(lengths, case.page_size, module.get_num_sms())
    rest = (weights, lengths, table, plan, max(case.lengths))
    scores: Calls = [
        partial(module.fp8_fp4_paged_mqa_logits, (q, None), keys.data[:, :, None], *rest) for keys in inputs.caches
    ]
    if case.topk is None:
        yield "fp8 keys", scores
        return

    to_slots = partial(
        importlib.import_module("vllm.v1.attention.backends.mla.sparse_utils").triton_convert_req_index_to_global_index,
        torch.arange(len(q), dtype=torch.int32, device=q.device),
        table,
        BLOCK_SIZE=case.page_size,
        NUM_TOPK_TOKENS=case.topk,
    )
    positions = lengths.new_empty(len(q), case.topk)

    def select(score: Callable[[], torch.Tensor], top_k: Callable[[torch.Tensor], None]) -> torch.Tensor:
        top_k(score())
        slots: torch.Tensor = to_slots(positions)
        return slots

    for name, top_k in _vllm_top_ks(lengths, positions, max(case.lengths)):
        yield f"vLLM's {name} top-k", [partial(select, score, top_k) for score in scores]


def _vllm_top_ks(
    lengths: torch.Tensor, out: torch.Tensor, longest: int
) -> Iterator[tuple[str, Callable[[torch.Tensor], None]]]:
    """The kernels that vLLM chooses among on Hopper. Each takes the scores, and writes positions to `out`."""
    ops = importlib.import_module("vllm._custom_ops")
    rows, topk = out.shape
    rest = (lengths.flatten(), out, out.new_zeros(_TOP_K_WORKSPACE_BYTES, dtype=torch.uint8), topk, longest)
    yield "per-row", lambda scores: ops.top_k_per_row_decode(scores, 1, lengths, out, rows, *scores.stride(), topk)
    yield "persistent", lambda scores: torch.ops._C.persistent_topk(scores, *rest)
    if rows <= _MOST_COOPERATIVE_ROWS:
        yield "cooperative", lambda scores: torch.ops._C.cooperative_topk(scores, *rest)
