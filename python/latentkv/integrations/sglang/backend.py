"""The classes of the SGLang back end. The projections around attention stay SGLang's."""

from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.runtime_context import get_spec
from torch import Tensor

import latentkv as lkv
from latentkv.integrations.sglang.caches import caches_of, indexers_of
from latentkv.integrations.sglang.indexer import LatentKVIndexer
from latentkv.integrations.sglang.planner import Plan, Planner


class PlannedAttention(AttentionBackend):
    """Writes a layer's new rows and attends, by the plan in `forward_metadata`."""

    needs_cpu_seq_lens = False
    forward_metadata: Plan

    def __init__(self, runner: Any, caches: list[lkv.Cache]) -> None:
        super().__init__()
        # SGLang's model code reaches these through the back end.
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self._caches = caches
        self._chosen: Tensor | None = None
        self._counts: Tensor | None = None

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # a padding request writes and reads slot 0, which SGLang reserves

    def select(self, q: Tensor, weights: Tensor, keys: lkv.Cache, topk: int) -> Tensor:
        """The slots that a sparse layer attends. SGLang hands them on to it, and to the layers that share them."""
        selection: tuple[Tensor, Tensor] = lkv.select(q, weights, keys, topk, **self.forward_metadata._asdict())
        self._chosen, self._counts = selection
        return self._chosen

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        topk_indices: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        for name, value in options.items():
            if value is not None:
                raise NotImplementedError(f"Layer {layer.layer_id} passes {name}, which latentkv can't honour")
        # `read` waits for this layer's rows, if the hierarchical cache is still loading them.
        cache = self._caches[self.kv_layers.read(layer.layer_id).route.index]
        if save_kv_cache:
            rows = k.flatten(1) if k_rope is None else (k.flatten(1), k_rope.flatten(1))
            lkv.append(cache, rows, forward_batch.out_cache_loc)
        query = q.view(len(q), layer.tp_q_head_num, layer.head_dim) if q_rope is None else (q, q_rope)
        out: Tensor = self._attend(query, cache, layer.scaling, topk_indices)
        return out.flatten(1)

    forward_extend = forward_decode

    def _attend(self, query: Any, cache: lkv.Cache, sm_scale: float, chosen: Tensor | None) -> Any:
        if not self.token_to_kv_pool.use_dsa:
            return lkv.decode(query, cache, sm_scale=sm_scale, **self.forward_metadata._asdict())
        # Counts only save time. A list from another draft step or pipeline stage comes without them.
        lengths = self._counts if chosen is self._chosen else None
        return lkv.sparse_decode(query, cache, chosen, lengths=lengths, sm_scale=sm_scale)


class LatentKVBackend(PlannedAttention):
    """Decodes, verifies a chain of drafts, extends the draft model by them, and prefills."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner, caches_of(runner))
        self._planner = Planner(runner)
        for indexer, key_cache in indexers_of(runner):
            LatentKVIndexer.take_over(indexer, key_cache)
        # A chain's mask is the causal one. Without this, SGLang would fill in one as long as the context at each step.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=runner.is_draft_worker,
            skip_prefill=False,
            max_bs=runner.req_to_token_pool.size,
            max_kv_len=runner.req_to_token_pool.row_width,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=runner.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A plan doesn't depend on the drafted tokens."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode = forward_batch.forward_mode
        if mode.is_extend_without_speculative():
            (self.forward_metadata,) = self._planner.prefill(forward_batch)
        else:
            q_len = 1 if mode.is_decode_or_idle() else forward_batch.spec_info.num_tokens_per_req
            (self.forward_metadata,) = self._planner.uniform(forward_batch, q_len, _ahead(mode, q_len))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._planner.allocate_for_graphs(max_bs, max_num_tokens // max_bs)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        ahead = _ahead(forward_batch.forward_mode, self._planner.graph_q_len)
        (self.forward_metadata,) = self._planner.for_graph(forward_batch, ahead)


def _ahead(mode: Any, q_len: int) -> list[int]:
    """SGLang's lengths count the step's own tokens, except when it verifies."""
    return [q_len if mode.is_target_verify() else 0]


class LatentKVDraftBackend(AttentionBackend):
    """Plans all the decodes of one round of drafting at once. SGLang runs decode `i` on `attn_backends[i]`."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, speculative_num_steps: int) -> None:
        super().__init__()
        # The first draft comes from the last round's extension. The batch's lengths count none of this round's.
        self._ahead = range(1, speculative_num_steps)
        self._planner = Planner(runner, len(self._ahead))
        self.runner_ids = runner.runner_ids
        caches = caches_of(runner)
        self.attn_backends = [PlannedAttention(runner, caches) for _ in self._ahead]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._hand_out(self._planner.uniform(forward_batch, 1, self._ahead))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._planner.allocate_for_graphs(max_bs, 1)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._hand_out(self._planner.for_graph(forward_batch, self._ahead))

    def _hand_out(self, plans: list[Plan]) -> None:
        for backend, plan in zip(self.attn_backends, plans, strict=True):
            backend.forward_metadata = plan
