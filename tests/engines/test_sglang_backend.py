"""The back end's hooks, called as SGLang's graph runners call them, over its real pools. No CPU engine has graphs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import latentkv as lkv
import sglang_model
from sglang_model import HEADS

sglang_model.require_sglang()

SM_SCALE, STEPS, CONTEXT, GRAPH_BATCH = 0.1352, 3, 192, 4
DTYPES = dict(auto=torch.bfloat16, fp8_e4m3=torch.float8_e4m3fn, fp4_mx_block16=torch.float4_e2m1fn_x2)


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    """Publishes the arguments of a server that speculates, as its scheduler would."""
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.runtime_context import SpawnRanks, publish

    folder = tmp_path_factory.mktemp("model")
    sglang_model.config().save_pretrained(folder)
    drafts = f"--speculative-num-steps {STEPS} --speculative-eagle-topk 1 --speculative-num-draft-tokens {STEPS + 1}"
    flags = f"--device cpu --attention-backend latentkv --speculative-algorithm EAGLE {drafts}"
    server_args = sglang_model.resolved_arguments(folder, flags)
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return model_config_of(server_args)


@pytest.fixture(autouse=True)
def uncompiled():
    """SGLang compiles its 4-bit reader and writer, which takes longer than all these tests."""
    with torch.compiler.set_stance("force_eager"):
        yield


def make_runner(model_config, cache="auto", page_size=64, is_draft=False):
    """What the back end reads of a ModelRunner, with one layer. Requests 1 to 4 have their pages in a random order."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool, MLATokenToKVPoolFP4, ReqToTokenPool
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    torch.manual_seed(0)
    slots = GRAPH_BATCH * CONTEXT
    pool_class = MLATokenToKVPoolFP4 if cache == "fp4_mx_block16" else MLATokenToKVPool
    requests = ReqToTokenPool(GRAPH_BATCH, CONTEXT, "cpu", False)
    pages = 1 + torch.randperm(slots // page_size)
    requests.req_to_token[1:] = (pages[:, None] * page_size + torch.arange(page_size)).view(GRAPH_BATCH, CONTEXT)
    model = DeepseekV2AttentionMLA.__new__(DeepseekV2AttentionMLA)  # its projections would need a process group
    torch.nn.Module.__init__(model)
    model.attn_mqa = RadixAttention(HEADS, 576, SM_SCALE, 1, layer_id=0, v_head_dim=512)
    return SimpleNamespace(
        model=model,
        model_config=model_config,
        token_to_kv_pool=pool_class(slots, page_size, DTYPES[cache], 512, 64, 1, "cpu", False),
        req_to_token_pool=requests,
        runner_ids=None,
        device="cpu",
        dtype=torch.bfloat16,
        kv_cache_dtype_str=cache,
        is_draft_worker=is_draft,
        draft_attention_backend=None,
        prefill_attention_backend_str="latentkv",
    )


def create_backend(runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    return ATTENTION_BACKENDS["latentkv"](runner)


def write_as_sglang(runner, slots, rows):
    """Compiled, its 4-bit writer computes in float32. Uncompiled, it does so only when given float32."""
    runner.token_to_kv_pool.set_kv_buffer(runner.model.attn_mqa, slots, rows.float()[:, None], None)


def make_batch(mode, requests, lengths):
    from sglang.srt.model_executor.forward_mode import ForwardMode

    return SimpleNamespace(
        forward_mode=ForwardMode[mode],
        batch_size=len(requests),
        req_pool_indices=torch.tensor(requests),
        seq_lens=torch.tensor(lengths),
    )


class Graph:
    """One layer's step. Like a CUDA graph, it replays the captured calls on the captured tensors."""

    def __init__(self, backend, runner, batch, q_len):
        tokens = batch.batch_size * q_len
        self.runner, self.q_len = runner, q_len
        self.q, self.rows = torch.zeros(tokens, HEADS, 576).bfloat16(), torch.zeros(tokens, 1, 576).bfloat16()
        self.slots = batch.out_cache_loc = torch.zeros(tokens, dtype=torch.int64)
        (q, q_rope), (k, k_rope) = self.q.split([512, 64], -1), self.rows.split([512, 64], -1)
        with (
            mock.patch.object(lkv, "append", wraps=lkv.append) as self.append,
            mock.patch.object(lkv, "decode", wraps=lkv.decode) as self.decode,
        ):
            backend.forward(q, k, k, runner.model.attn_mqa, batch, q_rope=q_rope, k_rope=k_rope)

    def replay_and_check(self, requests, starts):
        """Each request's new tokens are at the positions from its start. The rest of the batch is padding."""
        tables = self.runner.req_to_token_pool.req_to_token[requests].long()
        new = torch.cat([table[start : start + self.q_len] for table, start in zip(tables, starts, strict=True)])
        self.slots.zero_()[: len(new)] = new
        self.q.normal_()
        self.rows.normal_()
        lkv.append(*self.append.call_args.args)
        out = lkv.decode(*self.decode.call_args.args, **self.decode.call_args.kwargs)
        assert out.isfinite().all()

        write_as_sglang(self.runner, new, self.rows[: len(new), 0])
        stored = self.runner.token_to_kv_pool.get_key_buffer(0)[:, 0].double()
        for token in range(len(new)):
            request, offset = divmod(token, self.q_len)
            seen = stored[tables[request, : starts[request] + offset + 1]]
            exact = (SM_SCALE * self.q[token].double() @ seen.T).softmax(-1) @ seen[:, :512]
            assert (out[token] - exact).norm() <= 4e-3 * exact.norm(), (request, offset)


def replays(runner, backend, mode, counted=0):
    """Fills the pool, then plans padded batches of other requests and lengths than were captured."""
    slots = runner.req_to_token_pool.req_to_token[1:].flatten().long()
    write_as_sglang(runner, slots, torch.randn(len(slots), 576))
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


@pytest.mark.parametrize(("cache", "page_size"), [("auto", 1), ("auto", 64), ("fp8_e4m3", 16), ("fp4_mx_block16", 64)])
@pytest.mark.parametrize(
    ("mode", "q_len", "counted"),  # how many of the step's own tokens SGLang's lengths count
    [("DECODE", 1, 1), ("TARGET_VERIFY", STEPS + 1, 0), ("DRAFT_EXTEND_V2", STEPS + 1, STEPS + 1)],
)
def test_a_graph_replays_with_other_requests(model_config, cache, page_size, mode, q_len, counted):
    runner = make_runner(model_config, cache, page_size)
    backend = create_backend(runner)
    graphs = {batch.batch_size: Graph(backend, runner, batch, q_len) for batch in capture_batches(backend, mode, q_len)}
    for batch, requests, starts in replays(runner, backend, mode, counted):
        # An eager step between replays, as for a batch that no graph fits, must leave the graphs' buffers in place.
        backend.init_forward_metadata(make_batch("DECODE", [1], [7]))
        backend.init_forward_metadata_out_graph(batch)
        graphs[batch.batch_size].replay_and_check(requests, starts)


def test_the_drafts_graph_replays_each_of_its_decodes(model_config):
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    runner = make_runner(model_config, is_draft=True)
    create_backend(runner)
    factory = DraftBackendFactory(runner, 1, STEPS)
    assert isinstance(factory.create_draft_extend_backend(), TritonAttnBackend), "SGLang wouldn't capture it"
    backend = factory.create_decode_backend()
    graphs = {
        batch.batch_size: [Graph(step, runner, batch, 1) for step in backend.attn_backends]
        for batch in capture_batches(backend, "DECODE", 1)
    }
    assert len(graphs[GRAPH_BATCH]) == STEPS - 1
    for batch, requests, starts in replays(runner, backend.attn_backends[0], "DECODE"):
        backend.init_forward_metadata_out_graph(batch)
        for step, graph in enumerate(graphs[batch.batch_size]):
            graph.replay_and_check(requests, [start + step for start in starts])


def test_our_4_bit_rows_are_sglangs_byte_for_byte(model_config):
    theirs, ours = (make_runner(model_config, "fp4_mx_block16") for _ in range(2))
    rows = torch.randn(CONTEXT, 576) * torch.randint(-45, 40, (CONTEXT, 36)).repeat_interleave(16, 1).exp2()
    # Every tie between two codes, zeros of both signs, and largest values on each side of a change of scale.
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    rows[0, :64] = torch.cat([ties, -ties, torch.zeros(16), -torch.zeros(16), torch.tensor([6] + 15 * [-0.1])])
    rows[1] = torch.tensor([5.96875, 6, 6.03125]).repeat_interleave(192)
    rows, slots = rows.bfloat16(), ours.req_to_token_pool.req_to_token[1].long()
    write_as_sglang(theirs, slots, rows)

    backend, batch = create_backend(ours), make_batch("EXTEND", [1], [CONTEXT])
    vars(batch).update(extend_seq_lens=torch.tensor([CONTEXT]), extend_seq_lens_cpu=[CONTEXT], out_cache_loc=slots)
    backend.init_forward_metadata(batch)
    backend.forward(torch.zeros(CONTEXT, HEADS, 576).bfloat16(), rows[:, None], None, ours.model.attn_mqa, batch)
    for buffer in ("kv_buffer", "kv_scale_buffer"):
        (expected,), (written,) = (getattr(runner.token_to_kv_pool, buffer) for runner in (theirs, ours))
        assert expected.any()
        assert torch.equal(written, expected)


def test_a_layer_that_we_cant_serve_is_refused_at_start_up(model_config):
    runner = make_runner(model_config, "fp8_e4m3")
    layer = runner.model.attn_mqa
    with mock.patch.object(layer, "logit_cap", 30.0), pytest.raises(ValueError, match=r"logit_cap is 30\.0"):
        create_backend(runner)
    layer.k_scale_float, runner.prefill_attention_backend_str = 0.5, "fa3"
    with pytest.raises(ValueError, match=r"k_scale is 0\.5, .* --prefill-attention-backend latentkv"):
        create_backend(runner)
    runner.model = torch.nn.Sequential(layer)
    with pytest.raises(ValueError, match="attends in a Sequential"):
        create_backend(runner)


def test_a_pool_that_we_cant_read_is_refused_at_start_up(model_config):
    runner = make_runner(model_config)
    runner.dtype = torch.float16
    with pytest.raises(ValueError, match=r"can't serve --kv-cache-dtype auto to a torch\.float16 model"):
        create_backend(runner)
    pool = runner.token_to_kv_pool
    pool.__class__ = type("OtherPool", (type(pool),), {})
    with pytest.raises(ValueError, match="cache is a OtherPool"):
        create_backend(runner)


def test_a_release_with_other_private_names_is_refused_at_start_up(model_config, monkeypatch):
    from sglang.srt.models.deepseek_common import attention_backend_handler

    runner = make_runner(model_config)
    monkeypatch.setattr(attention_backend_handler, "_dispatch_mla_subtype", lambda attn: None)
    with pytest.raises(ImportError, match=r"works with SGLang 1\.0\.1.*_dispatch_mla_subtype takes \(attn\)"):
        create_backend(runner)
    monkeypatch.delattr(attention_backend_handler, "_dispatch_mla_subtype")
    with pytest.raises(ImportError, match=r"it has no .*_dispatch_mla_subtype"):
        create_backend(runner)
