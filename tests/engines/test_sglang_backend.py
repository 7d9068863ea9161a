"""What the back end writes into SGLang's real pools, and what it refuses once the model is built."""

from unittest import mock

import pytest
import torch

import sglang_model
from sglang_model import HEADS
from sglang_on_any_device import DEVICE
from sglang_runner import CONTEXT, create_backend, make_batch, make_runner, write_as_sglang

sglang_model.require_sglang()


def test_our_4_bit_rows_are_sglangs_byte_for_byte():
    theirs, ours = (make_runner("fp4_mx_block16") for _ in range(2))
    rows = torch.randn(CONTEXT, 576) * torch.randint(-45, 40, (CONTEXT, 36)).repeat_interleave(16, 1).exp2()
    # Every tie between two codes, zeros of both signs, and largest values on each side of a change of scale.
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    rows[0, :64] = torch.cat([ties, -ties, torch.zeros(16), -torch.zeros(16), torch.tensor([6] + 15 * [-0.1])])
    rows[1] = torch.tensor([5.96875, 6, 6.03125]).repeat_interleave(192)
    rows, slots = rows.to(DEVICE, torch.bfloat16), ours.req_to_token_pool.req_to_token[1].long()
    write_as_sglang(theirs, slots, rows)

    backend, batch = create_backend(ours), make_batch("EXTEND", [1], [CONTEXT])
    vars(batch).update(extend_seq_lens=batch.seq_lens, extend_seq_lens_cpu=[CONTEXT], out_cache_loc=slots)
    backend.init_forward_metadata(batch)
    backend.forward(rows.new_zeros(CONTEXT, HEADS, 576), rows[:, None], None, ours.model.attn_mqa, batch)
    for buffer in ("kv_buffer", "kv_scale_buffer"):
        (expected,), (written,) = (getattr(runner.token_to_kv_pool, buffer) for runner in (theirs, ours))
        assert expected.any()
        assert torch.equal(written, expected)


@pytest.mark.parametrize("family", ["DeepseekV32", "GlmMoeDsa"])
def test_a_pass_that_only_writes_gives_the_same_index_keys(family):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    runner = make_runner(family=family)
    backend, batch, indexer = create_backend(runner), make_batch("EXTEND", [1], [CONTEXT]), runner.model.indexer
    slots = runner.req_to_token_pool.req_to_token[1].long()
    vars(batch).update(extend_seq_lens=batch.seq_lens, extend_seq_lens_cpu=[CONTEXT], out_cache_loc=slots)
    x, q_lora = (torch.randn(CONTEXT, n).to(DEVICE, torch.bfloat16) for n in (indexer.hidden_size, indexer.q_lora_rank))
    arguments = dict(x=x, positions=torch.arange(CONTEXT, device=DEVICE), forward_batch=batch, layer_id=0)
    keys = runner.token_to_kv_pool.get_index_k_with_scale_buffer(0)
    backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(attn_backend=backend)):
        indexer(q_lora=q_lora, **arguments)
        expected = keys.clone()
        keys.zero_()
        indexer.forward_k_only(**arguments)
    assert expected.any()
    assert torch.equal(keys, expected)


def test_an_indexer_that_we_cant_serve_is_refused_at_start_up():
    runner = make_runner(family="DeepseekV32")
    runner.model.indexer.num_local_tokens = 1024
    with pytest.raises(ValueError, match=r"num_local_tokens is 1024; .* with --attention-backend"):
        create_backend(runner)


def test_a_layer_that_we_cant_serve_is_refused_at_start_up():
    runner = make_runner("fp8_e4m3")
    layer = runner.model.attn_mqa
    with mock.patch.object(layer, "logit_cap", 30.0), pytest.raises(ValueError, match=r"logit_cap is 30\.0"):
        create_backend(runner)
    layer.k_scale_float, runner.prefill_attention_backend_str = 0.5, "fa3"
    with pytest.raises(ValueError, match=r"k_scale is 0\.5, .* --prefill-attention-backend latentkv"):
        create_backend(runner)
    runner.model = torch.nn.Sequential(layer)
    with pytest.raises(ValueError, match="attends in a Sequential"):
        create_backend(runner)


def test_a_pool_that_we_cant_read_is_refused_at_start_up():
    runner = make_runner()
    runner.dtype = torch.float16
    with pytest.raises(ValueError, match=r"can't serve --kv-cache-dtype auto to a torch\.float16 model"):
        create_backend(runner)
    pool = runner.token_to_kv_pool
    pool.__class__ = type("OtherPool", (type(pool),), {})
    with pytest.raises(ValueError, match="cache is a OtherPool"):
        create_backend(runner)


def test_a_release_with_other_private_names_is_refused_at_start_up(monkeypatch):
    from sglang.srt.models.deepseek_common import attention_backend_handler

    runner = make_runner()
    monkeypatch.setattr(attention_backend_handler, "_dispatch_mla_subtype", lambda attn: None)
    with pytest.raises(ImportError, match=r"works with SGLang 1\.0\.1.*_dispatch_mla_subtype takes \(attn\)"):
        create_backend(runner)
    monkeypatch.delattr(attention_backend_handler, "_dispatch_mla_subtype")
    with pytest.raises(ImportError, match=r"it has no .*_dispatch_mla_subtype"):
        create_backend(runner)
