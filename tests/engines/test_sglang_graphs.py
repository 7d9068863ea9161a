"""The back end's hooks, called as SGLang's graph runners call them, against float64. A GPU replays real CUDA graphs."""

import copy

import pytest
import torch

import latentkv as lkv
import sglang_model
from sglang_model import HEADS, TOPK
from sglang_on_any_device import DEVICE
from sglang_runner import GRAPH_BATCH, SM_SCALE, STEPS, create_backend, make_batch, make_runner, write_as_sglang

sglang_model.require_sglang()

CACHES = pytest.mark.parametrize(
    ("family", "cache", "page_size"),
    [
        ("DeepseekV3", "auto", 1),
        ("DeepseekV3", "auto", 64),
        ("DeepseekV3", "fp8_e4m3", 16),
        ("DeepseekV3", "fp4_mx_block16", 64),
        ("DeepseekV32", "fp8_e4m3", 64),
        ("GlmMoeDsa", "auto", 64),
    ],
    scope="module",  # so that each family's arguments are resolved once
)


def scaled(codes, scales):
    """Bytes of fp8 values in blocks of 128, and of a float32 scale for each block."""
    values = codes.view(torch.float8_e4m3fn).double().unflatten(-1, (-1, 128))
    return (values * scales.contiguous().view(torch.float32)[..., None]).flatten(-2)


def stored_rows(pool):
    rows = pool.get_key_buffer(0)[:, 0]
    if not pool.dsa_kv_cache_store_fp8:
        return rows.double().cpu()
    codes, scales, rope = rows.view(torch.uint8).cpu().split([512, 16, 128], -1)
    return torch.cat([scaled(codes, scales), rope.view(torch.bfloat16).double()], -1)


def stored_keys(pool):
    return scaled(*pool.get_index_k_with_scale_buffer(0).cpu().split([64 * 128, 64 * 4], -1)).view(-1, 128)


def exact_projections(indexer, x, q_lora, positions):
    """The indexer's queries, keys and weights in float64, but for SGLang's own table of sines."""
    x, q_lora = x.cpu().double(), q_lora.cpu().double()
    weight = {name: value.cpu().double() for name, value in indexer.named_parameters()}
    joined = weight.get("wk_weights_proj.weight")
    joined = torch.cat([weight["wk.weight"], weight["weights_proj.weight"]]) if joined is None else joined
    key, weights = (x @ joined.T).split([128, indexer.n_heads], -1)
    key = torch.layer_norm(key, [128], weight["k_norm.weight"], weight["k_norm.bias"], 1e-6)
    both = torch.cat([(q_lora @ weight["wq_b.weight"].T).view(len(x), -1, 128), key[:, None]], 1)
    cos, sin = indexer.rotary_emb.cos_sin_cache[positions].cpu().double()[:, None].chunk(2, -1)
    a, b = both[..., :64].chunk(2, -1) if indexer.is_neox_style else (both[..., :64:2], both[..., 1:64:2])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return both[:, :-1], both[:, -1], weights


def is_close(actual, exact, bound):
    return (actual - exact).norm() <= bound * exact.norm()


class Graph:
    """One layer's step. On the CPU, a replay runs it again with the captured plan and tensors."""

    def __init__(self, backend, runner, batch, q_len):
        self.backend, self.runner, self.batch, self.q_len = backend, runner, batch, q_len
        self.plan, self.indexer, tokens = backend.forward_metadata, runner.model.indexer, batch.batch_size * q_len
        config = runner.model_config.hf_config
        shapes = [(HEADS, 576), (1, 576), (config.hidden_size,), (config.q_lora_rank,)]
        self.inputs = [torch.zeros(tokens, *shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]
        batch.out_cache_loc, self.positions = torch.zeros(2, tokens, dtype=torch.int64, device=DEVICE)
        self.step()
        if DEVICE == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.step()

    def step(self):
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        q, rows, x, q_lora = self.inputs
        (q, q_rope), (k, k_rope) = q.split([512, 64], -1), rows.split([512, 64], -1)
        with forward_context(ForwardContext(attn_backend=self.backend)):
            self.chosen = self.indexer and self.indexer(x, q_lora, self.positions, self.batch, 0)
            layer = self.runner.model.attn_mqa
            self.out = layer(q, k, k, self.batch, q_rope=q_rope, k_rope=k_rope, topk_indices=self.chosen)

    def replay_and_check(self, requests, starts):
        """Each request's new tokens are at the positions from its start. The rest of the batch is padding."""
        tables = self.runner.req_to_token_pool.req_to_token[requests].cpu().long()
        positions = torch.tensor(starts)[:, None] + torch.arange(self.q_len)
        new = tables.gather(1, positions).flatten()
        self.batch.out_cache_loc.zero_()[: len(new)] = new
        self.positions.zero_()[: len(new)] = positions.flatten()
        for tensor in self.inputs:
            tensor.normal_()
        if DEVICE == "cuda":
            self.graph.replay()
        else:
            self.backend.forward_metadata = self.plan
            self.step()
        assert self.out.isfinite().all()

        seen = [table[: position + 1] for table, row in zip(tables, positions, strict=True) for position in row]
        q, rows = self.inputs[0].cpu().double(), self.inputs[1][: len(new), 0]
        if self.indexer:
            seen = self.checked_choices(seen)
        else:
            write_as_sglang(self.runner, new.to(DEVICE), rows)
        stored = stored_rows(self.runner.token_to_kv_pool)
        if self.indexer:  # SGLang's writer of these rows runs only on a GPU. fp8 has three bits after the point.
            assert is_close(stored[new], rows.cpu(), 2**-4)
        for token, slots in enumerate(seen):
            exact = (SM_SCALE * q[token] @ stored[slots].T).softmax(-1) @ stored[slots, :512]
            assert is_close(self.out[token].cpu().view(HEADS, 512), exact, 4e-3), token

    def checked_choices(self, seen):
        """No key that is left out may score higher than a chosen one, by more than bf16's noise in the projections."""
        q, new_keys, weights = exact_projections(self.indexer, *self.inputs[2:], self.positions)
        keys, choices = stored_keys(self.runner.token_to_kv_pool), []
        for token, slots in enumerate(seen):
            assert is_close(keys[slots[-1]], new_keys[token], 2**-4)
            scores = weights[token] @ (q[token] @ keys[slots].T).relu()
            chosen = self.chosen[token].cpu()
            taken = torch.isin(slots, chosen)
            assert taken.sum() == (chosen >= 0).sum() == min(len(slots), TOPK)
            assert taken.all() or scores[~taken].max() - scores[taken].min() <= 2**-5 * scores.std()
            choices.append(slots[taken])
        return choices


def fill_pool(runner, backend):
    slots = runner.req_to_token_pool.req_to_token[1:].flatten().long()
    rows = torch.randn(len(slots), 576, device=DEVICE)
    if runner.model.indexer is None:
        write_as_sglang(runner, slots, rows)
    else:
        lkv.append(backend._caches[0], rows, slots)
        lkv.append(runner.model.indexer.key_cache, rows[:, :128], slots)


def replays(backend, mode, counted=0):
    """Padded batches of other requests and lengths than were captured."""
    for size, requests, starts in [
        (4, [3, 1, 4, 2], [62, 0, 127, 188]),
        (2, [2, 4], [64, 5]),
        (4, [4, 2, 1], [1, 63, 9]),
    ]:
        padding = GRAPH_BATCH - len(requests)
        lengths = [start + counted for start in starts] + padding * [backend.get_cuda_graph_seq_len_fill_value()]
        batch = make_batch(mode, requests + padding * [0], lengths)
        batch.batch_size = size  # the runner of the draft's extension passes its whole buffers
        yield batch, requests, starts


def capture_batches(planner, mode, q_len):
    planner.init_cuda_graph_state(GRAPH_BATCH, GRAPH_BATCH * q_len)
    for size in (GRAPH_BATCH, 2):
        batch = make_batch(mode, size * [0], size * [1])
        planner.init_forward_metadata_out_graph(batch, in_capture=True)
        planner.init_forward_metadata_in_graph(batch)
        yield batch


@CACHES
@pytest.mark.parametrize(
    ("mode", "q_len", "counted"),  # how many of the step's own tokens SGLang's lengths count
    [("DECODE", 1, 1), ("TARGET_VERIFY", STEPS + 1, 0), ("DRAFT_EXTEND_V2", STEPS + 1, STEPS + 1)],
)
def test_a_graph_replays_with_other_requests(family, cache, page_size, mode, q_len, counted):
    runner = make_runner(cache, page_size, family)
    backend = create_backend(runner)
    graphs = {batch.batch_size: Graph(backend, runner, batch, q_len) for batch in capture_batches(backend, mode, q_len)}
    fill_pool(runner, backend)
    for batch, requests, starts in replays(backend, mode, counted):
        # An eager step between replays, as for a batch that no graph fits, must leave the graphs' buffers in place.
        backend.init_forward_metadata(make_batch("DECODE", [1], [7]))
        backend.init_forward_metadata_out_graph(batch)
        graphs[batch.batch_size].replay_and_check(requests, starts)


@CACHES
def test_the_drafts_graph_replays_each_of_its_decodes(family, cache, page_size):
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    runner = make_runner(cache, page_size, family, is_draft=True)
    create_backend(runner)
    factory = DraftBackendFactory(runner, 1, STEPS)
    assert isinstance(factory.create_draft_extend_backend(), TritonAttnBackend), "SGLang wouldn't capture it"
    backend = factory.create_decode_backend()
    graphs = {
        batch.batch_size: [Graph(step, runner, copy.copy(batch), 1) for step in backend.attn_backends]
        for batch in capture_batches(backend, "DECODE", 1)
    }
    assert len(graphs[GRAPH_BATCH]) == STEPS - 1
    fill_pool(runner, backend.attn_backends[0])
    for batch, requests, starts in replays(backend.attn_backends[0], "DECODE"):
        backend.init_forward_metadata_out_graph(batch)
        for step, graph in enumerate(graphs[batch.batch_size]):
            graph.replay_and_check(requests, [start + step for start in starts])
